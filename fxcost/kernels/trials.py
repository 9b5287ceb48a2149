"""Racing the candidates for one site: a challenger wins only if it agrees, and is faster beyond the noise."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Tape
from fxcost.kernels.candidates import Candidate, SiteGroup, candidates_for, data_for
from fxcost.kernels.compiling import Function, NotCompiled
from fxcost.kernels.fusing import function_of, key_of
from fxcost.kernels.hot_ops import failure_of, fits, undisturbed
from fxcost.kernels.operands import random_tensor
from fxcost.kernels.stopwatch import Stopwatch, Times

_SECONDS, _FEWEST_RUNS = 0.3, 7
_MARGIN, _STANDARD_ERRORS = 0.05, 3
# The largest difference from ATen's result, as a share of that result's largest element, by bytes of an element.
_TOLERANCES = {1: 0.0, 2: 2e-2, 4: 1e-4, 8: 1e-10}
_DIFFERS = "its results differ from ATen's"
_NO_TIME = Times((0.0,))


class RaceEntry(NamedTuple):
    candidate: Candidate
    forward: Times = _NO_TIME
    backward: Times = _NO_TIME
    problem: str = ""

    @property
    def seconds(self) -> float:
        return self.forward.median + self.backward.median


class Trial(NamedTuple):
    group: SiteGroup
    entries: tuple[RaceEntry, ...]  # ATen's first

    @property
    def winner(self) -> RaceEntry:
        own, *challengers = self.entries

        def beats(entry: RaceEntry) -> bool:
            noise = math.hypot(*(times.noise for each in (own, entry) for times in (each.forward, each.backward)))
            return own.seconds - entry.seconds > max(_MARGIN * own.seconds, _STANDARD_ERRORS * noise)

        winners = [entry for entry in challengers if not (entry.problem or own.problem) and beats(entry)]
        return min(winners, key=lambda entry: entry.seconds, default=own)


def verdict_of(tape: Tape, trial: Trial) -> dict[str, float]:
    """For the store: each candidate's seconds, where one that lost counts as no faster than ATen."""
    own = trial.entries[0]
    if any(entry.problem not in ("", _DIFFERS) for entry in trial.entries):  # the next run may have a compiler
        return {}
    key = key_of(tape, trial.group.sites[0])
    return {
        _signature(key, entry.candidate): entry.seconds if entry is trial.winner else max(entry.seconds, own.seconds)
        for entry in trial.entries
    }


def stored_winner(tape: Tape, group: SiteGroup, kind: str, stored: Mapping[str, float]) -> Candidate | None:
    """The winner of an earlier race among the same candidates."""
    key, candidates = key_of(tape, group.sites[0]), candidates_for(tape, group, kind)
    if not all(_signature(key, each) in stored for each in candidates):
        return None
    return min(candidates, key=lambda each: stored[_signature(key, each)])


def _signature(key: str, candidate: Candidate) -> str:
    precision = ", tf32" if _on_tf32() else ""
    return f"race({key}, {candidate.name}{precision})"


def _on_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class _Prepared(NamedTuple):
    forward: Callable[[], object]
    backward: Callable[[], object] | None
    results: list[Tensor]  # outputs, then gradients


def race(tape: Tape, group: SiteGroup, stopwatch: Stopwatch) -> Trial:
    kind = stopwatch.device.type
    with undisturbed(kind):
        candidates = candidates_for(tape, group, kind)
        try:
            if not fits(len(candidates) * (group.forward.nbytes + group.backward.nbytes), kind):
                raise MemoryError
            return Trial(group, _entries(tape, group, candidates, stopwatch))
        except Exception as error:  # with no result from ATen, there is nothing to compare with
            return Trial(group, (RaceEntry(candidates[0], problem=failure_of(error)),))


def _entries(tape: Tape, group: SiteGroup, candidates: list[Candidate], stopwatch: Stopwatch) -> tuple[RaceEntry, ...]:
    site = group.sites[0]
    for positive in (False, True):  # logarithms and roots need the second
        inputs = data_for(site, stopwatch.device, positive=positive)
        own = _prepared(function_of(tape, site, site.steps), inputs)
        if not any(result.isnan().any() for result in own.results):
            break
    dtypes = {value.spec.dtype for step in site.steps for value in step.inputs + step.outputs}
    narrow = [dtype.itemsize for dtype in dtypes if dtype.is_floating_point]
    on_tf32 = group.contracts and stopwatch.device.type == "cuda" and _on_tf32()
    tolerance = _TOLERANCES[2 if on_tf32 else min([*narrow, 8])]
    runs, problems = {0: own}, {}
    for at, candidate in enumerate(candidates[1:], 1):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", NotCompiled)
                run = _prepared(function_of(tape, site, candidate.draft(site)), inputs)
        except Exception as error:  # compilers fail in many ways
            problems[at] = f"failed to compile or run: {failure_of(error)}"
        else:
            if _agree(run.results, own.results, tolerance):
                runs[at] = run
            else:
                problems[at] = _DIFFERS
    functions = [function for run in runs.values() for function in (run.forward, run.backward) if function]
    times = iter(stopwatch.time(functions, _SECONDS, group.forward.nbytes, fewest=_FEWEST_RUNS))
    timed = {at: (next(times), next(times) if run.backward else _NO_TIME) for at, run in runs.items()}
    return tuple(
        RaceEntry(each, *timed[at]) if at in timed else RaceEntry(each, problem=problems[at])
        for at, each in enumerate(candidates)
    )


def _prepared(function: Function, inputs: list[Tensor]) -> _Prepared:
    outputs = list(function(*inputs))
    roots, leaves = ([tensor for tensor in tensors if tensor.requires_grad] for tensors in (outputs, inputs))
    if not roots:
        return _Prepared(lambda: function(*inputs), None, outputs)
    seeds = [
        random_tensor(TensorSpec.of(torch.empty_like(root)), root.device, seed=len(inputs) + at)
        for at, root in enumerate(roots)
    ]

    def backward() -> Sequence[Tensor]:
        return torch.autograd.grad(roots, leaves, seeds, retain_graph=True, materialize_grads=True)

    return _Prepared(lambda: function(*inputs), backward, [*outputs, *backward()])


def _agree(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    def close(ours: Tensor, theirs: Tensor) -> bool:
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if not (theirs.is_floating_point() or theirs.is_complex()) or not theirs.numel():
            return torch.equal(ours, theirs)
        scale = theirs.detach().abs().nan_to_num(0, 0).max().item()
        return torch.allclose(ours, theirs, rtol=0, atol=tolerance * scale)  # a NaN agrees with nothing

    return len(found) == len(expected) and all(map(close, found, expected))
