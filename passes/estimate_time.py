"""`EstimateTime`: how long each node takes on a device."""

from typing import Any, NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.capture import annotations
from fxcost.capture.tape import Tape
from fxcost.costs.counting import Calls
from fxcost.costs.timing import OpTime, op_time
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.device import Device
from fxcost.passes.backward_cost import count_backward
from fxcost.passes.count_flops import count_forward
from fxcost.passes.shape_prop import tape_for
from fxcost.records.report import Timing


class TimeEstimate(NamedTuple):
    tape: Tape
    device: Device
    timings: tuple[Timing, ...]  # one for each step


class EstimateTime(PassBase):
    """Sets `node.meta["time"]`: seconds `forward`, `backward` and `recompute`, and what `bound`s them.

    Without `BackwardCost` before it, it times the forward pass alone.
    """

    def __init__(self, device: Any = None, *, measurements: Any = "auto") -> None:
        self._device = resolve_device(device)

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp", "CountFlops")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape = tape_for(graph_module, self._device)
        forward, backward = (annotations.peek(graph_module, name) for name in ("CountFlops", "BackwardCost"))
        if tape is not forward.tape:
            forward = count_forward(tape, forward.counter)
            backward = backward and count_backward(tape, forward.counter)
        nothing: list[Calls] = [()] * len(tape.steps)
        later = (backward.calls, backward.recompute_calls) if backward else (nothing, nothing)
        known: dict[tuple[int, ...], Timing] = {}
        timings = []
        for directions in zip(forward.calls, *later, strict=True):
            key = tuple(map(id, directions))
            if key not in known:
                known[key] = self._timing(directions)
            timings.append(known[key])
        annotations.put(graph_module, "EstimateTime", TimeEstimate(tape, self._device, tuple(timings)))
        annotations.label_nodes(graph_module, "time", zip(tape.steps, timings, strict=True), Timing())
        return PassResult(graph_module, False)

    def _timing(self, directions: tuple[Calls, ...]) -> Timing:
        times = [[op_time(call, work, self._device) for call, work in calls] for calls in directions]
        every: list[OpTime] = [time for each in times for time in each]
        forward, backward, recompute = (sum(time.seconds for time in each) for each in times)
        bound = max(every, key=lambda time: time.seconds).bound if every else ""
        return Timing(forward, backward, recompute, bound, 0.0, sum(time.traffic for time in every))
