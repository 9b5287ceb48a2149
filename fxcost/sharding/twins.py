"""Pairing the steps of two traces of one model, on a whole batch and on a part of it, and comparing their settings."""

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy
import torch

from fxcost.ir.effects import Effect
from fxcost.ir.signatures import Held, has_live_numbers
from fxcost.ir.tape import Step, Tape, Value
from fxcost.probing.forward import evaluate
from fxcost.sharding import custom_twins, stated_axes
from fxcost.sharding.call_settings import IDENTITIES, constants_of, settings_of
from fxcost.sharding.custom_backward import runs_users_code
from fxcost.sharding.op_names import name_of
from fxcost.sharding.placements import Cut
from fxcost.torch_compat import internals

Item = TypeVar("Item")


class Pairing(NamedTuple):
    twins: dict[Step, Step]  # of the whole batch's steps, where they have one
    looped: set[Step]  # those that a loop over the samples runs. Only this part's own turns have twins


def pair_steps(whole: Tape, part: Tape, cut: Cut) -> Pairing:
    """By the line that makes each call, and the order of those calls. Whoever uses a pair checks it."""
    pairing, ours, theirs = Pairing({}, set()), _by_line(whole), _by_line(part)
    looped = {line for line, steps in ours.items() if len(steps) == len(theirs.get(line, ())) * cut.parts > 0}
    looped = looped if cut.parts > 1 else set()
    loops, own_loops = (_loops(whole, ours, looped), _loops(part, theirs, looped)) if looped else ({}, {})
    for line, steps in ours.items():
        own = theirs.get(line, [])
        if line in looped:
            pairing.looped.update(steps)
            runs = loops[line]
            if [len(run) for run in runs] != [len(run) * cut.parts for run in own_loops[line]]:
                runs = [steps]
            steps = [step for run in runs for step in _own_part(run, cut)]
        if len(steps) == len(own):
            pairing.twins.update(zip(steps, own, strict=True))
    elsewhere = _on_other_lines(theirs, ours)  # a branch on the batch's size may make the same calls either way
    for call, steps in _on_other_lines(ours, theirs).items():
        if len(steps) == len(elsewhere[call]):
            pairing.twins.update(zip(steps, elsewhere[call], strict=True))
    return pairing


def _on_other_lines(lines: Mapping[Hashable, list[Step]], other: Container[Hashable]) -> dict[Hashable, list[Step]]:
    """By module and function, the steps of the lines that the `other` trace lacks."""
    found: dict[Hashable, list[Step]] = defaultdict(list)
    only_here = (step for line, steps in lines.items() if line not in other for step in steps)
    for step in sorted(only_here, key=lambda step: step.index):
        found[step.module, step.func].append(step)
    return found


def _own_part(items: Sequence[Item], cut: Cut) -> list[Item]:
    """The items of the part that is being looked at, where each part has as many."""
    count = len(items) // cut.parts
    return list(items[count * cut.part : count * (cut.part + 1)])


def _loops(tape: Tape, lines: Mapping[Hashable, list[Step]], looped: set[Hashable]) -> dict[Hashable, list[list[Step]]]:
    """The steps of each looped line, by the loop that runs them. A step of any other line ends a loop."""
    inside = {step for line in looped for step in lines[line]}
    ended = dict(zip(tape.steps, itertools.accumulate(step not in inside for step in tape.steps), strict=True))
    return {line: [list(run) for _, run in itertools.groupby(lines[line], ended.get)] for line in looped}


def _by_line(tape: Tape) -> dict[Hashable, list[Step]]:
    steps: dict[Hashable, list[Step]] = defaultdict(list)
    for step in tape.steps:
        steps[step.module, step.source, step.op].append(step)
    return steps


def may_be_skipped(step: Step) -> bool:
    """Whether it does nothing where the shapes allow, as `expand` does for a batch of one."""
    plain = len(step.inputs) == len(step.outputs) == 1 and step.inputs[0].spec.dtype == step.outputs[0].spec.dtype
    keeps_gradient = plain and step.inputs[0].requires_grad == step.outputs[0].requires_grad
    return keeps_gradient and all(name_of(call) in IDENTITIES for call in step.effect.calls)


def same_value(one: Value, other: Value) -> bool:
    """Within one tape, or between the constants of two."""
    one, other = _origin(one), _origin(other)
    if one is other or one.producer or other.producer or one.tensor is None or other.tensor is None:
        return one is other
    if one.tensor is other.tensor:
        return True
    if one.storage.quantised and not one.spec.numel:  # each trace makes its own token for a layer's packed weights
        return one.name == other.name
    constants = one.storage.kind == other.storage.kind == "buffer" and not (one.tensor.is_meta or other.tensor.is_meta)
    return constants and one.spec == other.spec and torch.equal(one.tensor, other.tensor)


def _origin(value: Value) -> Value:
    while (step := value.producer) and may_be_skipped(step) and step.inputs[0].spec.shape == value.spec.shape:
        value = step.inputs[0]
    return value


class CallComparison(NamedTuple):
    """What it takes for a part's call to do what the whole batch's does."""

    possible: bool = True
    arguments: Any = None  # frozen ones to use in place of its own, which hold a number such as `1 / len(x)`
    scale: float = 1.0  # for its result, where such a number is inside the function


