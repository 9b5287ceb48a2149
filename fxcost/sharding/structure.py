"""The facts about a tape's steps and values that splitting it along any axis needs."""

import re

import torch

from fxcost.ir import graph_ops
from fxcost.ir.tape import STATE_KINDS, Step, Tape, Value, readers_among
from fxcost.probing.rewriting import with_steps
from fxcost.sharding.axes import is_product


class Structure:
    """Which steps read each value of a tape, which values are weights, and what must stay whole."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.readers = readers_among(tape.steps)
        self.weights = {value for value in tape.state.values() if value.storage.kind == "param"}  # and what they make
        for step in tape.steps:
            others = (value for value in step.inputs if value not in self.weights)
            from_state = all(value.storage.kind in STATE_KINDS and not value.producer for value in others)
            if from_state and not self.weights.isdisjoint(step.inputs):
                self.weights.update(step.outputs)
        # A share is a copy, so a write to it would not reach the tensor's other views, or the model's state.
        self._aliased = {step.inputs[0].storage for step in tape.steps if step.func is graph_ops.after}
        self._aliased.update(v.storage for step in tape.steps for v in step.writes if v.storage.kind != "activation")
        # A hook takes the whole gradient, and would get none on a copy that was gathered for it.
        self._hooked = {step.inputs[0] for step in tape.steps if step.func is torch.Tensor.register_hook}

    def can_be_split(self, value: Value) -> bool:
        is_pinned = value.storage in self._aliased or value in self._hooked
        return not (is_pinned or value.dynamic or value.storage.quantised)

    def can_work_on_shares(self, step: Step) -> bool:
        """Code that fxcost cannot see into may hold sizes of its own."""
        hidden = isinstance(step.func, graph_ops.Opaque) or step.func is graph_ops.flex_attention
        return bool(step.outputs) and not (hidden or step.effect.answers or step.effect.from_real_run)

    def matrix_of(self, step: Step) -> Value | None:
        """The weight, if the step multiplies an activation by one."""
        matrices = [value for value in step.inputs if value in self.weights and len(value.spec.shape) > 1]
        multiplies = len(matrices) == 1 and len(step.outputs) == 1 and step.outputs[0] not in self.weights
        return matrices[0] if multiplies and any(map(is_product, step.effect.calls)) else None


def without_unread(tape: Tape) -> Tape:
    """Such as `x[0]` in `x[0].numel()`. What they read would otherwise have to stay whole for them."""
    read, unread = {*tape.outputs, tape.loss}, dict[Step, list[Step]]()
    for step in reversed(tape.steps):
        is_plain = step.outputs and not (step.writes or step.effect.random or step.is_guard or step.effect.answers)
        if is_plain and read.isdisjoint(step.outputs) and not isinstance(step.func, graph_ops.Target):
            unread[step] = []
        else:
            read.update(step.inputs)
    return with_steps(tape, unread) if unread else tape


def in_any_block(module: str) -> str:
    """Its path with `*` for each number, so that one note serves all blocks."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)
