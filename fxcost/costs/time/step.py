"""From the times of single calls to each one's share of a step, in which host, device and links work side by side."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fxcost.costs.counts.counting import Calls, Counted
from fxcost.costs.counts.rules.collectives import COLLECTIVE_OF, WAITS
from fxcost.costs.counts.work import FREE
from fxcost.costs.time.communication import Turn, exposed_communication
from fxcost.costs.time.measured import Clock
from fxcost.costs.time.op_time import OpTime
from fxcost.costs.time.streams import family_of, synchronises
from fxcost.ir.specs import OpCall
from fxcost.ir.tape import Region, Step
from fxcost.probing.stand_ins import own
from fxcost.records.report import Timing
from fxcost.torch_compat.internals import op_name

_QUEUE_DEPTH = 1024  # launches by which CUDA lets the host get ahead
_ENTERING = Counted(OpCall(own.enter_checkpoint.default, (), (), ()), FREE)
_BURST_SECONDS = 0.1  # by when a GPU has settled at its power limit


class TapeTimes(NamedTuple):
    timings: tuple[Timing, ...]  # one for each step of the tape
    host_exposure: float  # the share of the host's excess over short kernels that the device waits for, in backward
    seconds_by_family: dict[str, float]  # with "launch" for that waiting, and "link" for collectives


class _Totals(NamedTuple):
    """The calls of one step in one direction."""

    times: tuple[OpTime, ...]
    kernel: float
    host: float
    excess: float  # of the host's time over the kernel's, call by call
    communication: float
    measured: float


def stretches(steps: Iterable[Calls]) -> list[list[Calls]]:
    """Runs of steps over which the host may be ahead of the device.

    One ends where the host reads a value from the device, and holds no more launches than CUDA's queue does.
    """
    launches: dict[int, int] = {}  # by the id of a step's calls, which equal steps share
    reads_back: dict[int, bool] = {}
    runs: list[list[Calls]] = [[]]
    for calls in filter(None, steps):
        if id(calls) not in launches:
            launches[id(calls)] = sum(map(_launches, calls))
            reads_back[id(calls)] = any(synchronises(each.call) for each in calls)
        if launches[id(calls)]:
            runs[-1].append(calls)
        if reads_back[id(calls)]:
            runs.append([])
    found = []
    for run in filter(None, runs):
        parts = min(math.ceil(sum(launches[id(calls)] for calls in run) / _QUEUE_DEPTH), len(run))
        found += [run[len(run) * part // parts : len(run) * (part + 1) // parts] for part in range(parts)]
    return found


def with_checkpoints(
    steps: Sequence[Step], forward: Sequence[Calls], recompute: Sequence[Calls]
) -> tuple[list[Calls], list[Calls]]:
    """Both directions, with the host's work on each recomputed region charged to its first step that runs a kernel."""
    forward, recompute = list(forward), list(recompute)
    entered: set[Region] = set()
    for at, step in enumerate(steps):
        if recompute[at] and (regions := set(step.regions) - entered) and any(map(_launches, recompute[at])):
            entered |= regions
            forward[at], recompute[at] = (*forward[at], _ENTERING), (*recompute[at], _ENTERING)
    return forward, recompute


def _launches(counted: Counted) -> bool:
    return family_of(counted.call.op) != "free"


def backward_order(backward: Sequence[Calls], recompute: Sequence[Calls]) -> list[Calls]:
    return [calls for pair in zip(reversed(recompute), reversed(backward), strict=True) for calls in pair]


def sustained_share(seconds: float, training: bool) -> float:
    """How far the power limit holds a GPU back. Training goes on for long, however short its step."""
    return 1.0 if training else min(seconds / _BURST_SECONDS, 1.0)


