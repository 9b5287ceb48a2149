"""What the shapes of a value and of its twin in a micro-batch say of its placement."""

import dataclasses

from fxcost.ir.tape import Step, Value
from fxcost.sharding.op_names import name_of
from fxcost.sharding.placements import ANY, OTHERS, SAME, Averaged, Cut, Filled, Mixed, Placement, Reason, Same, Split
from fxcost.sharding.steps import row_numbers
from fxcost.sharding.twins import CallComparison


def by_shape(value: Value, twin: Value, cut: Cut) -> Placement:
    """The placement that the two shapes suggest, which proves nothing."""
    ours, theirs = value.spec.shape, twin.spec.shape
    if ours == theirs:
        return SAME
    differing = [dim for dim, (size, other) in enumerate(zip(ours, theirs, strict=False)) if size != other]
    if len(ours) == len(theirs) and len(differing) == 1 and ours[differing[0]] == theirs[differing[0]] * cut.parts:
        return Split(differing[0])
    return Mixed(Reason.DIFFERS)


def confirmed(step: Step, value: Value, twin: Value, result: Placement, call: CallComparison, cut: Cut) -> Placement:
    """The placement that `step` gives `value`, if the twin has the shape that follows from it."""
    if not call.possible or (call.scale != 1 and not isinstance(result, Averaged)):
        return Mixed(Reason.DIFFERS)
    if result == OTHERS or value.requires_grad != twin.requires_grad or value.spec.dtype != twin.spec.dtype:
        return Mixed(Reason.DIFFERS)
    if isinstance(result, Split):
        return result if _is_part(value, twin, result, cut) else Mixed(Reason.DIFFERS)
    guess = by_shape(value, twin, cut)
    if isinstance(result, Same | Filled) and guess != SAME:
        return _repeating(step, result, guess.dim) if isinstance(guess, Split) else Mixed(Reason.POSITION)
    if isinstance(result, Averaged):
        result = dataclasses.replace(result, scale=result.scale * call.scale)
    return result if guess == SAME else Mixed(Reason.DIFFERS)


def _is_part(value: Value, twin: Value, split: Split, cut: Cut) -> bool:
    ours, theirs = list(value.spec.shape), list(twin.spec.shape)
    if len(ours) != len(theirs):
        return False
    whole, part = ours.pop(split.dim), theirs.pop(split.dim)
    has_any_length = split.rows is not None and not split.rows.is_sorted
    return ours == theirs and (has_any_length or whole == part * cut.parts)


def _repeating(step: Step, result: Same | Filled, dim: int) -> Placement:
    """A tensor that grows with the batch, though no sample has entered it."""
    if isinstance(result, Filled) or Split(dim, ANY) in result.splits:
        return Split(dim, ANY)
    if split := next((each for each in result.splits if each.dim == dim), None):
        return split
    calls, size = step.effect.calls, step.outputs[0].spec.shape[dim]
    names = [name_of(call) for call in calls]
    if names == ["arange"] and (calls[0].arg("start", 0), calls[0].arg("end"), calls[0].arg("step", 1)) == (0, size, 1):
        return row_numbers(size)
    if names in (["stack"], ["cat"]) and len(step.inputs) == 1:  # copies of one tensor
        return Split(dim)
    return Mixed(Reason.POSITION)
