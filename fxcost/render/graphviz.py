"""The first view of the graph as DOT, and as SVG or PNG through Graphviz."""

import subprocess

from fxcost.errors import FormatError
from fxcost.records.plan import PlanRecord
from fxcost.records.units import format_count, format_seconds
from fxcost.render.dataflow import Box, boxes_of, edges
from fxcost.render.tables import Record, op_time, report_of, title
from fxcost.render.text import printable

_SECONDS_ALLOWED = 120


def _quoted(*lines: str) -> str:
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines if line
    )
    return '"' + "\\n".join(escaped) + '"'


def dot(record: Record) -> str:
    report, root = report_of(record), boxes_of(record)
    stages = record.op_stages() if isinstance(record, PlanRecord) else None
    whole = sum(map(op_time, report.ops)) or 1.0
    lines = [
        "digraph {",
        f'graph [label={_quoted(title(record))} labelloc=t fontname="Helvetica" ranksep=0.3 color="#b8bec9"]',
        'node [shape=box style="rounded,filled" fontname="Helvetica" fontsize=11 color="#8a93a3"]',
        'edge [fontname="Helvetica" fontsize=9 color="#8a93a3" fontcolor="#5b6472" arrowsize=0.7]',
    ]

    def draw(box: Box) -> None:
        if box.open:
            lines.append(f"subgraph cluster_{len(lines)} {{ label={_quoted(box.label)} labeljust=l style=rounded")
            for child in box.children:
                draw(child)
            lines.append("}")
            return
        ops = report.ops[box.start : box.end]
        seconds = sum(map(op_time, ops))
        figures = (
            f"{format_seconds(seconds)}, {format_count(sum(op.forward.flops + op.backward.flops for op in ops))} FLOPs"
        )
        fill, place = f"0.07 {0.05 + 0.6 * (seconds / whole) ** 0.5:.3f} 1", ""
        if stages:
            first, last = stages[box.start], stages[box.end - 1]
            fill, place = (
                f"{first * 0.382 % 1:.3f} 0.25 1",
                f"stage {first}" if first == last else f"stages {first}–{last}",
            )
        name = box.label + f" ×{box.repeats}" * (box.repeats > 1)
        lines.append(f'n{box.start} [label={_quoted(name, box.detail, figures, place)} fillcolor="{fill}"]')

    for child in root.children:
        draw(child)
    shown = root.visible()
    for source, target, op in edges(report, shown) if report.ops else ():
        cut = ' color="#d1495b" style=dashed' if stages and stages[op] != stages[shown[target].start] else ""
        lines.append(
            f"n{shown[source].start} -> n{shown[target].start} [label={_quoted(' ' + report.ops[op].shape)}{cut}]"
        )
    return "\n".join([*lines, "}\n"])


def svg(record: Record) -> bytes:
    return _render(record, "-Tsvg")


def png(record: Record) -> bytes:
    return _render(record, "-Tpng")


def _render(record: Record, kind: str) -> bytes:
    try:
        source = dot(record).encode()
        return subprocess.run(
            ["dot", kind], input=source, capture_output=True, check=True, timeout=_SECONDS_ALLOWED
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise FormatError(f"Graphviz could not draw the graph: {error}. Save it as .html instead.") from error
