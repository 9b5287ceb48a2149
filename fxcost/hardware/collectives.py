"""The time of a collective, from its size and from where the ranks of its group sit.

Ranks fill one machine before the next. `bytes` always means the whole buffer: what an all-gather returns, what a
reduce-scatter is given, and what one rank holds in an all-reduce or an all-to-all.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar, get_args

import numpy as np

from fxcost.errors import unknown_name
from fxcost.hardware.device import Device, factors_of
from fxcost.hardware.links import Link

Collective = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)
Sizes = TypeVar("Sizes", float, np.ndarray)

_SMALLEST_IN_SWITCH = 5  # ranks, below which a ring is as fast as summing in the switch
_SMALL_PROTOCOL_PACE = 8  # how many times as long a byte takes in the protocol that does not wait at each step


class _Group(NamedTuple):
    size: int
    machines: int
    local: int  # the most of its ranks on one machine
    link: Link
    network: Link  # with the bandwidth of all the cards that the group gets on one machine
    factors: Mapping[str, float]


def collective_time(
    collective: Collective, nbytes: Sizes, device: Device, ranks: Sequence[int], *, alone: bool = False
) -> Sizes:
    """The seconds of one collective among the global `ranks`, all on `device`. `nbytes` may be an array of sizes.

    The other ranks of each machine are taken to run the same collective in groups of their own, at the same time. So
    a group with two of a machine's eight ranks gets a quarter of its network cards, unless it runs `alone`.
    """
    if collective not in COLLECTIVES:
        raise unknown_name("collective", collective, COLLECTIVES)
    if len(ranks) < 2:
        return nbytes * 0.0
    group, sizes = _group(device, ranks, alone), np.asarray(nbytes, float)
    if group.machines == 1:
        seconds = _pipelined(*_inside(collective, sizes, group), group.factors["ramp"])
    elif collective == "all-to-all":
        seconds = _exchange(sizes, group)
    elif collective == "all-reduce":
        seconds = np.minimum(2 * _ring(sizes, group), _tree(sizes, group))
    else:
        seconds = _ring(sizes, group)
    seconds = np.where(sizes > 0, seconds, 0.0)
    return seconds if isinstance(nbytes, np.ndarray) else float(seconds)


def _group(device: Device, ranks: Sequence[int], alone: bool) -> _Group:
    counts = collections.Counter(rank // device.per_machine for rank in ranks).values()
    factors, local = factors_of(device), max(counts)
    links = max(local - 1, 1) if factors["direct_links"] else 1
    sharing = min(counts) if alone else device.per_machine
    cards = min(counts) * min(device.network_cards / sharing, 1) if device.network_cards else 1
    return _Group(
        size=len(ranks),
        machines=len(counts),
        local=local,
        link=Link(device.link_latency, device.link_bandwidth * links),
        network=Link(device.network_latency, device.network_bandwidth * cards),
        factors=factors,
    )


def _pipelined(latency: float, streaming: np.ndarray, ramp: float) -> np.ndarray:
    """A buffer moves in chunks, and the best size of chunk loses a multiple of the geometric mean of the two times."""
    return latency + streaming + ramp * np.sqrt(latency * streaming)


def _inside(collective: Collective, sizes: np.ndarray, group: _Group) -> tuple[float, np.ndarray]:
    """The latency and the streaming time among the ranks of one machine."""
    ranks, factors = group.local, group.factors
    if ranks == 1:
        return 0.0, np.zeros_like(sizes)
    steps = (ranks - 1) * (2 if collective == "all-reduce" else 1)
    streaming = sizes / ranks * (steps + factors["own_share"]) / group.link.bandwidth
    if collective == "all-reduce" and ranks >= _SMALLEST_IN_SWITCH:
        streaming = streaming * factors["switch_sum"]
    hops = steps * factors["exchange_hop" if collective == "all-to-all" else "ring_hop"]
    start = factors["exchange_start" if collective == "all-to-all" else "ring_start"]
    return group.link.latency * (start + hops), streaming


def _ring(sizes: np.ndarray, group: _Group) -> np.ndarray:
    """Once around all ranks. Each network card carries a ring of its own."""
    factors, network = group.factors, group.network
    latency, inside = _inside("all-gather", sizes, group)
    streaming = np.maximum(sizes * (1 - 1 / group.size) / network.bandwidth, inside)
    small = group.machines * latency + (group.machines - 1) * network.latency + _SMALL_PROTOCOL_PACE * streaming
    large = latency + (group.size - 1) * network.latency * factors["network_step"] + streaming
    return np.minimum(small, large)


def _tree(sizes: np.ndarray, group: _Group) -> np.ndarray:
    """Sum inside each machine, then up and down a tree of machines. Two machines send the buffer once, more twice."""
    factors, network = group.factors, group.network
    latency, inside = _inside("all-reduce", sizes, group)
    latency += 2 * math.ceil(math.log2(group.machines)) * network.latency * factors["tree_hop"]
    between = sizes / network.bandwidth * (1 if group.machines == 2 else 2 * factors["tree_pace"])
    return _pipelined(latency, np.maximum(between, inside), factors["network_ramp"])


def _exchange(sizes: np.ndarray, group: _Group) -> np.ndarray:
    """Each rank sends a share to every other, and nothing is merged before it leaves the machine."""
    latency, inside = _inside("all-to-all", sizes * group.local / group.size, group)
    between = sizes * group.local * (1 - group.local / group.size) / group.network.bandwidth
    latency += group.network.latency + (group.size - group.local) * group.link.latency * group.factors["exchange_hop"]
    return _pipelined(latency, np.maximum(between, inside), group.factors["network_ramp"])
