"""The devices of a mesh and the links between them, as the planner's plain numbers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fxcost.hardware.collectives import Collective, collective_time
from fxcost.hardware.device import Device, factors_of
from fxcost.hardware.links import link_between
from fxcost.planner.chain import Unit, Weights
from fxcost.planner.hosts import Hosts
from fxcost.planner.offloading import HostLink
from fxcost.planner.pricing import Cluster
from fxcost.planner.replicas import Rates, Replicas
from fxcost.records.layout import Layout
from fxcost.records.mesh import AXES, REPLICATE, SHARD, Mesh

COMMUNICATOR = 600_000_000  # bytes. NCCL's have measured 0.5 to 0.7 GB (NVIDIA/nccl, issue 964)
_COPY_EFFICIENCY = 0.7  # of the memory's bandwidth, in the strided copies into and out of a collective's buffer
# A CPU's own cores post and copy its messages. In timelines of real steps over gloo that took 0.85 to 1.6 ms an action.
_MESSAGING_ON_A_CPU = 1e-3
_Calls = tuple[tuple[float, int], ...]  # sizes in bytes, each with how many calls have it
_Figure = TypeVar("_Figure")


def with_communicators(device: Device, layout: Layout) -> Device:
    """Its overhead covers the group of all processes. Each smaller group that a rank talks in takes more."""
    return _in_groups(device, len(layout.mesh.long(*AXES)) + (layout.expert_parallel > 1))


@functools.lru_cache(maxsize=64)
def _in_groups(device: Device, groups: int) -> Device:
    if device.kind != "cuda" or groups < 2:
        return device
    overhead = min(device.overhead + groups * COMMUNICATOR, (device.overhead + device.memory) // 2)
    return dataclasses.replace(device, overhead=overhead)


def cluster_of(
    devices: Sequence[Device],
    resident: int,
    memory_limit: int | None,
    layout: Layout | None = None,
) -> Cluster:
    """`devices` has one entry for each rank of a pipeline, which is the whole mesh unless a layout is given.

    Kinds of device are numbered as they first appear.
    """
    kinds, numbers = _kinds(devices)
    layout = layout or Layout(Mesh(devices[0].per_machine, pipeline=len(devices)))
    mesh, shards = layout.dense_mesh, layout.shards

    def by_rank(figure: Callable[[Device], _Figure]) -> list[_Figure]:
        figures = list(map(figure, kinds))
        return [figures[number] for number in numbers]

    @functools.cache
    def link(source: int, destination: int) -> tuple[float, float]:
        sender, receiver = mesh.first_of(source), mesh.first_of(destination)
        transfers = mesh.world_size // mesh.ranks
        found = link_between(devices[source], devices[destination], sender, receiver, transfers=transfers)
        return found.latency, 1 / found.bandwidth

    @functools.cache
    def rate(collective: Collective, view: Mesh, axis: str, sizes: _Calls) -> np.ndarray:
        """[rank]: the seconds for a byte."""
        if view.size(axis) == 1 or not sizes:
            return np.zeros(len(devices))
        distinct, counts = np.array(sizes, float).T

        @functools.cache
        def seconds(kind: int, first: int) -> float:
            return collective_time(collective, distinct, kinds[kind], view.group(first, axis)) @ counts

        # Ranks that start at the same place in a machine have the same links.
        stride = view.first_of(1)
        alike = math.lcm(stride, view.per_machine)
        return np.array([seconds(kind, at * stride % alike) for at, kind in enumerate(numbers)]) / (distinct @ counts)

    @functools.cache
    def of_the_devices() -> dict[str, np.ndarray]:
        processes = min(mesh.per_machine, mesh.world_size)
        return {
            "copying": np.array(by_rank(lambda device: 1 / (_COPY_EFFICIENCY * device.bandwidth))),
            "contention": np.array(by_rank(lambda device: min(factors_of(device)["contention"], 1.0))),
            "host_link": np.array(by_rank(lambda device: 1 / device.host_link_bandwidth)),
            "host": np.array(by_rank(lambda device: processes / device.host_optimizer_bandwidth)),
        }

    def rates(view: Mesh, weights: _Calls, grads: _Calls, summed: _Calls) -> Rates:
        return Rates(
            gather=rate("all-gather", view, SHARD, weights),
            scatter=rate("reduce-scatter", view, SHARD, grads),
            summing=rate("all-reduce", view, REPLICATE, summed) / view.size(SHARD),
            **of_the_devices(),
        )

    @functools.cache
    def replicas(weights: Weights) -> Replicas:
        """Plain replicas make one all-reduce for each gradient, and shards one collective for each unit."""

        def calls(size: Callable[[Unit], float]) -> _Calls:
            return tuple((size(unit), count) for unit, count in weights.units if size(unit))

        view, is_split, experts = layout.expert_mesh, layout.expert_parallel > 1, None
        if is_split:
            summed = calls(lambda unit: unit.expert_grads / view.size(SHARD))
            experts = rates(
                view, calls(lambda unit: unit.expert_weights), calls(lambda unit: unit.expert_grads), summed
            )
        gathered = calls(lambda unit: unit.weights - is_split * unit.expert_weights)
        grads = calls(lambda unit: unit.grads - is_split * unit.expert_grads)
        summed = (
            tuple((size / shards, count) for size, count in grads) if layout.sharding.divides else weights.gradients
        )
        dense = rates(mesh, gathered, grads, summed)
        return Replicas(dense, weights.largest_block, shards, layout.sharding, experts, view.size(SHARD))

    @functools.cache
    def tie(nbytes: int, holders: int) -> float:
        """The holders are taken to be spread evenly from the first rank to the last, and the slowest sets the pace."""
        ranks = np.linspace(0, len(devices) - 1, holders).round().astype(int).tolist()
        groups = [mesh.group(mesh.first_of(rank), REPLICATE) for rank in ranks]
        size, alone = nbytes / shards, not layout.divides_weights
        return max(
            collective_time("all-reduce", size, device, [each for group in groups for each in group], alone=alone)
            - collective_time("all-reduce", size, device, groups[0])
            for device in {devices[rank] for rank in ranks}
        )

    def among_all(nbytes: int) -> float:
        if not nbytes or mesh.world_size == 1:
            return 0.0
        return float(collective_time("all-reduce", nbytes, devices[0], range(mesh.world_size)))

    def action_time(device: Device) -> float:
        sends_itself = device.kind == "cpu" and len(devices) > 1
        return factors_of(device)["action"] + sends_itself * _MESSAGING_ON_A_CPU

    return Cluster(
        layout=layout,
        kinds=tuple(numbers),
        limits=tuple(by_rank(lambda device: memory_limit or with_communicators(device, layout).memory_budget)),
        action_times=tuple(by_rank(action_time)),
        link=link,
        replicas=replicas,
        tie=tie,
        among_all=functools.cache(among_all),
        resident=resident,
        hosts=Hosts.of(mesh, [device.host_memory for device in devices]) if layout.offload else None,
        host_link=max(map(_host_link, kinds)) if layout.offloads_activations else None,
    )


def _kinds(devices: Sequence[Device]) -> tuple[list[Device], list[int]]:
    """The distinct ones, and each rank's place among them. Comparing devices is slow, and most are one object."""
    distinct = {id(device): device for device in devices}
    kinds = list(dict.fromkeys(distinct.values()))
    numbers = {key: kinds.index(device) for key, device in distinct.items()}
    return kinds, [numbers[id(device)] for device in devices]


def _host_link(device: Device) -> HostLink:
    return HostLink(1 / device.host_link_bandwidth, 1 / device.bandwidth)
