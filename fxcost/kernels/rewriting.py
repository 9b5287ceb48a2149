"""Putting new calls in the place of some of a tape's steps. The tape itself stays as it is."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from fxcost.ir import annotations
from fxcost.ir.graphs import whole_graph
from fxcost.ir.signatures import Signature, freeze
from fxcost.ir.tape import Step, Storage, Tape, Value
from fxcost.probing.forward import evaluate
from fxcost.torch_compat import internals


def readers_of(tape: Tape) -> dict[Value, list[Step | None]]:
    """The steps that read each value, and None for the caller."""
    readers: dict[Value, list[Step | None]] = defaultdict(list)
    for step in tape.steps:
        for value in step.inputs:
            readers[value].append(step)
    for value in tape.outputs:
        readers[value].append(None)
    return readers


class Draft:
    """New steps, which take their module, source line, regions and mode from `like`."""

    def __init__(self, like: Step, *, autocast: bool) -> None:
        self.steps: list[Step] = []
        self._like = like
        self._mode = like.mode if autocast else like.mode._replace(autocast=None)

    def call(self, func: Callable[..., Any], *args: Any) -> Value:
        """Add `func(*args)`, where values stand for tensors, and return its first result."""
        like, inputs = self._like, list(dict.fromkeys(_values_in(args)))
        specs = tuple((value.spec, value.requires_grad) for value in inputs)
        arguments = (tuple, _frozen(args, inputs), (dict,))
        with internals.clean_slate():
            effect = evaluate(Signature(func, arguments, specs, self._mode, like.effect.signature.backend))
        outputs = tuple(
            Value(each.spec, each.requires_grad, Storage(each.spec.span, "activation"), 0, inputs[0].device, True, None)
            for each in effect.results
        )
        sets_autocast = like.sets_autocast or self._mode != like.mode
        self.steps.append(
            dataclasses.replace(like, effect=effect, inputs=tuple(inputs), outputs=outputs, sets_autocast=sets_autocast)
        )
        return outputs[0]

    def giving(self, outputs: Sequence[Value]) -> list[Step]:
        """The steps, of which the last now makes `outputs`, so that their readers need no change."""
        self.steps[-1].outputs = tuple(outputs)
        return self.steps


def rewritten(tape: Tape, replacements: Mapping[Step, Sequence[Step]]) -> fx.GraphModule:
    """The graph of `tape`, with each key of `replacements` giving way to its steps, which may be none."""
    steps = [dataclasses.replace(new) for step in tape.steps for new in replacements.get(step, (step,))]
    graph_module = whole_graph(dataclasses.replace(tape, steps=steps))
    annotations.start(graph_module, {"example": tape})
    return graph_module


def _values_in(items: Iterable[Any]) -> Iterable[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, tuple | list):
            yield from _values_in(item)


def _frozen(item: Any, inputs: list[Value]) -> Any:
    if isinstance(item, Value):
        return ("tensor", inputs.index(item))
    if isinstance(item, tuple | list):
        return (type(item), *(_frozen(part, inputs) for part in item))
    return freeze(item, id)
