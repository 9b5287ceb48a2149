"""Formulas for ATen ops, one file a family. docs/counting.md states the conventions."""

import torch

from fxcost.capture.specs import OpCall
from fxcost.capture.torch_internals import op_name
from fxcost.costs.registry import RULES
from fxcost.costs.rules import attention, contractions, movement, pointwise, recurrent, reductions, solvers, spatial
from fxcost.costs.work import FREE, Work

__all__ = ["attention", "contractions", "count", "movement", "recurrent", "reductions", "solvers", "spatial"]


def count(call: OpCall) -> Work | None:
    """None for an op that is neither counted nor known to be free."""
    name = op_name(call.op)
    formula = RULES.get(name) or RULES.get(name.removesuffix("_"))
    if formula:
        return formula(call)
    if call.op.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & set(call.op.tags):
        return FREE
    return pointwise.one_each(call) if pointwise.is_tagged(call.op) else None
