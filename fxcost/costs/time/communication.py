"""The time of a collective in a graph, and how much of it the ops around it hide."""

from collections.abc import Sequence
from typing import NamedTuple

from fxcost.costs.counts.rules.collectives import COLLECTIVE_OF
from fxcost.costs.time.load import LIBRARY_CALL, Load
from fxcost.errors import UsageError
from fxcost.hardware.collectives import collective_time
from fxcost.hardware.device import Device
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.ir.tape import Step, Value
from fxcost.probing.inference import Packed
from fxcost.records.mesh import EXPERT
from fxcost.torch_compat.internals import op_name
from fxcost.torch_compat.process_groups import group_ranks


class Turn(NamedTuple):
    """What one step asks of the device and of its communication lane."""

    compute: float
    communication: float
    waits: bool  # for its inputs and for its own collective, even if it computes nothing


def collective_load(call: OpCall, device: Device) -> Load:
    if is_dispatch(call):
        seconds = dispatch_time(collective_bytes(call), device, _ranks(call))
    else:
        seconds = collective_time(COLLECTIVE_OF[op_name(call.op)], collective_bytes(call), device, _ranks(call))
    return Load({}, {}, 0, kernels=0, host=LIBRARY_CALL, communication=seconds)


def is_dispatch(call: OpCall) -> bool:
    """Whether it takes tokens to their experts, or back."""
    return op_name(call.op) == "fxcost::all_to_all" and call.arg("axis") == EXPERT


def dispatch_time(nbytes: float, device: Device, ranks: Sequence[int]) -> float:
    return collective_time("all-to-all", nbytes * device.dispatch_share, device, ranks)


def collective_bytes(call: OpCall) -> int:
    """Those of the whole tensor, of which a device may have a part."""
    return max(map(_nbytes, (call.results, *call.args)))


def exposed_communication(steps: Sequence[Step], turns: Sequence[Turn]) -> list[float]:
    """For each step, how long the device stands idle for its collective.

    Collectives take their turn on one lane, beside the kernels. The device stops at the first step that needs a result.
    """
    exposed, now, lane_free, last = [0.0] * len(steps), 0.0, 0.0, 0
    in_flight: dict[Value, tuple[float, int]] = {}  # when each value arrives, and the step that sent for it
    for at, (step, turn) in enumerate(zip(steps, turns, strict=True)):
        if not (in_flight or turn.communication):
            now += turn.compute
            continue
        arrival, sender = max((in_flight[value] for value in step.inputs if value in in_flight), default=(0.0, at))
        if turn.compute or turn.communication or turn.waits:
            exposed[sender] += max(arrival - now, 0.0)
            now = max(now, arrival) + turn.compute
        if turn.communication:
            arrival = lane_free = max(lane_free, now) + turn.communication
            sender = last = at
            if turn.waits:
                exposed[at] += arrival - now
                now = arrival
        if arrival > now:  # a view of what has not arrived has not arrived either
            in_flight.update(dict.fromkeys(step.outputs, (arrival, sender)))
    exposed[last] += max(lane_free - now, 0.0)
    return exposed


def _nbytes(argument: object) -> int:
    if isinstance(argument, TensorSpec):
        return argument.nbytes
    return sum(map(_nbytes, argument)) if isinstance(argument, tuple) else 0


def _ranks(call: OpCall) -> Sequence[int]:
    """Where the group does not exist in this process and the op gives its size, its ranks are taken as neighbours."""
    group = next((each for name in ("group_name", "process_group") if (each := call.arg(name)) is not None), None)
    ranks = call.arg("ranks") or group_ranks(group.script_object if isinstance(group, Packed) else group)
    size, stride = (
        call.arg("group_size") or len(call.arg("input_split_sizes") or ()),
        dict(call.kwargs).get("stride", 1),
    )
    if ranks := ranks or range(0, size * stride, stride):
        return ranks
    raise UsageError(
        f"{op_name(call.op)} runs on the process group {group!r}, which does not exist in this process, so its size is "
        "unknown. Cost the graph while the group exists; torch's 'fake' backend gives one of any size."
    )
