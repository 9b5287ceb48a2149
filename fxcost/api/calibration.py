"""Fitting a device's peaks and factors to the machine at hand."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch

from fxcost.costs.counts.counting import Counted
from fxcost.costs.memory.optimizers import Optimizer, optimizer_cost
from fxcost.costs.time.fit import Sample, Samples
from fxcost.costs.time.op_time import op_load, optimizer_load
from fxcost.hardware import probes
from fxcost.hardware.catalogue import described_device
from fxcost.hardware.device import Device, factors_of, precision_of
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.kernels.hot_ops import fits, undisturbed
from fxcost.kernels.stopwatch import Stopwatch
from fxcost.passes.estimate_time import step_calls
from fxcost.recipe.options import Arguments, Model, Recipe
from fxcost.recipe.road import annotate

aten = torch.ops.aten
_PULL = 0.3  # toward the kind's own factors: weak, since each factor has probes of its own
_GPU_BATCH, _BATCH_A_THREAD, _LARGEST_CPU_BATCH = 256, 2, 32
_SECONDS_EACH = 0.02


def calibrate(kind: str, report: Callable[[float], None] = lambda done: None) -> tuple[Device, float]:
    """This machine's "cpu" or "cuda" device, and the median error of its fit. `report` hears the share done."""
    with undisturbed(kind):
        stopwatch = Stopwatch(torch.device(kind))
        device = _with_peaks(described_device(kind), stopwatch)
        calls, timed = _probe_calls(device), {}
        for each in calls:
            with contextlib.suppress(torch.OutOfMemoryError):
                timed[each] = stopwatch.time_call(each.call, _SECONDS_EACH).median
            report(len(timed) / len(calls))
        if kind == "cpu":  # its convolutions may beat its matmuls
            best = max(2 * work.macs / seconds for (_, work), seconds in timed.items() if work)
            peak = max(float(f"{best:.3g}"), device.peak_flops("fp32"))
            device = dataclasses.replace(device, flops=dict(device.flops) | {"fp32": peak})
        samples = [Sample([(load, 1)], took) for each, took in timed.items() if (load := op_load(*each, device))]
        samples += _optimizer_samples(device, stopwatch)
        # The stopwatch leaves out what the host spends around a call, so that is found last, from a whole step.
        arrays = Samples(samples, kind)
        factors = arrays.fit({**factors_of(device), "launch": 0.0, "library": 0.0}, _PULL)
        error = float(np.median(np.abs(arrays.predict(factors) / arrays.seconds - 1)))
        factors |= _host_times(dataclasses.replace(device, factors=factors), factors_of(device))
        factors = dict(device.factors) | factors
    return dataclasses.replace(device, factors=factors, basis="calibrated"), error


def _with_peaks(device: Device, stopwatch: Stopwatch) -> Device:
    """A datasheet's peaks stay, so that MFU means what it does elsewhere. Assumed ones give way to the best seen."""
    if device.basis != "assumed":
        return device
    block = TensorSpec.contiguous((2**28 if device.kind == "cuda" else 2**25,), torch.uint8)
    copy = stopwatch.time_call(OpCall(aten.copy_.default, (block, block), (), (block,)), 0.2)
    peaks = dict(device.flops)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        size, seconds = 128, 0.0
        while seconds < 0.01 and size < 8192:
            size *= 2
            a, b = TensorSpec.contiguous((size, size), dtype), TensorSpec((size, size), (1, size), dtype)
            seconds = min(stopwatch.time_call(OpCall(aten.mm.default, (a, b), (), (a,)), 0.1).runs)
        peaks[precision_of(dtype)] = float(f"{2 * size**3 / seconds:.3g}")
    return dataclasses.replace(device, flops=peaks, bandwidth=float(f"{2 * block.nbytes / min(copy.runs):.3g}"))


def _calls_of(device: Device, model: Model, args: Arguments) -> collections.Counter[Counted]:
    recipe = Recipe.checked(device=device, optimizer=None, measurements=None)
    return step_calls(annotate(model, (args, None, None), recipe), device).distinct()


def _probe_calls(device: Device) -> list[Counted]:
    on_gpu = device.kind == "cuda"
    batch = _GPU_BATCH if on_gpu else min(_BATCH_A_THREAD * max(device.units, 2), _LARGEST_CPU_BATCH)
    loads = {
        each: op_load(*each, device)
        for layer, inputs in probes.probes(batch, torch.float16 if on_gpu else torch.float32)
        for each in _calls_of(device, layer, inputs)
    }
    return [each for each, load in loads.items() if load and fits(load.traffic, device.kind)]


def _optimizer_samples(device: Device, stopwatch: Stopwatch) -> list[Sample]:
    samples, scale = [], 16 if device.kind == "cuda" else 1
    for size, count in ((2**16, 40), (2**18, 24), (2**20, 8)):
        params = [TensorSpec.contiguous((size * scale,), torch.float32)] * count
        cost = optimizer_cost(Optimizer(), params, device.kind)
        seconds = stopwatch.time_optimizer(Optimizer(), params, 0.1).median
        samples.append(Sample([(optimizer_load(cost.traffic, cost.kernels, device), 1)], seconds))
    return samples


def _host_times(device: Device, prior: Mapping[str, float]) -> dict[str, float]:
    """The host's factors, in the proportion that `prior` has them."""
    model, x = probes.launch_probe(torch.device(device.kind))
    loads = [(op_load(*each, device), count) for each, count in _calls_of(device, model, x).items()]
    runs = []
    for _ in range(30):
        model.zero_grad()
        start = time.perf_counter()
        model(x).backward(x)
        if device.kind == "cuda":
            torch.cuda.synchronize()
        runs.append(time.perf_counter() - start)
    step = Sample([(load, count) for load, count in loads if load], float(np.median(runs)))
    # A GPU works while the host launches, but a CPU's own kernels are part of the step.
    kernels = Samples([step], "cpu").predict(factors_of(device))[0] if device.kind == "cpu" else 0.0
    expected = sum(count * calls * prior[name] for load, count in step.loads for name, calls in load.host.items())
    scale = max(step.seconds - kernels, 0.0) / expected
    return {name: float(f"{scale * prior[name]:.3g}") for name in ("launch", "library", "checkpoint")}
