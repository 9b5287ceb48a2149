"""Figures that someone wrote on nodes, shared out over the steps that those nodes run."""

import dataclasses
import math
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import fx

from fxcost.errors import UsageError
from fxcost.ir import annotations
from fxcost.ir.tape import Tape, Value
from fxcost.records.report import Cost, Timing

Record = TypeVar("Record", Cost, Timing)
_FIGURES = {Cost: ("macs", "flops"), Timing: ("forward", "backward", "recompute")}


def with_edits(graph_module: fx.GraphModule, key: str, tape: Tape, computed: Sequence[Record]) -> Sequence[Record]:
    """`computed`, which has a record for each step, so changed that each node's add up to its `node.meta[key]`."""
    edits = annotations.edits(graph_module, key)
    if not edits:
        return computed
    steps: dict[str, list[int]] = defaultdict(list)
    for step in tape.steps:
        steps[step.node].append(step.index)
    records, kind = list(computed), type(computed[0])
    # A node without steps, such as a getitem, adds to its source, so those that have steps come first.
    for name in sorted(edits, key=lambda name: name not in steps):
        own = [records[at] for at in steps.get(name, ())]
        totals = {figure: sum(getattr(each, figure) for each in own) for figure in _FIGURES[kind]}
        wanted = _figures(edits[name], kind, totals, f"node.meta[{key!r}] of {name}")
        if own:
            for at, record in zip(steps[name], _shared_out(own, totals, wanted), strict=True):
                records[at] = record
        elif any(wanted.values()):
            at = _source_of(tape, name, key)
            records[at] += _changed(kind(), wanted)
    return records


def _figures(edit: object, kind: type, totals: Mapping[str, float], label: str) -> dict[str, float]:
    """A plain number is a node's whole time, and keeps the proportion between its directions."""
    if kind is Timing and isinstance(edit, numbers.Real):
        whole = sum(totals.values())
        shares = {name: total / whole for name, total in totals.items()} if whole else {"forward": 1.0}
        edit = {name: float(edit) * shares.get(name, 0.0) for name in totals}
    given = edit if isinstance(edit, Mapping) else {name: getattr(edit, name) for name in totals if hasattr(edit, name)}
    figures = {name: given.get(name, total) for name, total in totals.items()}
    valid = all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in figures.values())
    if not valid or not given.keys() & totals.keys():
        raise UsageError(
            f"{label} is {edit!r}. Give an fxcost.{kind.__name__} whose {', '.join(totals)} are finite and at least 0."
        )
    return figures


def _shared_out(own: Sequence[Record], totals: Mapping[str, float], wanted: Mapping[str, float]) -> list[Record]:
    """Each step keeps its share of each figure. The last takes what is left, so that the sums are exact."""
    records: list[Record] = []
    left = dict(wanted)
    for record in own[:-1]:
        share = {name: wanted[name] * getattr(record, name) / totals[name] if totals[name] else 0 for name in wanted}
        records.append(_changed(record, share))
        left = {name: max(rest - getattr(records[-1], name), 0) for name, rest in left.items()}
    records.append(_changed(own[-1], left))
    return records


def _changed(record: Record, figures: Mapping[str, float]) -> Record:
    if isinstance(record, Cost):
        return dataclasses.replace(record, macs=int(figures["macs"]), flops=int(figures["flops"]))
    forward, backward, recompute = (float(figures[name]) for name in _FIGURES[Timing])
    return dataclasses.replace(record, forward=forward, backward=backward, recompute=recompute, measured=0.0)


def _source_of(tape: Tape, name: str, key: str) -> int:
    value = tape.results.get(name)
    if not (isinstance(value, Value) and value.producer):
        raise UsageError(f"node.meta[{key!r}] gives {name} a cost, but that node runs nothing. Put it on an op.")
    return value.producer.index