def step_times(
    clock: Clock,
    steps: Sequence[Step],
    forward: Sequence[Calls],
    backward: Sequence[Calls],
    recompute: Sequence[Calls],
    order: Sequence[int] = (),
) -> TapeTimes:
    """The device waits for the host only in stretches whose launches take longer than their kernels.

    That waiting is shared out over the calls that are shorter than their launch, alike for all of a direction, so that
    equal layers get equal times and the sum over steps is the whole.

    `order` lists the steps as they run, where some stand for several. Each then gets the time of its last turn.
    """
    training, (forward, recompute) = any(backward), with_checkpoints(steps, forward, recompute)
    last_turns = {at: turn for turn, at in enumerate(order or range(len(steps)))}
    if order:
        steps = [steps[at] for at in order]
        forward, backward, recompute = ([calls[at] for at in order] for calls in (forward, backward, recompute))
    burst = 0.0 if training else sum(clock.time(each, 0.0).kernel for calls in forward for each in calls)
    totals = _totals_on(clock, sustained_share(burst, training))
    forward_exposure = _host_exposure(forward, totals)
    backward_exposure = _host_exposure(backward_order(backward, recompute), totals)
    exposures = forward_exposure, backward_exposure, backward_exposure
    waiting = _forward_waiting(steps, forward, totals, forward_exposure)

    keys = list(zip(map(id, forward), map(id, backward), map(id, recompute), waiting, strict=True))
    uses, known, families = collections.Counter(keys), {}, {}
    for key, turn in dict(zip(keys, range(len(keys)), strict=True)).items():
        directions = [totals(calls[turn]) for calls in (forward, backward, recompute)]
        known[key], families[key] = _timing(directions, exposures, waiting[turn])
    by_family: dict[str, float] = collections.defaultdict(float)
    for key, count in uses.items():
        for family, seconds in families[key].items():
            by_family[family] += count * seconds
    return TapeTimes(tuple(known[keys[turn]] for turn in last_turns.values()), backward_exposure, dict(by_family))


def _totals_on(clock: Clock, sustained: float) -> Callable[[Calls], _Totals]:
    known: dict[int, _Totals] = {}

    def totals(calls: Calls) -> _Totals:
        if id(calls) not in known:
            times = tuple(clock.time(each, sustained) for each in calls)
            known[id(calls)] = _Totals(
                times=times,
                kernel=math.fsum(time.kernel for time in times),
                host=math.fsum(time.host for time in times),
                excess=math.fsum(time.excess for time in times),
                communication=math.fsum(time.communication for time in times),
                measured=math.fsum(time.kernel for time in times if time.measured),
            )
        return known[id(calls)]

    return totals


def _host_exposure(steps: Sequence[Calls], totals: Callable[[Calls], _Totals]) -> float:
    waiting = excess = 0.0
    for stretch in stretches(steps):
        each = list(map(totals, stretch))
        waiting += max(sum([step.host - step.kernel - step.communication for step in each]), 0.0)
        excess += sum([step.excess for step in each])
    return min(waiting / excess, 1.0) if excess else 0.0


def _forward_waiting(
    steps: Sequence[Step], forward: Sequence[Calls], totals: Callable[[Calls], _Totals], exposure: float
) -> list[float]:
    turns = {}
    for key, calls in dict(zip(map(id, forward), forward, strict=True)).items():
        own = totals(calls)
        turns[key] = Turn(own.kernel + exposure * own.excess, own.communication, any(map(_waits, calls)))
    if not any(turn.communication for turn in turns.values()):
        return [0.0] * len(forward)
    return exposed_communication(steps, [turns[id(calls)] for calls in forward])


def _waits(counted: Counted) -> bool:
    call = counted.call
    blocks = call.op.namespace in ("c10d", "fxcost") and op_name(call.op) in COLLECTIVE_OF and not call.arg("async_op")
    return blocks or op_name(call.op) in WAITS


def _timing(directions: list[_Totals], exposures: Sequence[float], waited: float) -> tuple[Timing, dict[str, float]]:
    """Backward waits for each collective where it starts it. The longest call says what bounds the step."""
    links = [waited, *(each.communication for each in directions[1:])]
    by_family: dict[str, float] = collections.defaultdict(float, link=sum(links))
    seconds, measured, longest = [], 0.0, (0.0, "")
    for each, exposure, link in zip(directions, exposures, links, strict=True):
        seconds.append(each.kernel + exposure * each.excess + link)
        measured += each.measured + exposure * sum(time.excess for time in each.times if time.measured)
        for time in each.times:
            launching = exposure * time.excess
            by_family[time.family] += time.kernel
            by_family["launch"] += launching
            bound = "launch" if launching > time.kernel + time.communication else time.bound
            longest = max(longest, (time.kernel + time.communication + launching, bound))
    traffic = sum(time.traffic for each in directions for time in each.times)
    (forward, backward, recompute), (_, bound) = seconds, longest
    return Timing(forward, backward, recompute, bound, measured, traffic, waiting=sum(links)), by_family
