"""The devices of a mesh and the links between them, as the planner's plain numbers."""

import functools
from collections.abc import Sequence

from fxcost.hardware.device import Device
from fxcost.hardware.links import all_reduce_time, link_between
from fxcost.planner.pricing import Cluster
from fxcost.records.mesh import Coordinates, Mesh


def cluster_of(devices: Sequence[Device], replicas: int, resident: int, memory_limit: int | None) -> Cluster:
    """`devices` has one entry for each rank of a pipeline. Kinds are numbered as they first appear."""
    kinds = list(dict.fromkeys(devices))
    mesh = Mesh(pipeline=len(devices), replicate=replicas, per_machine=devices[0].per_machine)

    @functools.cache
    def link(source: int, destination: int) -> tuple[float, float]:
        ends = (mesh.process(Coordinates(pipeline=rank)) for rank in (source, destination))
        found = link_between(devices[source], devices[destination], *ends)
        return found.latency, 1 / found.bandwidth

    def reduction(rank: int) -> tuple[float, float]:
        ring = [devices[rank]] * replicas, mesh.group(Coordinates(pipeline=rank), "replicate")
        return all_reduce_time(1, *ring), (all_reduce_time(2**30, *ring) - all_reduce_time(1, *ring)) / 2**30

    return Cluster(
        mesh=mesh,
        kinds=tuple(map(kinds.index, devices)),
        limits=tuple(memory_limit or device.usable_memory for device in devices),
        link=link,
        reduction=tuple(map(reduction, range(len(devices)))),
        resident=resident,
    )
