"""A layout: the mesh, and where each parameter lies on it. The planner, the page and the runtime all read this."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from fxcost.records.mesh import AXES, BATCH_AXES, CONTEXT, EXPERT, GRAPH_AXES, PIPELINE, REPLICATE, SHARD, TENSOR, Mesh

EXPERTS_SHARDS, EXPERTS_REPLICAS = "experts' shard", "experts' replicate"  # two axes of `Layout.expert_mesh`


class Sharding(NamedTuple):
    """How the replicas along the shard axis hold weights, gradients and optimizer state."""

    name: str
    divides: bool = True
    regathers: bool = False  # whether each pass of each micro-batch gathers the weights, and not only the first
    gathered: str = ""  # the same, in words
    on_host: bool = False  # whether the shards live there, with their gradients and the optimizer


UNSHARDED = Sharding("none", divides=False)
SHARDED_STATE = Sharding("state", gathered="once a step")
FULLY_SHARDED = Sharding("full", regathers=True, gathered="for each forward and backward")
SHARDINGS = {each.name: each for each in (UNSHARDED, SHARDED_STATE, FULLY_SHARDED)}  # by falling memory
LEANEST = list(SHARDINGS.values())[-1]

OPTIMIZER, WEIGHTS, ACTIVATIONS = OFFLOADS = ("optimizer", "weights", "activations")


def sharding_on_host(offload: Collection[str]) -> Sharding | None:
    """FSDP2 offloads shards whole. So the weights stay on the device only if they are gathered once a step."""
    if WEIGHTS in offload:
        return FULLY_SHARDED._replace(on_host=True)
    return SHARDED_STATE._replace(on_host=True) if OPTIMIZER in offload else None


class SplitWeights(NamedTuple):
    """How a pass has laid the parameters over one axis of the mesh. A tied one is under each of its names."""

    dims: Mapping[str, int] = {}  # of those that are split, each into equal, contiguous shares
    summed: frozenset[str] = frozenset()  # whole on every device, each of which gets a part of the gradient
    owners: Mapping[str, int] = {}  # the one device that has each of these, such as an expert's own module

    @property
    def divided(self) -> set[str]:
        return {*self.dims, *self.owners}


class AxisSplit(NamedTuple):
    """What a pass has done to a graph."""

    degree: int
    weights: SplitWeights


class Placement(NamedTuple):
    """Of one tensor, among the processes of the ranks that hold it."""

    mesh: Mesh  # the view of them that the axes are of
    splits: dict[str, int]  # by axis of the mesh, the tensor's own that is cut along it, in the order of the cuts
    copied: tuple[str, ...]  # the axes along which all have the same values
    summed: tuple[str, ...]  # those along which its gradient is still to be summed when the micro-batches are done
    owner: int | None = None  # the only place along the expert axis that has it


@dataclass(frozen=True)
class Layout:
    """`mesh` divides the stages, the batch and the ops. Weights lie on two other views of the same processes."""

    mesh: Mesh
    sharding: Sharding = UNSHARDED
    weights: Mapping[str, SplitWeights] = field(default_factory=dict, compare=False)  # by each axis that has any
    expert_parallel: int = 1
    offloads_activations: bool = False

    @property
    def offload(self) -> tuple[str, ...]:
        """Which of OFFLOADS are on the host."""
        on_host = self.sharding.on_host
        flags = on_host, on_host and self.sharding.regathers, self.offloads_activations
        return tuple(itertools.compress(OFFLOADS, flags))

    @property
    def shard(self) -> str:
        """As `plan` takes it. One shard on the host is the whole state."""
        return UNSHARDED.name if self.sharding.on_host and self.shards == 1 else self.sharding.name

    @functools.cached_property
    def dense_mesh(self) -> Mesh:
        """To a weight, devices that have other tokens of a sample are like replicas that have other samples."""
        shards = self.mesh.size(SHARD, CONTEXT) if self.sharding.divides else 1
        return self._view(shards, experts=1)

    @functools.cached_property
    def expert_mesh(self) -> Mesh:
        """An expert is sharded and replicated over what is left of those."""
        return self._view(max(self.shards // self.expert_parallel, 1), self.expert_parallel)

    def _view(self, shards: int, experts: int) -> Mesh:
        mesh = self.mesh
        copies = mesh.size(*BATCH_AXES, CONTEXT) // shards // experts
        sizes = {PIPELINE: mesh.ranks, REPLICATE: copies, SHARD: shards, EXPERT: experts, TENSOR: mesh.size(TENSOR)}
        return Mesh(mesh.per_machine, **sizes)

    def mesh_with(self, axis: str) -> Mesh:
        """The view in which a graph's collectives along that axis run."""
        return self.expert_mesh if axis == EXPERT else self.mesh

    @property
    def groups(self) -> dict[str, tuple[int, int]]:
        """For each axis along which processes exchange anything, a group's size and how far apart its members lie."""
        views = {axis: (self.dense_mesh if axis in BATCH_AXES else self.mesh_with(axis), axis) for axis in AXES}
        if self.expert_parallel > 1:
            views = {EXPERTS_REPLICAS: (self.expert_mesh, REPLICATE), EXPERTS_SHARDS: (self.expert_mesh, SHARD)} | views
        later = {axis: list(AXES)[at + 1 :] for at, axis in enumerate(AXES)}
        groups = {name: (mesh.size(axis), mesh.size(*later[axis])) for name, (mesh, axis) in views.items()}
        return {name: group for name, group in groups.items() if group[0] > 1}

    @functools.cached_property
    def shards(self) -> int:
        """Into how many parts the state is divided."""
        return self.dense_mesh.size(SHARD)

    @functools.cached_property
    def splits(self) -> dict[str, int]:
        """The sizes of the axes along which a pass splits the graph."""
        return self.mesh.long(*GRAPH_AXES) | self.expert_mesh.long(EXPERT)

    @property
    def divides_weights(self) -> bool:
        """Whether a process may have only a piece of a parameter that its rank holds, or none of it."""
        return self.sharding.divides or bool(self.splits.keys() - {CONTEXT})

    def placement(self, name: str, shape: Sequence[int] = ()) -> Placement:
        """A weight is split by the passes first, and each share is then sharded. One with no `shape` never is."""
        experts = self.weights.get(EXPERT, SplitWeights())
        mesh = self.expert_mesh if name in experts.dims or name in experts.owners else self.dense_mesh
        by_axis = [(axis, self.weights[axis]) for axis in AXES if axis in self.weights]
        splits = {axis: own.dims[name] for axis, own in by_axis if name in own.dims}
        summed = tuple(axis for axis, own in self.weights.items() if name in own.summed)
        if shape and (mesh.size(SHARD) > 1 or self.sharding.on_host):
            share = [size // mesh.size(*(a for a in splits if splits[a] == dim)) for dim, size in enumerate(shape)]
            splits[SHARD] = shard_axis(share, mesh.size(SHARD), is_stack=name in experts.dims)
        else:  # or FSDP sums over the replicas as it goes
            summed += BATCH_AXES
        copied = tuple(axis for axis in (*BATCH_AXES, TENSOR) if axis not in splits)
        return Placement(mesh, splits, copied, summed, experts.owners.get(name))

    @property
    def degrees(self) -> dict[str, int]:
        """As users count them. Their product is the number of processes."""
        mesh = self.mesh
        return {PIPELINE: mesh.ranks, "data": mesh.replicas, **mesh.long(CONTEXT), TENSOR: mesh.size(TENSOR)}

    @property
    def sharding_label(self) -> str:
        """With the size of a group, where there are several."""
        is_hybrid = self.shards > 1 and self.mesh.size(REPLICATE) > 1
        return (f"{self.shard}/{self.shards}" if is_hybrid else self.shard) + ("+host" if self.offload else "")

    def __str__(self) -> str:
        sharding = f", {self.sharding_label.removesuffix('+host')} sharding" if self.shards > 1 else ""
        sharding += f", {' + '.join(self.offload)} on the host" if self.offload else ""
        experts = f", experts over {self.expert_parallel}" if self.expert_parallel > 1 else ""
        return " × ".join(f"{name} {size}" for name, size in self.degrees.items()) + experts + sharding


def shard_axis(shape: Sequence[int], shards: int, is_stack: bool) -> int:
    """A tensor's first, which is padded. A stack may have fewer experts than there are shards."""
    return int(is_stack and len(shape) > 1 and shape[0] % shards != 0 and shape[1] % shards == 0)


@dataclass(frozen=True, slots=True)
class SplitWeight:
    """A fused weight is no different, since the graph regroups its results."""

    name: str
    axis: int


@dataclass(frozen=True, slots=True)
class ExpertWeight:
    name: str
    owner: int | None = None  # in the expert group. None for a stack, which is split along its first axis


@dataclass(frozen=True, kw_only=True)
class LayoutFields:
    """A layout under the names of `plan`'s options, which are also the keys of a saved plan."""

    data_parallel: int
    tensor_parallel: int = 1
    shard: str = UNSHARDED.name
    shard_group: int = 1  # how many of the `data_parallel` replicas share one copy of the state
    context_parallel: int = 1
    expert_parallel: int = 1
    offload: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not set(self.offload) <= set(OFFLOADS):
            raise ValueError("a kind of offloading is unknown")
        if (hosted := sharding_on_host(self.offload)) and self.shard not in (UNSHARDED.name, hosted.name):
            raise ValueError("what is offloaded does not go with the kind of sharding")
        if self.shard not in SHARDINGS or self.shard_group < 1 or self.data_parallel % self.shard_group:
            raise ValueError("the kind of sharding is unknown, or its group does not divide the replicas")
        if min(self.context_parallel, self.expert_parallel) < 1:
            raise ValueError("a degree is below 1")
        if self.data_parallel * self.context_parallel % self.expert_parallel:
            raise ValueError("the experts' group does not divide the replicas")

    def layout_of(self, ranks: int, per_machine: int = 8, weights: Mapping[str, SplitWeights] | None = None) -> Layout:
        replicas = {REPLICATE: self.data_parallel // self.shard_group, SHARD: self.shard_group}
        mesh = Mesh(per_machine, pipeline=ranks, **replicas, context=self.context_parallel, tensor=self.tensor_parallel)
        sharding = SHARDINGS[self.shard] if mesh.size(SHARD, CONTEXT) > 1 else UNSHARDED
        sharding = sharding_on_host(self.offload) or sharding
        return Layout(mesh, sharding, weights or {}, self.expert_parallel, ACTIVATIONS in self.offload)


class _Fields(TypedDict):
    data_parallel: int
    tensor_parallel: int
    shard: str
    shard_group: int
    context_parallel: int
    expert_parallel: int
    offload: tuple[str, ...]


def fields_of(layout: Layout) -> _Fields:
    """The `LayoutFields` that say it."""
    return {
        "data_parallel": layout.mesh.replicas,
        "tensor_parallel": layout.mesh.size(TENSOR),
        "shard": layout.shard,
        "shard_group": layout.mesh.size(SHARD),
        "context_parallel": layout.mesh.size(CONTEXT),
        "expert_parallel": layout.expert_parallel,
        "offload": layout.offload,
    }
