"""Time on the wire: a latency, plus bytes over the bandwidth. Ranks fill one machine before the next."""

from collections.abc import Sequence
from typing import NamedTuple

from fxcost.hardware.device import Device


class Link(NamedTuple):
    latency: float
    bandwidth: float

    def time(self, nbytes: float) -> float:
        return self.latency + nbytes / self.bandwidth if nbytes else 0.0


def link_between(sender: Device, receiver: Device, source: int, destination: int) -> Link:
    """The link from rank `source` to rank `destination`: the slower of what their two devices offer."""
    if source == destination:
        return Link(0.0, float("inf"))
    pair = (sender, receiver)
    if source // sender.per_machine == destination // receiver.per_machine:
        return Link(max(d.link_latency for d in pair), min(d.link_bandwidth for d in pair))
    return Link(max(d.network_latency for d in pair), min(d.network_bandwidth for d in pair))


def all_reduce_time(nbytes: float, devices: Sequence[Device], ranks: Sequence[int]) -> float:
    """A ring over `ranks`, whose devices are `devices`: 2(n − 1) hops of an n-th each, at its slowest link's pace."""
    n = len(ranks)
    if n < 2:
        return 0.0
    hops = (link_between(devices[i - 1], devices[i], ranks[i - 1], ranks[i]) for i in range(n))
    return 2 * (n - 1) * max(link.time(nbytes / n) for link in hops)