def compare(whole: Effect, part: Effect, shifts: Mapping[int, int], numbered: int) -> CallComparison:
    """`shifts` and `numbered` are as in `follow_step`."""
    if stated_axes.of_step(whole):  # what happens inside it is the user's word
        ours, theirs = whole.signature, part.signature
        return CallComparison(possible=ours.mode == theirs.mode and _equal(ours.arguments, theirs.arguments))
    found = _compare_forward(whole, part, shifts, numbered)
    if not found.possible or not runs_users_code(whole):
        return found
    if found.arguments is not None and not part.answers and not part.from_real_run:
        with internals.clean_slate():
            part = evaluate(part.signature._replace(arguments=found.arguments))
    return found if custom_twins.do_alike(whole, part, found.scale) else CallComparison(possible=False)


def _compare_forward(whole: Effect, part: Effect, shifts: Mapping[int, int], numbered: int) -> CallComparison:
    ours, theirs = whole.signature, part.signature
    alike = _equal(ours.arguments, theirs.arguments)
    if ours.mode != theirs.mode or not (alike or settings_of(whole.calls, shifts) == settings_of(part.calls, {})):
        return CallComparison(possible=False)
    if not alike and not numbered and _brings_data(whole):
        return CallComparison(possible=_equal(_without_slices(ours.arguments), _without_slices(theirs.arguments)))
    constants, others = constants_of(whole.calls), constants_of(part.calls)
    if constants == others:  # but `beta / len(x)` is the same in both only while `beta` is 0
        live = has_live_numbers(ours.arguments)
        return CallComparison(arguments=_with_numbers_of(ours.arguments, theirs.arguments, ("live",)) if live else None)
    if (not alike or has_live_numbers(ours.arguments)) and not settings_of(whole.calls, {}):
        return CallComparison(arguments=_with_numbers_of(ours.arguments, theirs.arguments, ("live", "scalar", int)))
    last = whole.calls[-1]
    if constants[:-1] == others[:-1] and len(constants) == len(others) and len(last.inputs) == 1:
        (name, (number, *_)), (_, (other, *_)) = constants[-1], others[-1]
        if name == name_of(last) and name in ("mul", "div") and number and other:
            return CallComparison(scale=number / other if name == "mul" else other / number)
    return CallComparison(possible=False)


def compare_lengths(whole: Step, part: Step, cut: Cut) -> CallComparison:
    """For a function that is given a length for each sample as plain numbers, as CTC is."""

    def share(item: object) -> object:
        if isinstance(item, list | tuple):
            return _own_part(item, cut)
        return item

    (args, kwargs), (own_args, own_kwargs) = whole.arguments(), part.arguments()
    pairs = zip((*args, *kwargs.values()), (*own_args, *own_kwargs.values()), strict=True)
    plain = [(ours, list(theirs) if isinstance(theirs, tuple) else theirs) for ours, theirs in pairs]
    return CallComparison(all(isinstance(ours, Value) or share(ours) == theirs for ours, theirs in plain))


def numbered_rows(whole: Effect, part: Effect, cut: Cut) -> int:
    """The length of a `range(len(x))` that the call indexes by, or 0."""
    if whole.signature.func not in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
        return 0
    ours, theirs = (list(_ranges(each.signature.arguments)) for each in (whole, part))
    sizes = {size for size, other in zip(ours, theirs, strict=False) if size == other * cut.parts != other}
    return sizes.pop() if len(sizes) == 1 and len(ours) == len(theirs) == 1 else 0


def _ranges(frozen: object) -> Iterator[int]:
    """For each sequence among frozen arguments, its length if it counts 0, 1, 2 and so on, and otherwise -1."""
    items = None
    if type(frozen) is Held:
        items = frozen.item
    elif type(frozen) is tuple and frozen[0] is list:
        items = frozen[1:]
    if isinstance(items, range | tuple) or (isinstance(items, numpy.ndarray) and items.ndim == 1):
        yield len(items) if list(items) == list(range(len(items))) else -1
    elif type(frozen) is tuple:
        for part in frozen[1:]:
            yield from _ranges(part)


def _equal(one: Any, other: Any) -> bool:
    """Of frozen arguments. Objects that each trace makes anew, such as hooks, count as equal if their types are."""
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_equal, one, other))
    if type(one) is Held:
        if isinstance(one.item, range | numpy.ndarray):
            return bool(numpy.array_equal(one.item, other.item))
        return type(one.item) is type(other.item)
    return bool(one == other) or (one != one and other != other)


def _without_slices(frozen: object) -> object:
    if type(frozen) is not tuple:
        return frozen
    return None if frozen[0] is slice else tuple(map(_without_slices, frozen))


def _brings_data(effect: Effect) -> bool:
    """Whether it makes a tensor from Python values, which no ATen call shows."""
    known = set(range(len(effect.signature.inputs)))
    known.update(wire.tensor for wiring in effect.wiring for wire in wiring.outputs)
    read = {wire.tensor for wiring in effect.wiring for wire in wiring.inputs}
    read.update(result.tensor for result in effect.results)
    return not read <= known


def _with_numbers_of(whole: Any, part: Any, kinds: tuple[object, ...]) -> Any:
    """The part's frozen arguments with the whole batch's numbers of these kinds. Sizes, which are sequences, stay."""

    def chosen(ours: object, theirs: object) -> Any:
        return ours if (ours[0] if type(ours) is tuple else type(ours)) in kinds else theirs

    (_, (_, *args), (_, *kwargs)), (_, (_, *own_args), (_, *own_kwargs)) = whole, part
    named = ((key, chosen(ours, theirs)) for (_, ours), (key, theirs) in zip(kwargs, own_kwargs, strict=True))
    return tuple, (tuple, *map(chosen, args, own_args)), (dict, *named)
