"""Timing the distinct calls that make up most of a step, the longest first, within a budget."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fxcost.costs.counts.counting import Counted
from fxcost.costs.memory.optimizers import Optimizer, is_8bit, optimizer_cost
from fxcost.costs.time.measured import optimizer_signature, signature_of
from fxcost.costs.time.op_time import op_time, optimizer_time
from fxcost.hardware import heap
from fxcost.hardware.device import Device
from fxcost.hardware.host import free_memory
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.kernels.dispatch import interpreting
from fxcost.kernels.stopwatch import Stopwatch
from fxcost.torch_compat import internals

_SECONDS_EACH = 0.1  # to spend on one call, once it has had its fewest runs
_RUNS_EACH = 5  # a warm-up, the fewest runs, and making the data
_STEADY_SECONDS = 1.0  # for about so long, a core that shares its processor keeps one pace
_CPU_ROUNDS = 6
_USES_OF_A_TENSOR = 6  # about how often a step reads or writes each one
_CPU_MARGIN = 3  # times an op's own tensors, for its kernel's temporaries
_OPTIMIZER_BYTES = {"cpu": 2**27, "cuda": 2**30}  # of parameters to time a step on; the rest is scaled


class Job(NamedTuple):
    """One thing to time."""

    signature: str
    label: str
    calls: int  # in one step
    estimate: float  # of one
    nbytes: int
    run: Callable[[Stopwatch], float] | None  # None where its time would mean nothing
    sampled: float = 1.0  # the share of it that is run


class JobResult(NamedTuple):
    job: Job
    seconds: float | None
    note: str = ""  # "stored", or why it keeps its estimate


def call_jobs(calls: Mapping[Counted, int], device: Device) -> list[Job]:
    jobs: dict[str, Job] = {}
    for (call, work), count in calls.items():
        time = op_time(call, work, device)
        if (estimate := time.seconds) and not time.communication:  # a collective cannot run on one rank alone
            signature = signature_of(call, device)
            if signature in jobs:
                count += jobs[signature].calls
            label = " ".join([call.op.overloadpacket.__name__.strip("_"), *map(str, call.inputs[:3])])
            nbytes = sum(spec.span for spec in call.inputs + call.results)
            interpreted = call.op.namespace != "aten" and interpreting()
            run = None if interpreted else _timer(call)
            jobs[signature] = Job(signature, label, calls=count, estimate=estimate, nbytes=nbytes, run=run)
    return list(jobs.values())


def _timer(call: OpCall) -> Callable[[Stopwatch], float]:
    if internals.op_name(call.op) == "fxcost::add_product":  # its flags would let only the first run do the work
        call = call._replace(args=(*call.args[:3], None, *call.args[4:]))
    return lambda stopwatch: stopwatch.time_call(call, _SECONDS_EACH).median


def optimizer_jobs(optimizer: Optimizer | None, params: Sequence[TensorSpec], device: Device) -> list[Job]:
    """A real step over an even sample of the parameters, scaled to all of them."""
    if optimizer is None or not params or optimizer.master_weights or is_8bit(optimizer):  # torch.optim has neither
        return []
    most = _OPTIMIZER_BYTES[device.kind]
    every = math.ceil(sum(spec.nbytes for spec in params) / most) or 1
    sample = [_at_most(most, spec) for spec in params[::every]]
    whole, part = (optimizer_cost(optimizer, specs, device.kind) for specs in (params, sample))
    estimate = optimizer_time(whole.traffic, whole.kernels, device)
    scale = estimate / optimizer_time(part.traffic, part.kernels, device)

    def run(stopwatch: Stopwatch) -> float:
        return scale * stopwatch.time_optimizer(optimizer, sample, _SECONDS_EACH).median

    nbytes = 2 * sum(spec.nbytes for spec in sample) + sum(part.state)
    signature, label = optimizer_signature(optimizer, whole), f"{optimizer} step"
    return [Job(signature, label, calls=1, estimate=estimate, nbytes=nbytes, run=run, sampled=1 / scale)]


def _at_most(nbytes: int, spec: TensorSpec) -> TensorSpec:
    """A dense tensor to time in the place of `spec`, of no more than `nbytes`."""
    if spec.nbytes <= nbytes and spec.dense:
        return spec
    return TensorSpec.contiguous((min(spec.nbytes, nbytes) // spec.dtype.itemsize,), spec.dtype)


def measure(
    jobs: Sequence[Job], device: Device, known: Mapping[str, float], share: float, budget: float
) -> Iterator[tuple[JobResult, float]]:
    """Each outcome with the share of the step that is measured so far, until that reaches `share`.

    A job may come again, with a time that replaces its earlier one.
    """
    deadline = time.perf_counter() + budget
    if device.kind == "cpu":  # as a pipeline does. Or large results would be mapped anew for some runs
        heap.keep_freed(_CPU_MARGIN * max((job.nbytes for job in jobs), default=0))
    stopwatch = Stopwatch(torch.device(device.kind), sum(job.calls * job.nbytes for job in jobs) // _USES_OF_A_TENSOR)
    measured, estimated = 0.0, sum(job.calls * job.estimate for job in jobs)
    start = time.perf_counter()
    timed: list[JobResult] = []
    for job in sorted(jobs, key=lambda job: (job.signature not in known, -job.calls * job.estimate)):
        if job.signature in known:
            outcome = JobResult(job, known[job.signature], "stored")
        elif share < 1 and measured >= share * (measured + estimated):
            break
        else:
            outcome = _attempt(job, stopwatch, deadline - time.perf_counter())
        if outcome.seconds:
            measured, estimated = measured + job.calls * outcome.seconds, estimated - job.calls * job.estimate
        if outcome.seconds and not outcome.note:
            timed.append(outcome)
        yield outcome, measured / (measured + max(estimated, 0.0))
    a_round = time.perf_counter() - start
    if device.kind == "cpu" and a_round > _STEADY_SECONDS:
        for outcome in _averaged(timed, stopwatch, deadline - a_round):
            yield outcome, measured / (measured + max(estimated, 0.0))


def _averaged(first: Sequence[JobResult], stopwatch: Stopwatch, last_start: float) -> Iterator[JobResult]:
    """The mean of each over further rounds.

    A shared core changes its pace by a third from second to second. Ops that were timed at different moments would
    be out of proportion, and so would the stages that are cut by them.
    """
    times = [[each.seconds] for each in first]
    for _ in range(_CPU_ROUNDS - 1):
        if time.perf_counter() > last_start:
            return
        for (job, *_), own in zip(first, times, strict=True):
            own.append(_attempt(job, stopwatch, math.inf).seconds)
            yield JobResult(job, statistics.fmean(filter(None, own)))


@contextlib.contextmanager
def undisturbed(kind: str) -> Iterator[None]:
    """Real kernels may run here, whatever modes the caller is in, and leave its random state as it was."""
    with internals.clean_slate(), torch.random.fork_rng([torch.cuda.current_device()] if kind == "cuda" else []):
        yield


def fits(nbytes: int, kind: str) -> bool:
    return nbytes * (_CPU_MARGIN if kind == "cpu" else 1) <= free_memory(kind)


def failure_of(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return "out of memory"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


def _attempt(job: Job, stopwatch: Stopwatch, seconds_left: float) -> JobResult:
    if job.run is None:
        return JobResult(job, None, "it would run under Triton's interpreter")
    if not fits(job.nbytes, stopwatch.device.type):
        return JobResult(job, None, "out of memory")
    if _RUNS_EACH * job.estimate * job.sampled > seconds_left:
        return JobResult(job, None, "beyond the time budget")
    try:
        with undisturbed(stopwatch.device.type):
            return JobResult(job, job.run(stopwatch))
    except Exception as error:  # any kernel may refuse, a user's own among them
        return JobResult(job, None, failure_of(error))
