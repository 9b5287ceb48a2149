"""Gathering a split sequence again in backward, so that a layer saves only its own share of its input.

The products that read the gathered sequence get their weights detached, and so save nothing of it. One step after them
saves the share, and forms all their weights' gradients from one more gather.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxcost.ir.graph_ops import apply_of
from fxcost.ir.tape import Step, Value, readers_among
from fxcost.probing.rewriting import Draft
from fxcost.sharding.conversions import AllGather, ReduceScatter, gathered


class WeightGradients(torch.autograd.Function):
    """Passes on the results of linear layers, whose input was gathered from `x`. Their weights follow them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, share: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        results, weights = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        ctx.save_for_backward(x.to(results[0].dtype))
        ctx.set_materialize_grads(False)
        ctx.share = share
        ctx.dtypes = [weight.dtype for weight in weights]
        return tuple(result.detach() for result in results)  # a view could not be written to

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        rows = gathered(ctx.saved_tensors[0], *ctx.share).flatten(0, -2)
        of_weights = [
            None if grad is None else (grad.flatten(0, -2).T @ rows).to(dtype)
            for grad, dtype in zip(grads, ctx.dtypes, strict=True)
        ]
        return None, None, *grads, *of_weights


def gathering_again(steps: Sequence[Step]) -> list[Step]:
    """For each gather inside the layers that only linear layers save. A head's logits outweigh its own."""
    readers = readers_among(steps)
    written = {value for step in steps for value in step.writes}
    last_scatter = max((at for at, step in enumerate(steps) if step.func is apply_of(ReduceScatter)), default=0)
    replaced: dict[Step, list[Step]] = {}
    for gather in (step for step in steps[:last_scatter] if step.func is apply_of(AllGather) and not step.regions):
        share, whole = gather.inputs[0], gather.outputs[0]
        savers = [step for step in readers[whole] if _saves(step, whole)]
        by_rows = share.spec.shape[-1] == whole.spec.shape[-1]
        untouched = written.isdisjoint([share, *(value for step in savers for value in step.inputs)])
        if savers and by_rows and untouched and all(_is_plain_linear(step, whole, savers[0]) for step in savers):
            replaced |= {step: [] for step in savers} | {savers[0]: _together(savers, gather)}
    return [new for step in steps for new in replaced.get(step, (step,))]


def _saves(step: Step, value: Value) -> bool:
    """Under autocast, it saves a copy."""
    at = step.inputs.index(value)
    return not {at, *(block for block, source in step.effect.casts if source == at)}.isdisjoint(step.effect.saved)


def _is_plain_linear(step: Step, source: Value, like: Step) -> bool:
    args, kwargs = step.arguments()
    if step.func is not functional.linear or kwargs or args[0] is not source or step.regions:
        return False
    held = all(each is None or (each.producer is None and each.storage.kind == "param") for each in args[1:])
    return held and args[1].requires_grad and len(args[1].spec.shape) == 2 and step.mode == like.mode


def _together(linears: Sequence[Step], gather: Step) -> list[Step]:
    """They read nothing but the gathered sequence and parameters, so all can run where the first does."""
    steps, results, weights = [], [], []
    for step in linears:
        draft = Draft(step, autocast=True)
        source, weight, *bias = step.arguments()[0]
        results.append(draft.call(functional.linear, source, draft.call(torch.Tensor.detach, weight), *bias))
        weights.append(weight)
        steps += draft.steps
    draft = Draft(linears[-1], autocast=False)
    draft.call(apply_of(WeightGradients), gather.inputs[0], gather.arguments()[0][2:], *results, *weights)
    return steps + draft.giving([step.outputs[0] for step in linears])
