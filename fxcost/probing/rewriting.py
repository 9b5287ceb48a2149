"""Putting new calls in the place of some of a tape's steps. The tape itself stays as it is."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from torch import fx

from fxcost.ir import annotations
from fxcost.ir.call_types import Func
from fxcost.ir.effects import Effect
from fxcost.ir.graphs import whole_graph
from fxcost.ir.signatures import Mode, Signature, freeze
from fxcost.ir.tape import Regions, Step, Storage, Tape, Value, readers_among
from fxcost.probing.forward import evaluate
from fxcost.probing.known_effects import known_effects
from fxcost.torch_compat import internals


def readers_of(tape: Tape) -> dict[Value, list[Step | None]]:
    """The steps that read each value, and None for the caller."""
    readers = cast(dict[Value, list[Step | None]], readers_among(tape.steps))
    for value in tape.outputs:
        readers[value].append(None)
    return readers


class Draft:
    """New steps, which take their module, source line, regions and mode from `like`.

    Drafts that share `effects` work out each signature once.
    """

    def __init__(self, like: Step, *, autocast: bool, effects: dict[Signature, Effect] | None = None) -> None:
        self.steps: list[Step] = []
        self._like, self._effects = like, known_effects() if effects is None else effects
        self._mode = like.mode if autocast else like.mode._replace(autocast=None)

    @classmethod
    def outside_of(cls, like: Step, mode: Mode) -> "Draft":
        """In `mode`, whatever settings `like` runs under."""
        effect = dataclasses.replace(like.effect, signature=like.effect.signature._replace(mode=mode))
        return cls(dataclasses.replace(like, effect=effect, sets_autocast=False), autocast=False)

    def call(self, func: Func, *args: Any, **kwargs: Any) -> Value:
        """Add `func(*args, **kwargs)`, where values stand for tensors, and return its first result."""
        inputs = list(dict.fromkeys(_values_in((*args, *kwargs.values()))))
        named = ((key, _frozen(item, inputs)) for key, item in kwargs.items())
        return self.add(func, (tuple, _frozen(args, inputs), (dict, *named)), inputs)[0]

    def add(self, func: Func, arguments: object, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Add a call whose arguments are already frozen, and return all its results."""
        like, specs = self._like, tuple((value.spec, value.requires_grad) for value in inputs)
        signature = Signature(func, arguments, specs, self._mode, like.effect.signature.backend)
        if signature not in self._effects:
            with internals.clean_slate():
                self._effects[signature] = evaluate(signature)
        effect = self._effects[signature]
        outputs = tuple(
            Value(
                spec=each.spec,
                requires_grad=each.requires_grad,
                storage=Storage(each.spec.span, "activation"),
                offset=0,
                device=inputs[0].device,
                varies=True,
                family=None,
            )
            for each in effect.results
        )
        sets_autocast = like.sets_autocast or self._mode != like.mode
        self.steps.append(
            dataclasses.replace(like, effect=effect, inputs=tuple(inputs), outputs=outputs, sets_autocast=sets_autocast)
        )
        return outputs

    def giving(self, outputs: Sequence[Value]) -> list[Step]:
        """The steps, of which the last now makes `outputs`, so that their readers need no change."""
        self.steps[-1].outputs = tuple(outputs)
        return self.steps


def rewritten(
    source: fx.GraphModule, tape: Tape, replacements: Mapping[Step, Sequence[Step]], regions: Regions | None = None
) -> fx.GraphModule:
    """A new graph for `source`, whose tape this is. Each key of `replacements` gives way to its steps, if any.

    It keeps what others wrote on it and on its nodes, and `ShapeProp` will record it anew.
    """
    pairs = [(dataclasses.replace(new), step) for step in tape.steps for new in replacements.get(step, (step,))]
    regions = regions and {new: regions[step] for new, step in pairs}
    changed = dataclasses.replace(tape, steps=[new for new, _ in pairs], rewritten=True)
    graph_module = whole_graph(changed, regions, annotations.foreign_keys(source))
    lasting = {name: annotations.peek(source, name) for name in annotations.OUTLASTING}
    annotations.start(graph_module, {"example": changed, **lasting})
    graph_module.meta = source.meta | graph_module.meta
    return graph_module


def with_steps(tape: Tape, replacements: Mapping[Step, Sequence[Step]]) -> Tape:
    """Each key gives way to its steps, if any. The new tape has values of its own, since each names its producer."""
    values: dict[Value, Value] = {}
    steps: list[Step] = []
    for old in (new for step in tape.steps for new in replacements.get(step, (step,))):
        step = dataclasses.replace(old, index=len(steps), inputs=tuple(values.get(each, each) for each in old.inputs))
        step.outputs = tuple(dataclasses.replace(value, producer=step) for value in old.outputs)
        values.update(zip(old.outputs, step.outputs, strict=True))
        steps.append(step)
    loss = tape.loss and values.get(tape.loss, tape.loss)
    return dataclasses.replace(tape, steps=steps, outputs=[values.get(each, each) for each in tape.outputs], loss=loss)


def _values_in(items: Iterable[object]) -> Iterable[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, tuple | list):
            yield from _values_in(item)


def _frozen(item: object, inputs: list[Value]) -> object:
    if isinstance(item, Value):
        return ("tensor", inputs.index(item))
    if isinstance(item, tuple | list):
        return (type(item), *(_frozen(part, inputs) for part in item))
    return freeze(item, id)
