"""Changing a micro-batch's tape so that it computes its exact share of the whole batch's loss."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from fxcost.errors import GuardError
from fxcost.ir import trees
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Argument, Step, Storage, Tape, Value
from fxcost.probing.rewriting import Draft
from fxcost.sharding.steps import chooser
from fxcost.sharding.weights import Patch, Weight, weighted

_WEIGHT = TensorSpec((), (), torch.float64)


class Patched(NamedTuple):
    tape: Tape
    extras: list[Weight | Value]  # what its last inputs are to be: weights, and values of the whole batch


def patched(tape: Tape, patches: Mapping[Step, Patch], dropped: Collection[Step], outputs: Sequence[Value]) -> Patched:
    """`tape` is used up. The new one lacks the `dropped` steps, and returns `outputs`, the loss first."""
    extras: dict[Weight | Value, Value] = {}

    def extra(source: Weight | Value, like: Value | None) -> Value:
        if source not in extras:
            spec, device = (like.spec, like.device) if like else (_WEIGHT, tape.home)
            extras[source] = Value(
                spec,
                requires_grad=False,
                storage=Storage(spec.span, "input"),
                offset=0,
                device=device,
                varies=True,
                family=object(),
                tensor=spec.empty("meta"),
            )
        return extras[source]

    steps: list[Step] = []
    overwritten = {value for value in outputs if value.writes_seen < len(value.storage.written)}  # as by `loss += term`
    copies: dict[Value, Value] = {}
    for step in (step for step in tape.steps if step not in dropped):
        if patch := patches.get(step):
            draft, inputs = Draft(step, autocast=False), list(step.inputs)
            for at, value in patch.whole_values.items():
                inputs[at] = extra(value, inputs[at])
            for at, weight in patch.weights.items():
                inputs[at] = draft.call(weighted, inputs[at], extra(weight, None))
            if patch.checks_rows:
                at, size = chooser(step.effect), inputs[0].spec.numel
                inputs[at] = draft.call(torch.ops.fxcost.checked_mask.default, inputs[at], inputs[2], size)
            if patch.arguments:
                signature = step.effect.signature._replace(arguments=patch.arguments)
                step.effect = dataclasses.replace(step.effect, signature=signature)
            step.inputs = tuple(inputs)
            steps += draft.steps
        steps.append(step)
        for value in (each for each in step.outputs if each in overwritten):
            draft = Draft(step, autocast=False)
            copies[value] = draft.call(torch.clone, value)
            steps += draft.steps
    for index, step in enumerate(steps):
        step.index = index
        for value in step.outputs:
            value.producer = step
    slots = tuple(map(trees.Slot, range(len(extras))))
    arguments = tape.arguments
    if extras:
        arguments = [*arguments, Argument("of_the_batch", slots, tuple(extras.values()), keyword=True)]
    changed = dataclasses.replace(tape, steps=steps, arguments=arguments)
    if outputs := [copies.get(value, value) for value in outputs]:
        changed.template = {"loss": trees.Slot(0), "counted": tuple(map(trees.Slot, range(1, len(outputs))))}
        changed.outputs, changed.loss = list(outputs), outputs[0]
    return Patched(changed, list(extras))


def _checked_mask(mask: torch.Tensor, source: torch.Tensor, size: int) -> torch.Tensor:
    """`masked_scatter` would leave the rest of a source unused, where the whole batch gives it to the next samples."""
    if int(mask.count_nonzero()) * size != source.numel() * mask.numel():
        raise GuardError(
            "masked_scatter hands out its source in order, and a micro-batch's mask does not take just that "
            "micro-batch's rows of it. Give each sample its own rows."
        )
    return mask.clone()


_library = torch.library.Library("fxcost", "FRAGMENT")
_library.define("checked_mask(Tensor mask, Tensor source, int size) -> Tensor")
_library.impl("checked_mask", _checked_mask, "CompositeExplicitAutograd")
_library.impl("checked_mask", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fxcost::checked_mask", lambda mask, source, size: torch.empty_like(mask), lib=_library)
