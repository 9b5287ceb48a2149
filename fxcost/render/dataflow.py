"""The ops as nested boxes: one for each call of a module, with runs of equal blocks folded.

A box is a run of consecutive ops, so the graph between boxes has no cycle, however often a module is called.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fxcost.records.plan import PlanRecord
from fxcost.records.report import ReportRecord
from fxcost.render.tables import Record, op_time, report_of

if TYPE_CHECKING:
    import networkx

_MOST_BOXES_AT_FIRST = 24
_MOST_STAGES_KEPT_APART = 16
_LONGEST_PATTERN = 4


@dataclasses.dataclass(eq=False)
class Box:
    label: str
    detail: str  # a module's class, or an op
    module: str
    start: int
    end: int
    children: list["Box"] = dataclasses.field(default_factory=list)
    repeats: int = 1
    open: bool = False

    def walk(self) -> Iterator["Box"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def visible(self) -> list["Box"]:
        return [leaf for child in self.children for leaf in child.visible()] if self.open else [self]


def op_graph(report: ReportRecord) -> "networkx.DiGraph":
    import networkx

    graph: Any = networkx.DiGraph()
    for op in report.ops:
        graph.add_node(op.name, **{f.name: getattr(op, f.name) for f in dataclasses.fields(op) if f.name != "inputs"})
        graph.add_edges_from((report.ops[at].name, op.name, {"shape": report.ops[at].shape}) for at in op.inputs)
    return graph


def edges(report: ReportRecord, boxes: Sequence[Box]) -> list[tuple[int, int, int]]:
    """For adjacent `boxes`: the positions of two that data flows between, and the op whose result that is."""
    first = boxes[0].start
    owner = [at for at, box in enumerate(boxes) for _ in range(box.start, box.end)]
    found: dict[tuple[int, int], int] = {}
    for target, op in zip(owner, report.ops[first : boxes[-1].end], strict=True):
        for source in op.inputs:
            if source >= first and owner[source - first] != target:
                found.setdefault((owner[source - first], target), source)
    return [(*pair, source) for pair, source in found.items()]


def boxes_of(record: Record) -> Box:
    """The root, opened as far as makes a first view."""
    report = report_of(record)
    apart = isinstance(record, PlanRecord) and len(record.stages) <= _MOST_STAGES_KEPT_APART
    builder = _Builder(report, record.op_stages() if apart else [0] * len(report.ops))  # type: ignore[union-attr]
    root = Box(report.model, report.modules[0].type, "", 0, len(report.ops), open=True)
    root.children = builder.children("", 0, len(report.ops))

    def seconds(box: Box) -> float:
        return sum(map(op_time, report.ops[box.start : box.end]))

    while True:
        shown = root.visible()
        room = _MOST_BOXES_AT_FIRST + (len(record.stages) * 2 if apart else 0) - len(shown)  # type: ignore[union-attr]
        worth = [
            box
            for box in shown
            if box.repeats == 1 and 0 < len(box.children) <= room
            if builder.is_container(box) or seconds(box) > seconds(root) / 2
        ]
        if not worth:
            return root
        max(worth, key=seconds).open = True


class _Builder:
    def __init__(self, report: ReportRecord, stages: Sequence[int]) -> None:
        self._ops, self._stages = report.ops, stages
        self._modules = {module.name: module for module in report.modules}

    def is_container(self, box: Box) -> bool:
        """Whether it holds repeated blocks, and is not one of them."""
        numbered = box.module.rpartition(".")[2].isdecimal()
        return not numbered and any(
            each.repeats > 1 or (each.label[-1:].isdecimal() and each.children)
            for each in box.walk()
            if each is not box
        )

    def children(self, module: str, start: int, end: int) -> list[Box]:
        depth = module.count(".") + 1 if module else 0

        def below(at: int) -> str | None:
            path = self._ops[at].module
            return None if path == module else path.split(".")[depth]

        runs = [(name, list(run)) for name, run in itertools.groupby(range(start, end), below)]
        boxes = []
        for name, run in runs:
            if name is not None:
                boxes += self._module(f"{module}.{name}" if module else name, name, run[0], run[-1] + 1)
                continue
            ops = [Box(self._ops[at].op, "", module, at, at + 1) for at in run]
            if len(ops) > 2 and len(runs) > 1:  # the module's own glue between its children
                hottest = max((self._ops[at] for at in run), key=op_time)
                ops = [Box(f"{hottest.op} +{len(ops) - 1}", "ops", module, run[0], run[-1] + 1, ops)]
            boxes += ops
        return self._folded(boxes)

    def _module(self, path: str, name: str, start: int, end: int) -> list[Box]:
        kind, inner = self._modules[path].type, self.children(path, start, end)
        if len(inner) == 1 and inner[0].module == path and inner[0].repeats == 1:
            return [Box(name, kind, path, start, end)]
        if len(inner) == 1 or kind in ("ModuleList", "ModuleDict"):  # no box of its own: it only holds others
            for box in inner:
                for each in (box, *(box.children if box.repeats > 1 else ())):
                    each.label = f"{name}.{each.label}"
            return inner
        return [Box(name, kind, path, start, end, inner)]

    def _likeness(self, box: Box) -> Any:
        work = tuple((op.op, op.shape) for op in self._ops[box.start : box.end] if op.forward.flops)
        stages = self._stages[box.start], self._stages[box.end - 1]
        return box.label.rstrip("0123456789"), box.detail, box.repeats, work, stages

    def _folded(self, boxes: list[Box]) -> list[Box]:
        """A pattern may be longer than one box, as in `x = x + block(x)`."""
        keys = [self._likeness(box) for box in boxes]
        result, at = [], 0
        while at < len(boxes):
            step = 1
            for period in range(1, _LONGEST_PATTERN + 1):
                count = 1
                while keys[at : at + period] == keys[at + count * period : at + (count + 1) * period]:
                    count += 1
                block = next(
                    (i for i in range(at, at + period) if count > 1 and boxes[i].detail not in ("", "ops")), None
                )
                if block is not None and boxes[block].repeats == 1:
                    step = count * period
                    first, last = boxes[block], boxes[block + step - period]
                    label = first.label + (f"…{last.label.rpartition('.')[2]}" if last.label != first.label else "")
                    members = boxes[at : at + step]
                    parent = first.module.rpartition(".")[0]
                    result.append(Box(label, first.detail, parent, members[0].start, members[-1].end, members, count))
                    break
            else:
                result.append(boxes[at])
            at += step
        return result
