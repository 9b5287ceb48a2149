"""One self-contained page: the record as data, with the scripts in `page/` to draw it."""

import html
import json
import re
from importlib import resources
from typing import Any

from fxcost.records.plan import PlanRecord
from fxcost.records.report import MEMORY_CATEGORIES, ReportRecord
from fxcost.render import tables
from fxcost.render.dataflow import Box, boxes_of, edges
from fxcost.render.outline import Row, outline
from fxcost.render.text import printable

GENERATOR = '<meta name="generator" content="fxcost">'
_SCRIPTS = ("vendor/dagre.min.js", "dom.js", "graph.js", "modules.js", "charts.js", "plan.js", "main.js")
_MOST_MEMORY_POINTS = 1500


def page(record: tables.Record) -> str:
    def read(name: str) -> str:
        return resources.files("fxcost.render").joinpath("page", name).read_text("utf-8")

    parts = {
        "generator": GENERATOR,
        "title": html.escape(printable(tables.title(record))),
        "style": read("page.css"),
        "data": json.dumps(_data(record), separators=(",", ":")).replace("<", "\\u003c"),
        "licence": read("vendor/dagre.LICENSE"),
        "scripts": "\n".join(f"<script>{read(name)}</script>" for name in _SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], read("page.html"))


def in_a_frame(document: str) -> str:
    """For a notebook."""
    style = "width:100%;height:900px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(document)}"></iframe>'


def _short(seconds: float) -> float:
    return float(f"{seconds:.6g}")


def _data(record: tables.Record) -> dict[str, Any]:
    report = tables.report_of(record)
    texts: dict[str, int] = {}

    def text(item: str) -> int:
        """Names repeat, so each is stored once."""
        return texts.setdefault(item, len(texts))

    def box(each: Box) -> list[Any]:
        head = [text(each.label), text(each.detail), text(each.module), each.start, each.end]
        if not each.children:
            return head
        return [*head, each.repeats, int(each.open), list(map(box, each.children)), edges(report, each.children)]

    ops = [
        [
            *map(text, (op.op, op.source, op.shape, op.bound)),
            *(_short(cost.time) for cost in (op.forward, op.backward, op.recompute)),
            *(op.forward.flops, op.backward.flops, op.recompute.flops, op.forward.macs, op.traffic),
            *(op.memory.output, op.memory.saved, op.memory.temporary, op.memory.gradient, int(op.measured)),
        ]
        for op in report.ops
    ]
    return {
        "title": tables.title(record),
        "subtitle": tables.subtitle(record),
        "facts": tables.facts(record),
        "notes": tables.notes(record),
        "device": {"flops": report.device.peak_flops, "bandwidth": report.device.bandwidth},
        "ops": ops,
        "root": box(boxes_of(record)),
        "modules": _module(outline(report)),
        "memory": _memory(report),
        "plan": _plan(record) if isinstance(record, PlanRecord) else None,
        "texts": list(texts),
    }


def _module(row: Row) -> list[Any]:
    figures = [row.params, row.cost("forward").flops, row.cost("backward").flops, row.saved, _short(row.time)]
    return [row.label, row.members[0].type, figures, list(map(_module, row.children))]


def _memory(report: ReportRecord) -> dict[str, Any]:
    """Of each run of points, the fullest, so that the peak stays."""
    points = report.profile.points
    stride = -(-len(points) // _MOST_MEMORY_POINTS)
    kept = [max(points[at : at + stride], key=lambda point: sum(point.bytes)) for at in range(0, len(points), stride)]
    return {
        "categories": MEMORY_CATEGORIES,
        "points": [point.bytes for point in kept],
        "phases": "".join(point.phase[:1] or "f" for point in kept),
        "peak": report.profile.peak // stride,
        "place": tables.peak_place(report),
        "limit": report.device.memory,
        "largest": [(tensor.label, tensor.category, tensor.bytes) for tensor in report.profile.largest[:5]],
    }


def _plan(plan: PlanRecord) -> dict[str, Any]:
    layers = tables.stage_layers(plan)
    return {
        "explanation": plan.explanation,
        "stepTime": plan.step_time,
        "stages": [
            {"rank": stage.rank, "start": stage.start, "layers": names, "times": [stage.duration(k) for k in "FBIW"]}
            for stage, names in zip(plan.stages, layers, strict=True)
        ],
        "ranks": [
            {
                "order": rank.order,
                "waits": rank.waits,
                "limit": rank.limit,
                "peak": rank.memory.peak,
                "state": [
                    *(rank.memory.params + rank.memory.buffers, rank.memory.optimizer, rank.memory.grads),
                    *([rank.gathered] if plan.shard != "none" else []),
                ],
            }
            for rank in plan.ranks
        ],
        "baselines": [
            {
                "name": tables.alternative_name(other),
                "stepTime": other.step_time,
                "fits": other.fits,
                "times": other.stage_times,
            }
            for other in plan.baselines
        ],
        "tables": [table._asdict() for table in tables.tables(plan)],
    }
