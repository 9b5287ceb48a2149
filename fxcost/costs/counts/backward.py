"""What autograd runs for a list of steps, in its order: each step's backward, and each region's recomputation."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.ir.tape import Region, Regions, Step, Tape, Value
from fxcost.probing.backward import BackwardEffect, probe_backward
from fxcost.probing.inference import infer
from fxcost.torch_compat import internals


class BackwardStep(NamedTuple):
    step: Step
    effect: BackwardEffect
    incoming: tuple[Value, ...]  # the outputs that have a gradient
    sums: tuple[OpCall | None, ...]  # for each input, the add onto the gradient that a later reader gave it


class Replay(NamedTuple):
    """A region's forward, run again. torch stops it as soon as the last tensor is saved."""

    region: Region
    depth: int
    steps: tuple[Step, ...]
    stops_early: bool  # the last step runs only up to its `last_save`

    def calls(self) -> Iterator[tuple[Step, int]]:
        """Each step, with how many of its calls run."""
        for step in self.steps:
            cut = self.stops_early and step is self.steps[-1]
            yield step, step.effect.last_save.calls if cut else len(step.effect.calls)


Action = BackwardStep | Replay
_needs_a_gradient = operator.attrgetter("requires_grad")


def seeds_of(tape: Tape) -> list[Value]:
    """Where backward starts: the loss, or else every output that needs a gradient."""
    values = tape.outputs if tape.loss is None else [tape.loss]
    return list(dict.fromkeys(value for value in values if value.requires_grad and tape.grad))


def backward_pass(steps: Sequence[Step], seeds: Sequence[Value], regions: Regions | None = None) -> list[Action]:
    """A value that none of `steps` makes is a leaf. `regions` replaces the steps' own, where given."""
    regions = regions or {}
    members: dict[Region, list[Step]] = {}
    for step in steps:
        for region in regions.get(step, step.regions):
            members.setdefault(region, []).append(step)
    grads = {value: value.spec.densified() for value in seeds}
    actions: list[Action] = []
    for step in reversed(steps):
        reached = [value for value in step.outputs if value in grads]
        incoming = tuple([(step.outputs.index(value), grads.pop(value)) for value in reached])
        if not (incoming and any(map(_needs_a_gradient, step.inputs))):
            continue
        effect = probe_backward(step.effect, incoming)
        for depth, region in enumerate(regions.get(step, step.regions)):
            if region in members and (region.reentrant or step.effect.saves):
                actions.append(_replay(region, depth, members.pop(region), regions))
        sums: list[OpCall | None] = []
        for value, grad in zip(step.inputs, effect.grads, strict=True):
            total = _sum(grads[value], grad.spec) if grad and value in grads else None
            sums.append(total)
            if grad:
                grads[value] = total.results[0] if total else grad.spec
        actions.append(BackwardStep(step, effect, tuple(reached), tuple(sums)))
    return actions


@functools.lru_cache(maxsize=256)
def _sum(first: TensorSpec, second: TensorSpec) -> OpCall:
    with internals.clean_slate():
        return infer(torch.ops.aten.add.Tensor, (first, second), (), "cpu").call


def _replay(region: Region, depth: int, steps: list[Step], regions: Regions) -> Replay:
    if region.reentrant:
        return Replay(region, depth, tuple(steps), False)
    last = max(at for at, step in enumerate(steps) if step.effect.saves)
    inner = regions.get(steps[last], steps[last].regions)[depth + 1 : depth + 2]
    if not inner:
        return Replay(region, depth, tuple(steps[: last + 1]), True)
    # All that an inner region saves is its inputs, on entry.
    before = [step for step in steps[:last] if inner[0] not in regions.get(step, step.regions)]
    return Replay(region, depth, tuple(before), False)
