"""Adding a weight's gradient straight to that of the earlier micro-batches, without forming it first."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from fxcost.ir.graph_ops import Target
from fxcost.ir.tape import Step
from fxcost.torch_compat import leaves

_ARGUMENTS = ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")


def plain_total(weight: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The gradient so far, if all that autograd would do is add to it, in the dtype of `operands`."""
    if not weight.is_leaf or leaves.gradient_hooks(weight) or leaves.post_accumulate_hooks(weight):
        return None
    if (total := weight.grad) is None or total.layout != torch.strided:
        return None
    is_alike = all(type(each) is torch.Tensor and each.dtype == weight.dtype for each in (total, *operands))
    return total if is_alike else None


def adding_rows(step: Step, is_active: Callable[[], bool]) -> Step:
    """An embedding whose backward adds only the rows that were looked up, while `is_active`. Other steps stay.

    autograd would fill a whole table with zeros for each micro-batch, and add all of it. 16-bit tables are left to
    it, since it sums a row's terms before it rounds them.
    """
    if step.func is not functional.embedding or not step.outputs[0].requires_grad:
        return step
    if step.outputs[0].spec.dtype not in (torch.float32, torch.float64):
        return step

    def run(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        weight = given["weight"]
        if given.get("max_norm") is not None or given.get("scale_grad_by_freq") or given.get("sparse"):
            return functional.embedding(**given)
        rows = functional.embedding(**given | {"weight": weight.detach()})
        padding = -1 if given.get("padding_idx") is None else given["padding_idx"] % len(weight)
        return _Lookup.apply(rows, given["input"], weight, padding, is_active)

    signature = step.effect.signature._replace(func=Target(run, step.op))
    return dataclasses.replace(step, effect=dataclasses.replace(step.effect, signature=signature))


class _Lookup(torch.autograd.Function):
    """Passes the rows through. `padding` is the row that gets no gradient, or -1."""

    @staticmethod
    def forward(ctx: Any, rows: Any, indices: Any, weight: Any, padding: int, is_active: Callable[[], bool]) -> Any:
        ctx.save_for_backward(indices)
        ctx.weight = weight
        ctx.count = len(weight)
        ctx.padding = padding
        ctx.is_active = is_active
        return rows.detach()  # autograd would take `rows` itself for a view, and refuse a write to it

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (indices,) = ctx.saved_tensors
        if not ctx.is_active() or (total := plain_total(ctx.weight, [grad])) is None:
            table = torch.ops.aten.embedding_dense_backward(grad, indices, ctx.count, ctx.padding, False)
            return None, None, table, None, None
        places = indices.flatten()
        rows = grad.reshape(len(places), total.shape[1])
        if ctx.padding >= 0:
            rows = rows.masked_fill((places == ctx.padding)[:, None], 0)
        if total.is_cpu:  # each of the two adds in a fixed order only on its own kind of device
            total.index_add_(0, places, rows)
        else:
            total.index_put_((places,), rows, accumulate=True)
        return None, None, None, None, None
