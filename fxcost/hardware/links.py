"""Time on the wire: a latency, plus bytes over the bandwidth. Ranks fill one machine before the next."""

from typing import NamedTuple

from fxcost.hardware.device import Device


class Link(NamedTuple):
    latency: float
    bandwidth: float

    def time(self, nbytes: float) -> float:
        return self.latency + nbytes / self.bandwidth if nbytes else 0.0


def link_between(sender: Device, receiver: Device, source: int, destination: int, transfers: int = 1) -> Link:
    """The link from rank `source` to rank `destination`: the slower of what their two devices offer.

    `transfers` is how many neighbouring ranks send at the same time, and so share the machine's network cards.
    """
    if source == destination:
        return Link(0.0, float("inf"))
    pair = (sender, receiver)
    if source // sender.per_machine == destination // receiver.per_machine:
        return Link(max(d.link_latency for d in pair), min(d.link_bandwidth for d in pair))
    return Link(max(d.network_latency for d in pair), min(_network_share(d, transfers) for d in pair))


def _network_share(device: Device, transfers: int) -> float:
    cards = device.network_cards / min(transfers, device.per_machine) if device.network_cards else 1
    return device.network_bandwidth * min(cards, 1)
