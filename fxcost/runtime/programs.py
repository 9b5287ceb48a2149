"""The traces that a pipeline keeps, and which of them holds for a step: the model and the loss as they are now."""

from collections.abc import Hashable
from typing import Any

import numpy
import torch

from fxcost.capture.inputs import Inputs
from fxcost.capture.restoring import is_number
from fxcost.capture.watching import SlotIdentity, Verdict, Watch
from fxcost.ir import trees
from fxcost.recipe.options import LossFn
from fxcost.runtime.microbatch import ThisProcess
from fxcost.runtime.program import Program, Work
from fxcost.runtime.retracing import Retracer

MOST_PROGRAMS = 32


class Programs:
    def __init__(self, retracer: Retracer, process: ThisProcess) -> None:
        self._retracer, self._process = retracer, process
        self._kept: list[tuple[Hashable, Program]] = []  # the latest first
        self._numbers: dict[trees.Path, Any] = {}  # among the current inputs, where a `Watch` can see them
        self._moving: set[SlotIdentity] = set()
        self._names: set[str] = set()

    def work(self, inputs: Inputs, loss_fn: LossFn | None, backward: bool) -> tuple[Work, Hashable]:
        """Also returns the mode, which all ranks must share."""
        leaves, mode = trees.leaves(inputs.tree), self._mode(backward)
        self._numbers.clear()
        self._numbers.update((path, leaf) for path, leaf in leaves.items() if is_number(leaf))
        key = tuple((path, _form(leaf)) for path, leaf in leaves.items()), loss_fn is None, mode
        program = self._find(key, inputs)
        if program is None:
            others = [leaf for leaf in leaves.values() if not (is_number(leaf) or isinstance(leaf, torch.Tensor))]
            roots = self._retracer.model, loss_fn, self._numbers, *self._retracer.recipe.passes, *others
            watch = Watch(roots, self._moving, self._names)
            self._names.update(watch.names)
            program = Program(self._retracer, self._process, inputs, loss_fn, backward, watch, self._tracked)
            program.holds_for(inputs)
        work = program.work(inputs)
        self._kept = [(key, program), *(each for each in self._kept if each[1] is not program)][:MOST_PROGRAMS]
        return work, mode

    def _find(self, key: Hashable, inputs: Inputs) -> Program | None:
        """One that was traced for other data, or for a model that has changed since, is let go."""
        for entry in [entry for entry in self._kept if entry[0] == key]:
            verdict = entry[1].watch.verdict(self._moving)
            if verdict is Verdict.HOLDS and entry[1].holds_for(inputs):
                return entry[1]
            if verdict is not Verdict.OTHER_NUMBERS:
                self._kept.remove(entry)
        return None

    def _tracked(self, inputs: Inputs) -> Inputs:
        if not any((id(self._numbers), path) in self._moving for path in self._numbers):
            return inputs
        return inputs._replace(tree=trees.rebuild(inputs.tree, self._numbers.get))

    def _mode(self, backward: bool) -> Hashable:
        """What changes back and forth in ordinary use, and so is worth a trace for each value."""
        model, kind = self._retracer.model, self._process.device.type
        modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        parameters = model.parameters() if modules else ()
        return (
            tuple(module.training for module in modules),
            tuple((parameter.requires_grad, parameter.dtype, parameter.shape) for parameter in parameters),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            backward,
        )


def _form(leaf: object) -> Any:
    """A number's value is the `Watch`'s to check."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
    if isinstance(leaf, numpy.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    if is_number(leaf):
        return type(leaf)
    return repr(leaf) if isinstance(leaf, str | bool | torch.Size | None) else id(leaf)
