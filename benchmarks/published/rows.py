"""A published measurement as a sample for the time model, and a cache of the traces behind it."""

import collections
import csv
import io
import pickle
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

import fxcost
from fxcost.costs.counts.counting import Calls, Counted
from fxcost.costs.counts.work import Work
from fxcost.costs.time.fit import Sample
from fxcost.costs.time.load import sustained
from fxcost.costs.time.op_time import load_time, op_load, optimizer_load
from fxcost.costs.time.step import backward_order, stretches, sustained_share, with_checkpoints
from fxcost.ir import annotations
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.passes.estimate_time import step_calls

Result = TypeVar("Result")


class Row(NamedTuple):
    table: str
    device: fxcost.Device
    group: str  # what is left out together: a family of models or of ops, or one shape of weight or of heads
    name: str
    sample: Sample


class MemoryRow(NamedTuple):
    table: str
    group: str
    name: str
    measured: float
    predicted: float


class TracedStep(NamedTuple):
    """The calls of each op of one step, in the order in which they run."""

    forward: Sequence[Calls]
    backward: Sequence[Calls]
    accumulation: Sequence[Calls]  # adding each weight's gradient to an earlier one
    update: tuple[int, int]  # the optimizer's bytes and kernels


def read_table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def analyze(model: Any, args: Any, kwargs: Any = None, **options: Any) -> fxcost.Report:
    with warnings.catch_warnings(action="ignore"):
        return fxcost.analyze(model, args, kwargs, measurements=None, **options)


def traced_step(report: fxcost.Report, device: fxcost.Device) -> TracedStep:
    calls = step_calls(report.graph_module, device)
    liveness = annotations.peek(report.graph_module, "EstimateMemory").liveness
    forward, recompute = with_checkpoints(calls.tape.steps, calls.forward, calls.recompute)
    return TracedStep(
        forward=forward,
        backward=backward_order(calls.backward, recompute),
        accumulation=[addition(value.spec) for value in liveness.trained],
        update=(liveness.optimizer.traffic, liveness.optimizer.kernels),
    )


def addition(spec: TensorSpec) -> Calls:
    return (Counted(OpCall(torch.ops.aten.add_.Tensor, (spec, spec), (), (spec,)), Work(0, spec.numel)),)


def sample_of(
    directions: Iterable[Sequence[Calls]],
    device: fxcost.Device,
    seconds: float,
    weight: float,
    *,
    training: bool = True,
    repeats: int = 1,
    update: tuple[int, int] = (0, 0),
) -> Sample:
    """What `EstimateTime` adds up for these directions, in the form that can be fitted."""
    share, loads, numbers = sustained_share(seconds, training), [], []
    runs = [stretch for direction in directions for stretch in stretches(direction)]
    for number, stretch in enumerate(runs):
        for counted, count in collections.Counter(each for calls in stretch for each in calls).items():
            if load := op_load(*counted, device):
                loads.append((sustained(load, share), count * repeats))
                numbers.append(number)
    if update[1]:
        loads.append((optimizer_load(*update, device), 1))
        numbers.append(len(runs))
    return Sample(loads, seconds, weight, numbers)


def seconds_by_family(sample: Sample, device: fxcost.Device) -> dict[str, float]:
    """With "link" for collectives, and "launch" for the time that the device waits for its host."""
    seconds, host = collections.defaultdict(float), 0.0
    for load, count in sample.loads:
        time = load_time(load, device)
        seconds[time.family] += count * time.kernel
        seconds["link"] += count * time.communication
        host += count * time.host
    return {**seconds, "launch": max(host - sum(seconds.values()), 0.0)}


def cached(cache: Path | None, name: str, make: Callable[[], Result]) -> Result:
    """`make()`, kept in the user's own folder `cache` between runs."""
    if cache is None:
        return make()
    path = cache / f"{name}.pickle"
    if not path.exists():
        pickled = io.BytesIO()  # so that a failure leaves no part of a file
        _Pickler(pickled).dump(make())
        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickled.getvalue())
    with path.open("rb") as file:
        return _Unpickler(file).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: Any) -> str | None:
        return str(item) if isinstance(item, torch._ops.OpOverload) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        namespace, op, overload = name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), op), overload)
