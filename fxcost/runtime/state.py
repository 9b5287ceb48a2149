"""Which ranks hold each parameter and buffer, and keeping the copies of one tensor equal."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fxcost.ir import annotations
from fxcost.ir.tape import Tape
from fxcost.records.mesh import Axis, Mesh
from fxcost.records.plan import PlanRecord

_groups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()


def group_of(ranks: Iterable[int]) -> dist.ProcessGroup | None:
    """Every process must ask for the same groups in the same order. They are kept for later pipelines."""
    members = tuple(sorted(ranks))
    if len(members) == dist.get_world_size():
        return None
    known = _groups.setdefault(dist.group.WORLD, {})
    if members not in known:
        known[members] = dist.new_group(list(members))
    return known[members]


def group_along(mesh: Mesh, *axes: Axis) -> dist.ProcessGroup | None:
    """This process's group along `axes`. Every process must ask, since each takes part in making all of them."""
    members = {mesh.group(mesh.coordinates(process), *axes) for process in range(mesh.world_size)}
    groups = {each: group_of(each) for each in sorted(members)}
    return groups[mesh.group(mesh.coordinates(dist.get_rank()), *axes)]


def state_of(model: Any, trace: Callable[[], Tape]) -> dict[str, torch.Tensor]:
    """Parameters and buffers, a tied one under each of its names. Only a trace can tell those of a function."""
    if not isinstance(model, torch.nn.Module):
        return {name: value.tensor for name, value in trace().state.items() if value.tensor is not None}
    return annotations.state_of(model)


class Held(NamedTuple):
    """A tensor that this process holds."""

    tensor: torch.Tensor
    names: list[str]
    holders: tuple[int, ...]  # global ranks: the replicas of each rank that has it
    group: dist.ProcessGroup | None
    number: int  # the same on every rank

    @property
    def leads(self) -> bool:
        """Whether this is the copy that counts, where only one may."""
        return self.holders[0] == dist.get_rank()


def held_here(record: PlanRecord, state: Mapping[str, torch.Tensor]) -> list[Held]:
    """A tensor that no stage names stays with the first rank."""
    ranks: dict[str, set[int]] = {}
    for stage in record.stages:
        for name in stage.state:
            ranks.setdefault(name, set()).add(stage.rank)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    held = []
    for number, own in enumerate(names.values()):
        homes = {rank for name in own for rank in ranks.get(name, ())} or {0}
        holders = record.mesh.holders(homes)
        group = group_of(holders) if len(holders) > 1 else None
        if dist.get_rank() in holders:
            held.append(Held(state[own[0]], own, holders, group, number))
    return held


def copy_from_leader(held: Iterable[Held]) -> None:
    for each in held:
        if len(each.holders) > 1:
            data = each.tensor.detach().contiguous()
            dist.broadcast(data.reshape(-1).view(torch.uint8), each.holders[0], each.group)
            if not each.leads and not each.tensor.is_contiguous():
                each.tensor.detach().copy_(data)


def added(total: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """The sum of two gradients in the dtype of the first, and in its place if that can hold it."""
    if grad.is_sparse:
        return total.add_(grad.to(total.dtype))
    return total.to_dense().add_(grad)
