"""The devices of a mesh and the links between them, as the planner's plain numbers."""

import functools
from collections.abc import Sequence

import numpy as np

from fxcost.hardware.collectives import collective_time
from fxcost.hardware.device import Device, factors_of
from fxcost.hardware.links import link_between
from fxcost.planner.chain import GradientSizes
from fxcost.planner.pricing import Cluster
from fxcost.records.mesh import Coordinates, Mesh


def cluster_of(devices: Sequence[Device], replicas: int, resident: int, memory_limit: int | None) -> Cluster:
    """`devices` has one entry for each rank of a pipeline. Kinds are numbered as they first appear."""
    kinds = list(dict.fromkeys(devices))
    mesh = Mesh(pipeline=len(devices), replicate=replicas, per_machine=devices[0].per_machine)

    @functools.cache
    def link(source: int, destination: int) -> tuple[float, float]:
        sender, receiver = (mesh.process(Coordinates(pipeline=rank)) for rank in (source, destination))
        found = link_between(devices[source], devices[destination], sender, receiver, transfers=replicas)
        return found.latency, 1 / found.bandwidth

    @functools.cache
    def summing(gradients: GradientSizes) -> np.ndarray:
        """The runtime makes one all-reduce for each gradient."""
        if replicas == 1 or not gradients:
            return np.zeros(len(devices))
        sizes, counts = np.array(gradients, float).T
        seconds = [
            collective_time("all-reduce", sizes, device, mesh.holders([rank])) @ counts
            for rank, device in enumerate(devices)
        ]
        return np.array(seconds) / max(sizes @ counts, 1)

    @functools.cache
    def tie(nbytes: int, holders: int) -> float:
        """The holders are taken to be spread evenly from the first rank to the last, and the slowest sets the pace."""
        ranks = np.linspace(0, len(devices) - 1, holders).round().astype(int).tolist()
        return max(
            collective_time("all-reduce", float(nbytes), device, mesh.holders(ranks), alone=True)
            - collective_time("all-reduce", float(nbytes), device, mesh.holders([0]))
            for device in {devices[rank] for rank in ranks}
        )

    return Cluster(
        mesh=mesh,
        kinds=tuple(map(kinds.index, devices)),
        limits=tuple(memory_limit or device.memory_budget for device in devices),
        action_times=tuple(factors_of(device)["action"] for device in devices),
        link=link,
        summing=summing,
        tie=tie,
        resident=resident,
    )
