"""Which piece of a parameter this process holds, and the `DeviceMesh` that says so to torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fxcost.records.mesh import Axis, Mesh
from fxcost.runtime.state import group_along

# A weight is split among its tensor group first, and each share is then sharded. DTensor cuts in the mesh's order.
PARAMETER_AXES: tuple[Axis, ...] = ("replicate", "tensor", "shard")


class TensorBox(NamedTuple):
    """A part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorBox":
        """The part that this process holds: all of a plain tensor."""
        offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            for placement, parts, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=True):
                if isinstance(placement, Shard):
                    whole = sizes[placement.dim]
                    chunk = -(-whole // parts)
                    start = min(index * chunk, whole)
                    offsets[placement.dim] += start
                    sizes[placement.dim] = min(chunk, whole - start)
        return cls(tuple(offsets), tuple(sizes))

    @classmethod
    def around(cls, shape: Sequence[int]) -> "TensorBox":
        """All of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: "TensorBox") -> "TensorBox | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self.ends, other.ends)
        sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return TensorBox(starts, sizes) if all(size > 0 for size in sizes) else None

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))

    def within(self, tensor: torch.Tensor, outer: "TensorBox | None" = None) -> torch.Tensor:
        """A view of this part. `tensor` is the part `outer`, or else the whole."""
        for axis, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            tensor = tensor.narrow(axis, offset - (outer.offsets[axis] if outer else 0), size)
        return tensor


def device_mesh(mesh: Mesh, axes: tuple[Axis, ...], device: torch.device) -> DeviceMesh:
    """This process's, along those of `axes` that are longer than 1. Every process must ask."""
    names = tuple(axis for axis in axes if getattr(mesh, axis) > 1)
    groups = [group_along(mesh, axis) or dist.group.WORLD for axis in names]
    if len(names) == 1:
        return DeviceMesh.from_group(groups[0], device.type, mesh_dim_names=names)  # type: ignore[arg-type]
    at = mesh.coordinates(dist.get_rank())
    shape = [getattr(mesh, axis) for axis in names]
    places = torch.cartesian_prod(*(torch.arange(size, device="cpu") for size in shape)).tolist()
    ranks = [mesh.process(at._replace(**dict(zip(names, place, strict=True)))) for place in places]
    grid = torch.tensor(ranks, device="cpu").view(shape)
    return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=names)  # type: ignore[arg-type]


def distributed(
    piece: torch.Tensor, shape: torch.Size, mesh: DeviceMesh, split_axis: int | None, sharded: bool
) -> torch.Tensor:
    """The DTensor of this shape of which `piece` is the local tensor."""
    axes = {"tensor": split_axis, "shard": 0 if sharded else None}
    placements: list[Placement] = [
        Replicate() if (axis := axes.get(name)) is None else Shard(axis) for name in mesh.mesh_dim_names or ()
    ]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(piece, mesh, placements, run_check=False, shape=shape, stride=stride)
