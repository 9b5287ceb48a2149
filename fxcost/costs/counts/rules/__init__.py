"""Formulas for ATen ops, one file a family. docs/counting.md states the conventions."""

import torch

from fxcost.costs.counts.registry import RULES
from fxcost.costs.counts.rules import (
    attention,
    collectives,
    contractions,
    movement,
    pointwise,
    recurrent,
    reductions,
    solvers,
    spatial,
)
from fxcost.costs.counts.work import FREE, Work
from fxcost.ir.specs import OpCall
from fxcost.torch_compat.internals import op_name

__all__ = [
    "attention",
    "collectives",
    "contractions",
    "count",
    "movement",
    "recurrent",
    "reductions",
    "solvers",
    "spatial",
]


def count(call: OpCall) -> Work | None:
    """None for an op that is neither counted nor known to be free."""
    name = op_name(call.op)
    formula = RULES.get(name) or RULES.get(name.removesuffix("_"))
    if formula:
        work = formula(call)
        if work and work.macs and any(spec.dtype.is_complex for spec in call.inputs):
            return Work(4 * work.macs, work.flops + 6 * work.macs)  # a complex MAC is four real ones
        return work
    if call.op.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & set(call.op.tags):
        return FREE
    return pointwise.one_each(call) if pointwise.is_tagged(call.op) else None
