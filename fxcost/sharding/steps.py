"""Following an axis through one step, which is one torch call and any number of ATen calls."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxcost.ir import graph_ops
from fxcost.ir.effects import FOREIGN, Effect, op_label
from fxcost.ir.signatures import ArgumentBuilder
from fxcost.ir.specs import OpCall
from fxcost.sharding.axes import Labels, reduced_loss
from fxcost.sharding.calls import PICKS, follow_call
from fxcost.sharding.indexing import CHOSEN_HERE, is_mask
from fxcost.sharding.op_names import name_of
from fxcost.sharding.placements import (
    SAME,
    Averaged,
    Cut,
    Filled,
    Mixed,
    Owned,
    Placement,
    Reason,
    RowNumbers,
    Rows,
    Same,
    Split,
)
from fxcost.sharding.side_by_side import side_by_side

_CLASSIFIERS = ("cross_entropy", "nll_loss")
LABELS = "labels"  # as the source of rows: those whose label a classification loss does not ignore


class Followed(NamedTuple):
    results: tuple[Placement, ...]  # one for each of the effect's results
    shifts: dict[int, int]  # by the position of a call that picks rows of one part, where that part starts


class Classified(NamedTuple):
    """What a classification loss divides by, as positions among a step's inputs."""

    labels: int
    weight: int | None
    ignored: int


def follow_step(effect: Effect, inputs: tuple[Placement, ...], cut: Cut, numbered: int = 0) -> Followed:
    """`numbered` is the length of a `range` among its arguments that numbers the rows of the axis."""
    key = "axis", inputs, cut, numbered
    if key not in effect.cache:
        effect.cache[key] = _whole_function(effect, inputs, cut) or _call_by_call(effect, inputs, cut, numbered)
    return effect.cache[key]


def _call_by_call(effect: Effect, inputs: Sequence[Placement], cut: Cut, numbered: int) -> Followed:
    placed: dict[int, Placement] = dict(enumerate(inputs))
    blocks = {at: at for at in range(len(inputs))}
    shifts, chosen = {}, 0
    for at, (call, wiring) in enumerate(zip(effect.calls, effect.wiring, strict=True)):
        for wire, spec in zip(wiring.inputs, call.inputs, strict=False) if numbered else ():
            if wire.tensor not in placed and (spec.shape, spec.dtype) == ((numbered,), torch.int64):
                placed[wire.tensor], blocks[wire.tensor] = row_numbers(numbered), wire.block
        operands = [placed.get(wire.tensor, SAME) for wire in wiring.inputs]
        if len(operands) != len(call.inputs) or len(wiring.outputs) != len(call.results):
            plain = all(isinstance(each, Same) for each in operands)
            results: list[Placement] = [SAME if plain else Mixed(Reason.UNKNOWN)] * len(wiring.outputs)
        else:
            results = follow_call(call, operands, cut)
        if name_of(call) in PICKS and isinstance(operands[0], Split) and Owned(True) in results:
            shifts[at] = call.inputs[0].shape[operands[0].dim] // cut.parts * cut.part
        if any(map(_is_chosen_here, results)) and not any(map(_is_chosen_here, operands)):
            chosen += 1
        for wire, result in zip(wiring.outputs, results, strict=True):
            if wire.tensor != FOREIGN:
                placed[wire.tensor], blocks[wire.tensor] = result, wire.block
        for written in (wiring.inputs[position] for position in wiring.writes):
            for tensor in [tensor for tensor, block in blocks.items() if block == written.block]:
                if tensor != written.tensor:
                    placed[tensor] = after_a_write(placed[tensor], placed.get(written.tensor, SAME))
    found = tuple(placed.get(result.tensor, SAME) for result in effect.results)
    if chosen > 1:  # two selections within one function could be mistaken for each other
        found = tuple(each if isinstance(each, Same) else Mixed(Reason.UNKNOWN) for each in found)
    return Followed(found, shifts)


def row_numbers(size: int) -> Split:
    """That of `arange(size)`, where `size` is the length of the axis."""
    return Split(0, numbers=RowNumbers(size))


