"""Finding a product followed by a sum that one contraction does better.

Patterns are matched on the ATen op that a step runs, so every spelling of a call is the same to them.
"""

import math
from collections.abc import Sequence

import torch

from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.ir.tape import Step, Tape, Value
from fxcost.kernels.reductions import FLOATS
from fxcost.probing.rewriting import Draft, readers_of

aten = torch.ops.aten


def find_contractions(tape: Tape) -> dict[Step, list[Step]]:
    """What replaces each step that is part of a pattern."""
    readers = readers_of(tape)
    replacements: dict[Step, list[Step]] = {}

    def private_producer(step: Step) -> Step | None:
        """The step whose result `step` alone reads, if both run in the same way."""
        if len(step.inputs) != 1 or not (producer := step.inputs[0].producer) or producer in replacements:
            return None
        same_way = (producer.regions, producer.mode) == (step.regions, step.mode)
        return producer if same_way and readers[step.inputs[0]] == [step] else None

    for last in tape.steps:
        if not (second := _kernel(last)) or not (step := private_producer(last)) or not (first := _kernel(step)):
            continue
        summed = _summed_axes(second)
        whole = summed is not None and len(summed) == len(last.inputs[0].spec.shape)
        if (whole and _is_square(step, first)) or (_is_square(last, second) and _is_whole_norm(first)):
            draft = _sum_of_squares(step, last.outputs[0].spec)
        elif summed and first.op is aten.mul.Tensor and len(first.inputs) == len(step.inputs) == 2:
            draft = _matmul(step, summed, last.outputs[0].spec, tape.backend.kind)
        else:
            continue
        if draft:  # in the first step's place, since its operands may be written before the second
            replacements |= {step: draft.giving(last.outputs), last: []}
    return replacements


def _kernel(step: Step) -> OpCall | None:
    """The one op that a plain step runs. Only the casts of autocast may come with it."""
    calls = [call for call in step.effect.calls if call.op is not aten._to_copy.default or not step.mode.autocast]
    return calls[0] if len(calls) == len(step.outputs) == 1 and not (step.writes or step.has_own_backward) else None


def _summed_axes(call: OpCall) -> set[int] | None:
    if call.op not in (aten.sum.default, aten.sum.dim_IntList) or not (rank := len(call.args[0].shape)):
        return None
    return {axis % rank for axis in call.arg("dim") or range(rank)}


def _is_square(step: Step, call: OpCall) -> bool:
    if call.op is aten.mul.Tensor:
        return len(call.inputs) == 2 and len(step.inputs) == 1
    return call.op is aten.pow.Tensor_Scalar and call.args[1] == 2


def _is_whole_norm(call: OpCall) -> bool:
    return call.op is aten.linalg_vector_norm.default and call.arg("ord") == 2 and call.results[0].numel == 1


def _sum_of_squares(step: Step, result: TensorSpec) -> Draft | None:
    x, draft = step.inputs[0], Draft(step, autocast=False)
    if x.spec.dtype not in FLOATS or result.dtype not in FLOATS:
        return None
    if x.spec.dtype == result.dtype:
        total = draft.call(torch.ops.fxcost.reduce.default, x, "sumsq")
    else:  # the list form gives its accumulator, unrounded
        x = _cast(draft, x, torch.float64) if result.dtype == torch.float64 else x
        total = _cast(draft, draft.call(torch.ops.fxcost.sum_of_squares.default, [x]), result.dtype)
    _reshaped(draft, total, result.shape)
    return draft


def _matmul(step: Step, summed: set[int], result: TensorSpec, kind: str) -> Draft | None:
    product = step.outputs[0].spec
    dtype = torch.promote_types(product.dtype, result.dtype)
    integers = kind == "cpu" and product.dtype in (torch.int32, torch.int64)  # narrower products wrap around
    if not product.numel or not (integers or (product.dtype in FLOATS and result.dtype in FLOATS)):
        return None
    rank = len(product.shape)
    a, b = map(_unexpanded, step.inputs)
    of_a, of_b = ({rank - len(x.spec.shape) + axis for axis, n in enumerate(x.spec.shape) if n > 1} for x in (a, b))
    axes = [axis for axis, n in enumerate(product.shape) if n > 1]
    depth = [axis for axis in axes if axis in summed]
    if not depth or of_a == of_b or not of_a & of_b >= set(depth) or of_a | of_b != set(axes):
        return None

    # Later views rely on the result's layout, so the product is formed in that order where it can be.
    kept = range(rank) if len(result.shape) == rank else [axis for axis in range(rank) if axis not in summed]
    stride_of = dict(zip(kept, result.stride, strict=True))
    layout = sorted((axis for axis in axes if axis not in summed), key=lambda axis: -stride_of[axis])
    if next(axis for axis in layout if axis in of_a ^ of_b) in of_b:
        a, b, of_a, of_b = b, a, of_b, of_a
    batch = [axis for axis in layout if axis in of_a & of_b]
    rows = [axis for axis in layout if axis in of_a - of_b]
    columns = [axis for axis in layout if axis in of_b - of_a]
    draft = Draft(step, autocast=False)

    def arranged(x: Value, order: list[int], groups: Sequence[list[int]]) -> Value:
        """`x`, whose axes are those in `order`, with one axis for each group."""
        x = _reshaped(draft, x, [product.shape[axis] for axis in order])
        if (wanted := [axis for group in groups for axis in group]) != order:
            x = draft.call(torch.permute, x, [order.index(axis) for axis in wanted])
        return _reshaped(draft, x, [math.prod(product.shape[axis] for axis in group) for group in groups])

    outer = [batch] if batch else []
    left = arranged(_cast(draft, a, dtype), sorted(of_a), [*outer, rows, depth])
    right = arranged(_cast(draft, b, dtype), sorted(of_b), [*outer, depth, columns])
    out = _cast(draft, draft.call(torch.matmul, left, right), result.dtype)
    if batch + rows + columns != layout:
        out = draft.call(torch.Tensor.contiguous, arranged(out, batch + rows + columns, [[axis] for axis in layout]))
    if layout != sorted(layout):
        out = arranged(out, layout, [[axis] for axis in sorted(layout)])
    _reshaped(draft, out, result.shape)
    return draft


def _unexpanded(value: Value) -> Value:
    step = value.producer
    call = step and _kernel(step)
    if step and call and call.op is aten.expand.default and step.mode.grad and not value.storage.written:
        return _unexpanded(next(each for each in step.inputs if each.storage is value.storage))
    return value


def _cast(draft: Draft, x: Value, dtype: torch.dtype) -> Value:
    return x if x.spec.dtype == dtype else draft.call(torch.Tensor.to, x, dtype)


def _reshaped(draft: Draft, x: Value, shape: Sequence[int]) -> Value:
    return x if x.spec.shape == tuple(shape) else draft.call(torch.reshape, x, tuple(shape))
