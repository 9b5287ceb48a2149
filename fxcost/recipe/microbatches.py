"""Tracing a batch beside its micro-batches, to see whether they add up to it."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from fxcost.capture.inputs import Inputs
from fxcost.capture.resizing import BatchSizes, batch_sizes, resized
from fxcost.errors import FxcostError
from fxcost.ir.batches import tensors_of
from fxcost.ir.tape import Tape
from fxcost.passes.own_rewrite import OwnRewrite
from fxcost.recipe.options import Model, Recipe
from fxcost.recipe.rewrites import Pass
from fxcost.recipe.road import tape_by
from fxcost.sharding.placements import Cut
from fxcost.sharding.separation import Separation, separate
from fxcost.sharding.verdicts import check_inputs, counter_warning, warnings_of


def without_own_rewrites(recipe: Recipe) -> tuple[Recipe, tuple[Pass, ...]]:
    """The recipe up to its last pass that may change a result, and the passes after that.

    Those keep results as they are, and may hide them in kernels, so they run once the micro-batches have been proved.
    """
    count = max((at + 1 for at, each in enumerate(recipe.passes) if not isinstance(each, OwnRewrite)), default=0)
    return dataclasses.replace(recipe, passes=recipe.passes[:count]), recipe.passes[count:]


class Proved(NamedTuple):
    """A micro-batch's tape, how it adds to the batch, and what to warn of."""

    tape: Tape
    separation: Separation
    warnings: list[str]

    @property
    def is_exact_for_every_part(self) -> bool:
        axis, metrics = self.separation.axis, self.separation.metrics
        return bool(axis and not (axis.findings or axis.is_for_one_part or any(each.doubt for each in metrics)))


class Batch:
    """One step's inputs, as micro-batches of `size`. `recipe` is the first half of `without_own_rewrites`."""

    def __init__(self, model: Model, inputs: Inputs, size: int, recipe: Recipe, whole: Tape | None = None) -> None:
        self._model, self._recipe, self.size, self.count = model, recipe, size, inputs.size // size
        self.whole = whole  # None for a single micro-batch, and for a graph that holds for one shape
        if whole is None and self.count > 1:
            try:
                self.whole = tape_by(model, inputs.tree, recipe)
            except FxcostError:
                self.whole = None

    def trace(self, inputs: Inputs, index: int) -> Tape:
        return tape_by(self._model, inputs.part(index * self.size, self.size).tree, self._recipe)

    def proved(self, inputs: Inputs, index: int, uneven: bool, known: dict[Hashable, BatchSizes]) -> Proved:
        """`known` has what earlier batches have shown, and gains what this one shows.

        A tape that is guessed from it saves running the model's Python. It is kept only if it is proved exact.
        """
        whole = None if self._recipe.passes else self.whole
        key = self.size, self.count, whole and len(whole.steps)
        if whole and key in known:
            args, kwargs, target = inputs.part(index * self.size, self.size).tree
            given = [*args, *kwargs.values(), target][: len(whole.arguments)]
            if tape := resized(whole, known[key], given):
                guess = Proved(tape, *self.separate(inputs, index, tape, uneven))
                if guess.is_exact_for_every_part:
                    return guess
        tape = self.trace(inputs, index)
        proved = Proved(tape, *self.separate(inputs, index, tape, uneven))
        if whole and proved.is_exact_for_every_part and (sizes := batch_sizes(whole, tape, self.count)):
            known[key] = sizes
        return proved

    def separate(self, inputs: Inputs, index: int, part: Tape, uneven: bool = False) -> tuple[Separation, list[str]]:
        """How that micro-batch, whose tape is `part`, adds to the batch, and what to warn of. It checks the inputs."""
        axes = None
        if self.whole is None:
            given = {(t.shape, t.dtype): axis for t, axis in tensors_of(*inputs.part(0, self.size)) if axis is not None}
            axes = {v: given[key] for v in part.inputs if (key := (v.spec.shape, v.spec.dtype)) in given}
        separation = separate(self.whole or part, part, Cut(self.count, index, uneven), axes)
        check_inputs(separation, inputs.sequences_by_sample())
        counters = self._counters(inputs, index, part)
        return separation, [*warnings_of(separation, part, self.size), *map(counter_warning, counters)]

    def _counters(self, inputs: Inputs, index: int, part: Tape) -> list[str]:
        """The attributes that a second forward would change again. One that settles at once does no harm."""
        before = [attributes[name] for attributes, name, _ in part.assignments]
        try:
            for attributes, name, value in part.assignments:
                attributes[name] = value
            return [each.name for each in self.trace(inputs, index).assignments] if before else []
        finally:
            for (attributes, name, _), value in zip(part.assignments, before, strict=True):
                attributes[name] = value


def planning_warnings(model: Model, inputs: Inputs, size: int, recipe: Recipe, traced: dict[int, Tape]) -> list[str]:
    """Those that training in micro-batches of `size` would give. `traced` has the recipe's tapes, by size of batch."""
    recipe, later = without_own_rewrites(recipe)
    traced = {} if later else traced
    batch = Batch(model, inputs, size, recipe, traced.get(inputs.size) if size < inputs.size else None)
    separation, messages = batch.separate(inputs, 0, traced.get(size) or batch.trace(inputs, 0))
    if separation.axis and (
        separation.axis.is_for_one_part or inputs.sequences_by_sample()
    ):  # the first may be a lucky one
        messages += batch.separate(inputs, batch.count - 1, batch.trace(inputs, batch.count - 1))[1]
    return list(dict.fromkeys(messages))
