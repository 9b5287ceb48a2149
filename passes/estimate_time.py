"""`EstimateTime`: how long each node takes on a device."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.costs.counts.counting import Calls, Counted
from fxcost.costs.time.error import step_kind
from fxcost.costs.time.measured import Clock
from fxcost.costs.time.step import step_times
from fxcost.hardware.catalogue import DeviceSpec, resolve_device
from fxcost.hardware.device import Device
from fxcost.hardware.store import Store
from fxcost.ir import annotations
from fxcost.ir.edits import with_edits
from fxcost.ir.tape import Tape
from fxcost.passes.backward_cost import backward_counts
from fxcost.passes.count_flops import forward_counts
from fxcost.passes.own_rewrite import splits_on
from fxcost.passes.shape_prop import tape_for
from fxcost.records.files import PathLike
from fxcost.records.mesh import TENSOR
from fxcost.records.report import Timing


class TapeCalls(NamedTuple):
    """The ATen calls of a graph on one device. Each sequence has an entry for each step of `tape`."""

    tape: Tape
    forward: tuple[Calls, ...]
    backward: tuple[Calls, ...]
    recompute: tuple[Calls, ...]

    def distinct(self) -> collections.Counter[Counted]:
        return collections.Counter(each for calls in (*self.forward, *self.backward, *self.recompute) for each in calls)


class TimeEstimate(NamedTuple):
    tape: Tape
    device: Device  # at the optimizer's measured pace, where there is one
    timings: tuple[Timing, ...]  # one for each step
    optimizer_measured: bool
    host_exposure: float = 1.0  # how much of a short kernel's launch the device waits for, in backward
    kind: str | None = None  # of step, by what takes its time; None where the nodes gave the times
    launching: float = 0.0  # the share of the step in which the device waits for the host


class EstimateTime(PassBase):
    """Sets `node.meta["time"]` to an `fxcost.Timing`: seconds each way, and what `bound`s them.

    A node's time is its share of the step: a launch or a collective that other work hides costs it nothing.
    `measurements` is "auto" for the user's cache, a file, or None. A measured op takes its measured time.
    Without `BackwardCost` before it, it times the forward pass alone.
    """

    def __init__(self, device: DeviceSpec = None, *, measurements: PathLike | None = "auto") -> None:
        self._device = resolve_device(device)
        self._store = None if measurements is None else Store(measurements)

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp", "CountFlops")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        estimate = self.estimate(graph_module)
        annotations.put(graph_module, "EstimateTime", estimate)
        annotations.label_nodes(graph_module, "time", zip(estimate.tape.steps, estimate.timings, strict=True), Timing())
        return PassResult(graph_module, False)

    def estimate(self, graph_module: fx.GraphModule, order: Sequence[int] = ()) -> TimeEstimate:
        """The times, without writing them on the graph. `order` is as for `step_times`."""
        seconds = self._store.for_planning(self._device) if self._store else {}
        if (own := annotations.peek(graph_module, "MeasureHotOps")) and own.hardware == self._device.hardware:
            seconds = {**seconds, **own.seconds}
        clock, calls = clock_of(graph_module, self._device, seconds), step_calls(graph_module, self._device)
        times = step_times(clock, calls.tape.steps, calls.forward, calls.backward, calls.recompute, order)
        memory = annotations.peek(graph_module, "EstimateMemory")
        paced = memory and clock.paced_for(memory.optimizer, memory.liveness.optimizer)
        return TimeEstimate(
            tape=calls.tape,
            device=paced or self._device,
            timings=times.timings,
            optimizer_measured=bool(paced),
            host_exposure=times.host_exposure,
            kind=step_kind(times.seconds_by_family),
            launching=times.seconds_by_family.get("launch", 0.0) / (sum(times.seconds_by_family.values()) or 1.0),
        )


def time_estimate(graph_module: fx.GraphModule, asker: object, own: TimeEstimate | None = None) -> TimeEstimate:
    """This pass's result, or `own`, as the nodes now have it. Times that someone set on every op need no pass."""
    estimate = own or annotations.peek(graph_module, "EstimateTime")
    if estimate is None:
        memory = annotations.peek(graph_module, "EstimateMemory")
        ops = {step.node for step in memory.tape.steps if step.effect.calls}
        if not ops <= annotations.edits(graph_module, "time").keys():
            annotations.require(graph_module, asker, "CountFlops", "BackwardCost", "EstimateTime")
        estimate = TimeEstimate(
            memory.tape, memory.device, (Timing(),) * len(memory.tape.steps), optimizer_measured=False
        )
    return estimate._replace(timings=tuple(with_edits(graph_module, "time", estimate.tape, estimate.timings)))


def step_calls(graph_module: fx.GraphModule, device: Device) -> TapeCalls:
    """What `CountFlops` and `BackwardCost` found, counted again if `device` uses other kernels."""
    tape = tape_for(graph_module, device)
    forward, backward = forward_counts(graph_module, tape), backward_counts(graph_module, tape)
    return TapeCalls(tape, forward.calls, backward.calls, backward.recompute_calls)


def clock_of(graph_module: fx.GraphModule, device: Device, measured: Mapping[str, float]) -> Clock:
    tensors = splits_on(graph_module).get(TENSOR)
    return Clock(device, measured, tensors.degree if tensors else 1)
