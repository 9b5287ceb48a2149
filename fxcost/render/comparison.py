"""Two reports, or two plans, side by side."""

from collections.abc import Sequence

from fxcost.records import changes
from fxcost.records.changes import Change, Figures, Record
from fxcost.records.plan import PlanRecord
from fxcost.records.units import format_bytes, format_count, format_seconds
from fxcost.render import tables
from fxcost.render.sheets import Bars, Format, Sheet

MOST_BARS = 10
_ROOT = "(the model itself)"


def comparison_sheet(before: Record, after: Record, top: int | None = None) -> Sheet:
    """`top` limits the rows of each table, and one more then sums up the rest."""
    modules, op_types = changes.by_module(before, after), changes.by_op_type(before, after)
    titles = dict.fromkeys(tables.title(each) for each in (before, after))
    subtitles = dict.fromkeys(tables.subtitle(each) for each in (before, after))
    whole = changes.summed("", op_types)
    rest = Figures(before.step_time - whole.before.time), Figures(after.step_time - whole.after.time)
    outside = Change("(outside the ops)" if isinstance(before, PlanRecord) else "(optimizer)", *rest)
    return Sheet(
        title=" → ".join(titles),
        subtitle=" → ".join(subtitles),
        notes=_notes(before, after),
        facts=_facts(before, after, whole),
        tables=[_table("Op", op_types, outside, top), _table("Module", modules, outside, top)],
        charts=[chart for chart in (_bars("op", op_types), _bars("module", modules)) if chart.rows],
    )


def _notes(before: Record, after: Record) -> list[str]:
    old, new = tables.notes(before), tables.notes(after)
    return [note if note in new else f"Before: {note}" for note in old] + [f"After: {n}" for n in new if n not in old]


def _facts(before: Record, after: Record, whole: Change) -> list[tuple[str, str, str]]:
    def figure(name: str, old: float, new: float, format: Format) -> tuple[str, str, str]:
        return name, _relative(old, new), f"{format(old)} → {format(new)}"

    def setting(name: str, old: str, new: str) -> tuple[str, str, str]:
        return (name, "same", old) if old == new else (name, "changed", f"{old} → {new}")

    found = [
        figure("Step time", before.step_time, after.step_time, format_seconds),
        figure("Peak memory", _peak(before), _peak(after), format_bytes),
        figure("FLOPs", whole.before.flops, whole.after.flops, format_count),
    ]
    if isinstance(before, PlanRecord) and isinstance(after, PlanRecord):
        return [
            *found,
            figure("Samples/s", before.throughput, after.throughput, "{:,.1f}".format),
            figure("Bubble", before.bubble, after.bubble, "{:.1%}".format),
            setting("Mesh", _mesh(before), _mesh(after)),
            setting("Schedule", _schedule(before), _schedule(after)),
        ]
    return [
        *found,
        figure("Saved", whole.before.saved, whole.after.saved, format_bytes),
        figure("Parameters", tables.report_of(before).params, tables.report_of(after).params, format_count),
        figure("Ops", whole.before.calls, whole.after.calls, "{:,}".format),
    ]


def _peak(record: Record) -> int:
    return max(rank.memory.peak for rank in record.ranks) if isinstance(record, PlanRecord) else record.memory.peak


def _mesh(plan: PlanRecord) -> str:
    sharding = "" if plan.shard == "none" else f" {plan.shard}/{plan.shard_group}"
    return f"{len(plan.ranks)}×{plan.data_parallel}×{plan.tensor_parallel}{sharding}"


def _schedule(plan: PlanRecord) -> str:
    return f"{plan.schedule}, {plan.microbatches} of {plan.microbatch_size}"


def _relative(old: float, new: float) -> str:
    if abs(new - old) <= 1e-9 * abs(old):
        return "same"
    return f"{new / old - 1:+.1%}" if old else "new"


def _difference(old: float, new: float, format: Format) -> str:
    return "" if abs(new - old) <= 1e-9 * abs(old) else ("+" if new > old else "-") + format(abs(new - old))


def _table(kind: str, rows: Sequence[Change], outside: Change, top: int | None) -> tables.Table:
    shown = [row for row in rows if changes.is_visible(row)][:top]
    others = [row for row in rows if row not in shown]
    ending = [changes.summed(f"({len(others):,} more)", others)] if others else []
    if max(outside.before.time, outside.after.time) > 1e-12:
        ending.append(outside)
    body = [
        (
            change.name or _ROOT,
            format_seconds(change.before.time),
            format_seconds(change.after.time),
            _difference(change.before.time, change.after.time, format_seconds),
            _difference(change.before.flops, change.after.flops, format_count),
            _difference(change.before.saved, change.after.saved, format_bytes),
        )
        for change in (*shown, *ending, changes.summed("total", [*shown, *ending]))
    ]
    title = f"By {kind.lower()}, the largest change first" if shown else f"No {kind.lower()} has changed"
    return tables.Table(title, (kind, "Before", "After", "Time", "FLOPs", "Saved"), body)


def _bars(kind: str, rows: Sequence[Change]) -> Bars:
    shown = [row for row in rows if _relative(row.before.time, row.after.time) != "same"][:MOST_BARS]
    times = [(row.name or _ROOT, (row.before.time, row.after.time)) for row in shown]
    return Bars(f"Time by {kind}, where it changed most", ("before", "after"), times, format_seconds)