def _is_chosen_here(placement: Placement) -> bool:
    return isinstance(placement, Split) and bool(placement.rows and placement.rows.source == CHOSEN_HERE)


def after_a_write(tensor: Placement, written: Placement) -> Placement:
    """A tensor, once something has been written to a view of its memory."""
    if isinstance(tensor, Mixed) or isinstance(written, Mixed):
        return written if isinstance(written, Mixed) else tensor
    if isinstance(tensor, Split) and isinstance(written, Split | Owned) and not tensor.numbers:
        return dataclasses.replace(tensor, outer=tensor.outer or (written.outer if isinstance(written, Split) else 1))
    if isinstance(written, Same | Filled) and isinstance(tensor, Same | Filled):
        return SAME
    if written == Averaged() and (isinstance(tensor, Same | Filled) or tensor == written):
        return written
    return tensor if tensor == written and isinstance(tensor, Owned) else Mixed(Reason.ALONG)


def _whole_function(effect: Effect, inputs: Sequence[Placement], cut: Cut) -> Followed | None:
    """For the few functions whose ATen calls hide what they do."""
    func = effect.signature.func
    if func is graph_ops.after:
        return Followed((after_a_write(*inputs),), {})
    if not all(isinstance(each, Same | Filled) or (isinstance(each, Split) and not each.numbers) for each in inputs):
        return None
    if not any(isinstance(each, Split) for each in inputs):
        return None
    specs, results = [spec for spec, _ in effect.signature.inputs], [result.spec for result in effect.results]
    if classified := classification(effect):
        rank, reduction = len(specs[0].shape), _likelihood_call(effect).arg("reduction")
        each = tuple(dim for dim in range(rank) if dim != min(1, rank - 1))
        labels: list[Labels] = [()] * len(inputs)
        labels[0], labels[classified.labels] = tuple(dim if dim in each else None for dim in range(rank)), each
        axes = reduced_loss(labels, each, reduction)
        found = side_by_side(axes, specs, inputs, results, cut)
        if axes.averaged and isinstance(found[0], Averaged):
            found[0] = Averaged(rows=Rows(LABELS))
        return Followed((found[0], *[Mixed(Reason.ALONG)] * (len(results) - 1)), {})
    if func is torch.nn.functional.ctc_loss:
        return Followed((_alignment_loss(effect, inputs, cut),), {})
    return None


def classification(effect: Effect) -> Classified | None:
    """For `cross_entropy` and `nll_loss` on class numbers, however they are spelled."""
    if not op_label(effect.signature.func).startswith(_CLASSIFIERS) or _likelihood_call(effect) is None:
        return None
    specs = [spec for spec, _ in effect.signature.inputs]
    integers = [at for at, spec in enumerate(specs) if not spec.dtype.is_floating_point]
    floats = [at for at, spec in enumerate(specs) if spec.dtype.is_floating_point]
    if len(integers) != 1 or floats[0] != 0:
        return None
    return Classified(integers[0], floats[1] if floats[1:] else None, _likelihood_call(effect).arg("ignore_index"))


def _likelihood_call(effect: Effect) -> OpCall:
    return next((call for call in effect.calls if name_of(call).startswith("nll_loss")), None)  # type: ignore[return-value]


def _alignment_loss(effect: Effect, inputs: Sequence[Placement], cut: Cut) -> Placement:
    """CTC takes time first, and targets that are padded or follow one another."""
    scores, targets = inputs[:2]
    if not (scores == Split(1) and isinstance(targets, Split) and (targets.dim, targets.outer) == (0, 1)):
        return Mixed(Reason.ALONG)
    args, kwargs = ArgumentBuilder(inputs)(effect.signature.arguments)
    reduction = inspect.signature(effect.signature.func).bind(*args, **kwargs).arguments.get("reduction", "mean")
    return Split(0) if reduction == "none" else Averaged(cut.parts if reduction == "sum" else 1)


def chooser(effect: Effect) -> int:
    """The position among a step's inputs of the mask or key that chooses its new rows."""
    specs = [spec for spec, _ in effect.signature.inputs]
    return next((at for at, spec in reversed(list(enumerate(specs))) if is_mask(spec)), 0)
