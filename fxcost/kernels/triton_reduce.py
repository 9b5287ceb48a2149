# mypy: allow-untyped-defs
"""The Triton reductions. Many programs each reduce a fixed share, and a second launch reduces their results.

No atomics are used, and the shares follow from the shape alone, so every run adds in the same order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxcost.ir.specs import TensorSpec
from fxcost.kernels.dispatch import interpreting, launching_on

TILE = 4096  # elements that one program loads at a time
WARPS = 8
_PROGRAMS = 2048  # enough to fill any GPU several times over
_TRITON_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.int64: tl.int64,
}


@triton.jit
def reduce_kernel(
    x, out, lanes, length, inner, share, outer_stride, step, divisor,
    OP: tl.constexpr, ACCUMULATOR: tl.constexpr, START: tl.constexpr, LANES: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Reduce axis 1 of `x`, seen as (outer, length, inner), into `out`, seen as (shares, outer * inner)."""
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    first = tl.program_id(1).to(tl.int64) * share
    x += (lane // inner * outer_stride + lane % inner)[:, None]
    total = tl.full((LANES, STEPS), START, ACCUMULATOR)
    block, end = first // STEPS, tl.minimum(first + share, length)  # a share is a whole number of blocks, or all
    while block * STEPS < end:
        steps = (block * STEPS + tl.arange(0, STEPS))[None, :]
        block += 1
        real = (lane[:, None] < lanes) & (steps < length)
        values = tl.load(x + steps * step, real, other=0).to(ACCUMULATOR)
        if OP == "max":
            total = tl.where(real & ((values > total) | (values != values)), values, total)
        elif OP == "sumsq":
            total += values * values
        else:
            total += values
    if OP == "max":
        # `tl.max` passes over NaN, so any that was met is added back.
        missing = total != total
        result = tl.max(tl.where(missing, START, total), 1) + tl.sum(tl.where(missing, total, 0), 1)
    elif OP == "mean":
        result = tl.sum(total, 1) / tl.cast(divisor, ACCUMULATOR)
    else:
        result = tl.sum(total, 1)
    tl.store(out + tl.program_id(1).to(tl.int64) * lanes + lane, result.to(out.dtype.element_ty), lane < lanes)


@triton.jit
def squares_kernel(table, out, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, STEPS: tl.constexpr):
    """Each program takes an address and a length from its row of `table`, and sums the squares found there."""
    row = table + 2 * tl.program_id(0)
    x, length = tl.load(row).to(tl.pointer_type(DTYPE)), tl.load(row + 1)
    if ALIGNED:
        x = tl.multiple_of(x, 16)
    steps = tl.arange(0, STEPS)
    blocks = length // STEPS
    values = tl.load(x + blocks * STEPS + steps, steps < length % STEPS, other=0).to(out.dtype.element_ty)
    total = values * values
    while blocks > 0:  # loads without a mask can be 16 bytes wide
        blocks -= 1
        values = tl.load(x + blocks * STEPS + steps).to(out.dtype.element_ty)
        total += values * values
    tl.store(out + tl.program_id(0), tl.sum(total))


def reduce_into(out: Tensor, x: Tensor, op: str, dim: int | None, accumulator: torch.dtype) -> Tensor:
    """Reduce `x`, which is not empty, into the contiguous `out`."""
    if x.dtype == torch.bfloat16 and interpreting():  # the interpreter rounds to bf16 wrongly
        return out.copy_(reduce_into(out.float(), x.float(), op, dim, accumulator))
    if dim is None:
        x = _flat(x)[None, :, None]
    else:
        dim %= x.dim()
        x = x.reshape(math.prod(x.shape[:dim]), x.shape[dim], -1)
        x = x if x.shape[2] == 1 or x.stride(2) == 1 else x.contiguous()
    length = x.shape[1]
    lanes, steps = _tile(x)
    shares = min(triton.cdiv(length, 2 * steps), max(_PROGRAMS // triton.cdiv(out.numel(), lanes), 1))
    if shares > 1:
        share = triton.cdiv(length, shares * steps) * steps
        partial = x.new_empty((1, triton.cdiv(length, share), out.numel()), dtype=accumulator)
        _launch(partial, x, "sum" if op == "mean" else op, share, length, accumulator)
        x, op = partial, "sum" if op == "sumsq" else op
    _launch(out, x, op, x.shape[1], length, accumulator)
    return out


def squares_into(out: Tensor, tensors: list[Tensor]) -> Tensor:
    """Sum the squares of all `tensors` into `out`, with one launch for each dtype among them."""
    flats = [_flat(x).contiguous() for x in tensors if x.numel()]
    share = triton.cdiv(sum(x.numel() for x in flats), _PROGRAMS * TILE) * TILE
    partials = []
    for dtype in dict.fromkeys(x.dtype for x in flats):
        rows = [
            (x.data_ptr() + start * dtype.itemsize, min(share, x.numel() - start))
            for x in flats
            if x.dtype == dtype
            for start in range(0, x.numel(), share)
        ]
        table, aligned = torch.tensor(rows, device=out.device), all(address % 16 == 0 for address, _ in rows)
        partials.append(out.new_empty(len(rows)))
        with launching_on(out):
            squares_kernel[(len(rows),)](table, partials[-1], _TRITON_DTYPES[dtype], aligned, TILE, num_warps=WARPS)
    return reduce_into(out, torch.cat(partials), "sum", None, out.dtype)


def _flat(x: Tensor) -> Tensor:
    """The elements of `x` in any order, without a copy where they lie together."""
    return x.as_strided((x.numel(),), (1,)) if TensorSpec.of(x).dense else x.reshape(-1)


def _tile(x: Tensor) -> tuple[int, int]:
    """Lanes and steps of one load, long in whichever direction is contiguous."""
    outer, length, inner = x.shape
    lanes = min(triton.next_power_of_2(outer * inner), 128 if inner > 1 else TILE)
    if inner == 1:
        lanes = min(lanes, max(TILE // triton.next_power_of_2(length), 1))
    return lanes, min(TILE // lanes, max(triton.next_power_of_2(length), 16))


def _launch(out: Tensor, x: Tensor, op: str, share: int, divisor: int, accumulator: torch.dtype) -> None:
    outer, length, inner = x.shape
    lanes, steps = _tile(x)
    lowest = -math.inf if accumulator.is_floating_point else torch.iinfo(accumulator).min
    with launching_on(x):
        reduce_kernel[(triton.cdiv(outer * inner, lanes), triton.cdiv(length, share))](
            x, out, outer * inner, length, inner, share, x.stride(0), x.stride(1), divisor,
            op, _TRITON_DTYPES[accumulator], lowest if op == "max" else 0, lanes, steps, num_warps=WARPS,
        )  # fmt: skip
