"""The traces that a pipeline keeps, and which of them holds for a step: the model and the loss as they are now."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from fxcost.capture.inputs import Inputs
from fxcost.capture.quantised import form_of
from fxcost.capture.restoring import is_number
from fxcost.capture.watching import SlotIdentity, Verdict, Watch
from fxcost.errors import NotExact
from fxcost.ir import collector, trees
from fxcost.runtime.tracing.computations import Computation
from fxcost.runtime.tracing.microbatch import ThisProcess
from fxcost.runtime.tracing.overruns import Overruns
from fxcost.runtime.tracing.program import Program
from fxcost.runtime.tracing.retracing import Retracer
from fxcost.runtime.tracing.shared_modules import SharedModules
from fxcost.runtime.training.work import BatchWork

ALWAYS_KEPT, MOST_PROGRAMS = 32, 2048
MOST_CALLS = 200_000  # that they keep in memory together, at 2 to 3 KiB each


class _Key(NamedTuple):
    """What must be equal for a kept program to serve a step. Keys are only ever compared whole."""

    inputs: Hashable
    computation: Computation
    mode: Hashable


class _Entry(NamedTuple):
    key: _Key
    program: Program
    calls: int


class Programs:
    def __init__(self, retracer: Retracer, process: ThisProcess) -> None:
        self._retracer, self.process = retracer, process
        self._kept: list[_Entry] = []  # the latest first
        self._numbers: dict[trees.Path, Any] = {}  # among the current inputs, where a `Watch` can see them
        self._moving: set[SlotIdentity] = set()
        self._names: set[str] = set()
        self._forms = collections.defaultdict[int, SharedModules](SharedModules)
        self._overruns = Overruns(retracer.plan, process.rank)

    def work(self, inputs: Inputs, computation: Computation, backward: bool) -> tuple[BatchWork, Hashable]:
        """Also returns the mode, which all ranks must share."""
        leaves, mode = trees.leaves(inputs.tree), self._mode(backward)
        self._numbers.clear()
        self._numbers.update((path, leaf) for path, leaf in leaves.items() if is_number(leaf))
        forms = tuple((path, _form(leaf)) for path, leaf in leaves.items())
        key = _Key(inputs=forms, computation=computation, mode=mode)
        if program := self._find(key, inputs):
            work = program.work(inputs)
        else:
            key = next((key._replace(mode=each.key.mode) for each in self._kept if each.key.mode == mode), key)
            others = [leaf for leaf in leaves.values() if not (is_number(leaf) or isinstance(leaf, torch.Tensor))]
            roots = self._retracer.model, *computation[:2], self._numbers, *self._retracer.recipe.passes, *others
            with collector.paused():
                program, work = self._new(inputs, computation, backward, self._watch(roots, mode))
        self._keep(key, program)
        return work, mode

    def _new(self, inputs: Inputs, computation: Computation, backward: bool, watch: Watch) -> tuple[Program, BatchWork]:
        """In the largest micro-batches, up to the planned size, that divide the batch.

        Where those are not exact, a plan of one micro-batch for each replica keeps to that, whatever their size.
        """
        retracer, plan = self._retracer, self._retracer.plan

        def in_parts_of(size: int) -> tuple[Program, BatchWork]:
            program = Program(
                retracer, self.process, inputs, size, computation, backward, watch, self._tracked, self._forms
            )
            program.holds_for(inputs)
            return program, program.work(inputs, self._overruns if backward else None)

        share, left_over = divmod(inputs.size, plan.data_parallel)
        spares_blanks = plan.expert_parallel > 1 and not left_over
        given = share if self.process.local_batches or spares_blanks else inputs.size
        size = max(size for size in range(1, min(plan.microbatch_size, given) + 1) if given % size == 0)
        try:
            return in_parts_of(size)
        except NotExact as error:
            if plan.microbatches > 1 or size == inputs.size or (size == share and not left_over):
                raise
            if left_over:
                cause = f"A batch of {inputs.size} cannot be shared evenly by {plan.data_parallel} replicas."
                raise NotExact(
                    [f"{cause} Give a multiple, as a loader does with drop_last=True.", *error.reasons]
                ) from None
        return in_parts_of(share)

    def _keep(self, key: _Key, program: Program) -> None:
        """Put the program first, and drop the oldest ones that no longer fit.

        One that was kept already keeps its old key, so that all keys of a mode share that mode's long tuple.
        """
        own = next((each.key for each in self._kept if each.program is program), key)
        kept = [_Entry(own, program, program.calls), *(each for each in self._kept if each.program is not program)]
        fitting = sum(calls <= MOST_CALLS for calls in itertools.accumulate(each.calls for each in kept))
        self._kept = kept[: min(max(fitting, ALWAYS_KEPT), MOST_PROGRAMS)]

    def _watch(self, roots: Sequence[object], mode: Hashable) -> Watch:
        """A watch over the Python state that a trace reads. The latest of this mode is reused if nothing changed."""
        latest = next((each.program.watch for each in self._kept if each.key.mode == mode), None)
        if latest and not self._moving and latest.is_of(roots) and latest.verdict(set()) is Verdict.HOLDS:
            return latest
        watch = Watch(roots, self._moving, self._names)
        self._names.update(watch.names)
        return watch

    def _find(self, key: _Key, inputs: Inputs) -> Program | None:
        """One that was traced for other data, or for a model that has changed since, is let go."""
        for entry in [entry for entry in self._kept if entry.key == key]:
            verdict = entry.program.watch.verdict(self._moving)
            if verdict is Verdict.HOLDS and entry.program.holds_for(inputs):
                return entry.program
            if verdict is not Verdict.OTHER_NUMBERS:
                self._kept.remove(entry)
        return None

    def _tracked(self, inputs: Inputs) -> Inputs:
        if not any((id(self._numbers), path) in self._moving for path in self._numbers):
            return inputs
        return inputs._replace(tree=trees.rebuild(inputs.tree, self._numbers.get))

    def _mode(self, backward: bool) -> Hashable:
        """What changes back and forth in ordinary use, and so is worth a trace for each value."""
        model, kind = self._retracer.model, self.process.device.type
        modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        parameters = (each for module in modules for each in module._parameters.values() if each is not None)
        return (
            tuple(module.training for module in modules),
            tuple(form_of(each) or (each.requires_grad, each.dtype, each.shape) for each in parameters),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            backward,
        )


def _form(leaf: object) -> object:
    """What a trace depends on in one input. Of a number that is only the type, since the `Watch` checks its value."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
    if isinstance(leaf, numpy.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    if is_number(leaf):
        return type(leaf)
    return repr(leaf) if isinstance(leaf, str | bool | torch.Size | None) else id(leaf)
