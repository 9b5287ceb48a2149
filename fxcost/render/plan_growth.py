"""One model planned for several clusters or sizes of its input."""

from collections.abc import Sequence
from typing import NamedTuple

from fxcost.records.plan import PlanRecord
from fxcost.records.units import format_bytes, format_count, format_duration, format_seconds
from fxcost.render import tables
from fxcost.render.commands import settings
from fxcost.render.sheets import Sheet


class PlanPoint(NamedTuple):
    cluster: str | None  # None for each that was left to its default
    batch: int | None
    seq: int | None
    plan: PlanRecord | None
    refusal: str = ""  # why there is no plan


def plans_sheet(points: Sequence[PlanPoint]) -> Sheet:
    """At least one of `points` has a plan. Only the sizes that vary get a column."""
    plans = [point.plan for point in points if point.plan]
    labels = [_sizes(point) for point in points]
    varying = [name for name in labels[0] if len({label[name] for label in labels}) > 1]
    figures = tuple(_figures(plans[0]))
    rows, notes = [], [note for plan in plans for note in tables.notes(plan)]
    for point, label in zip(points, labels, strict=True):
        own = _figures(point.plan) if point.plan else dict.fromkeys(figures, "") | {"Mesh": "no plan"}
        rows.append((*(label[name] for name in varying), *own.values()))
        if point.refusal:
            notes.append(f"{', '.join(f'{name} {label[name]}' for name in varying)}: {point.refusal}")
    title = f"The best plan of each size ({tables.MESH_LEGEND})"
    best = max(plans, key=lambda plan: (plan.tokens_per_second or plan.throughput) / plan.mesh.world_size)
    return Sheet(
        title=tables.title(plans[0]),
        subtitle=f"{tables.subtitle(plans[0])} (first plan)",
        notes=list(dict.fromkeys(notes)),
        facts=[
            (
                "Per device",
                _rate(best),
                f"at best, on {tables.sharded_mesh(tables.as_alternative(best))}, batch {best.batch_size}",
            )
        ],
        settings=settings(plans[0].report),
        tables=[tables.Table(title, (*varying, *figures), rows, (len(varying),))],
    )


def _rate(plan: PlanRecord) -> str:
    rate = (plan.tokens_per_second or plan.throughput) / plan.mesh.world_size
    return f"{format_count(rate)} {'tokens' if plan.tokens_per_second else 'samples'}/s"


def _sizes(point: PlanPoint) -> dict[str, str]:
    return {"Cluster": point.cluster or "", "Batch": f"{point.batch or 0:,}", "Seq": f"{point.seq or 0:,}"}


def _figures(plan: PlanRecord) -> dict[str, str]:
    rate, tokens = plan.tokens_per_second, plan.report.tokens
    return {
        "Mesh": tables.sharded_mesh(tables.as_alternative(plan)),
        "Step": format_seconds(plan.step_time),
        "Tokens/s" if rate else "Samples/s": format_count(rate or plan.throughput),
        **({"Whole run": format_duration(tokens.total / rate)} if rate and tokens and tokens.total else {}),
        "Peak": format_bytes(max(rank.memory.peak for rank in plan.ranks)),
    }
