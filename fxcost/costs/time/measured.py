"""Measured times in place of estimated ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from fxcost.costs.counts.counting import Calls, Counted
from fxcost.costs.memory.optimizers import Optimizer, OptimizerCost
from fxcost.costs.time.contractions import matmul_precision
from fxcost.costs.time.load import combine
from fxcost.costs.time.op_time import OpTime, factors_of, op_time
from fxcost.hardware.device import Device
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.records.report import Timing


class Clock:
    """The time of calls on one device: from `measured`, by signature, or else from the model."""

    def __init__(self, device: Device, measured: Mapping[str, float]) -> None:
        self._device, self._measured = device, measured
        self._calls: dict[int, tuple[Counted, OpTime, bool]] = {}
        self._steps: dict[tuple[int, ...], tuple[tuple[Calls, ...], Timing]] = {}

    def time(self, counted: Counted) -> tuple[OpTime, bool]:
        """One call's time, and whether it is measured."""
        if id(counted) not in self._calls:
            time, device = op_time(*counted, self._device), self._device
            alone = self._measured.get(signature_of(counted.call, device)) if self._measured and time.bound else None
            if alone:  # in a step, the host also has modules to call and a backward graph to build
                time = time._replace(seconds=combine(device.kind, 0, 0, alone, 0, factors_of(device)["launch"]))
            self._calls[id(counted)] = counted, time, bool(alone)
        return self._calls[id(counted)][1:]

    def timing(self, forward: Calls, backward: Calls, recompute: Calls) -> Timing:
        """One step's time. Its longest call says what bounds it."""
        directions = forward, backward, recompute
        key = tuple(map(id, directions))
        if key not in self._steps:
            times = [[self.time(counted) for counted in calls] for calls in directions]
            seconds = [sum(time.seconds for time, _ in each) + 0.0 for each in times]
            every = [pair for each in times for pair in each]
            bound = max(time for time, _ in every).bound if every else ""
            measured = sum(time.seconds for time, is_measured in every if is_measured) + 0.0
            traffic = sum(time.traffic for time, _ in every)
            self._steps[key] = directions, Timing(seconds[0], seconds[1], seconds[2], bound, measured, traffic)
        return self._steps[key][1]

    def paced_for(self, optimizer: Optimizer | None, cost: OptimizerCost) -> Device | None:
        """The device with the factor that gives this step its measured time, so that parts of it can be timed too."""
        measured = optimizer and self._measured.get(optimizer_signature(optimizer, cost))
        if not measured or not cost.traffic:
            return None
        device = self._device
        idle = cost.kernels * factors_of(device)["latency"]
        factor = max(measured - idle, measured / 10) * device.bandwidth / cost.traffic
        return dataclasses.replace(device, factors=dict(device.factors) | {"optimizer": factor})


def signature_of(call: OpCall, device: Device) -> str:
    """The text that `call` is filed under: its op, its operands' layouts and its other arguments.

    Strides follow a shape that is not contiguous, as in `aten.mm.default(bf16[8,64], bf16[64,32]@[1,64])`.
    """
    named = (f"{name}={_text(value)}" for name, value in sorted(call.kwargs) if name not in ("device", "pin_memory"))
    text = f"{call.op}({', '.join([*map(_text, call.args), *named])})"
    on_tf32 = any(matmul_precision(spec.dtype, device) == "tf32" for spec in call.inputs)
    return text + " tf32" * on_tf32


def optimizer_signature(optimizer: Optimizer, cost: OptimizerCost) -> str:
    return f"optimizer({optimizer}, bytes={cost.traffic}, kernels={cost.kernels})"


def _text(value: Any) -> str:
    if isinstance(value, TensorSpec):
        plain = TensorSpec.contiguous(value.shape, value.dtype)
        return str(value) if value == plain else f"{value}@{_text(value.stride)}"
    if isinstance(value, tuple):
        return f"[{','.join(map(_text, value))}]"
    if value is None or isinstance(value, str | int | float | complex | torch.dtype | torch.memory_format):
        return str(value).removeprefix("torch.")
    return type(value).__name__
