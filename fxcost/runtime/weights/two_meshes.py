"""Letting a scalar pass between the dense weights' mesh and the experts', as a norm over all gradients has to.

torch refuses an op whose DTensors lie on different meshes, but takes a plain scalar on any. So a scalar from another
mesh is made whole first. Every process runs the same script, and so joins that sum.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fxcost.errors import UsageError
from fxcost.runtime.weights.elsewhere import tensors_in
from fxcost.torch_compat import fsdp

_is_owned: dict[int, bool] = {}  # by each mesh's hash, whether other processes lack its tensors altogether


def join(mesh: DeviceMesh, is_owned: bool) -> None:
    """The DTensors of other meshes behave as before."""
    _is_owned[hash(mesh)] = is_owned
    fsdp.before_placing_an_op(_across_meshes)


def _across_meshes(op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The op's result, or `NotImplemented` to leave it to torch."""
    operands = [each for each in tensors_in([kwargs.get("out"), *args, *kwargs.values()]) if isinstance(each, DTensor)]
    meshes = {hash(each.device_mesh) for each in operands}
    if len(meshes) < 2 or not meshes <= _is_owned.keys():
        return NotImplemented
    name = getattr(op, "__name__", "").partition(".")[0]
    if isinstance(args[0], list | tuple) and name.startswith(("_foreach_", "_fused_")):
        has_scalar = any(isinstance(each, DTensor) for each in (*args, *kwargs.values()))
        return _one_by_one(op, args, kwargs) if has_scalar and name.startswith("_foreach_") else NotImplemented
    writes = name.endswith("_") or "out" in kwargs
    home = (operands[0] if writes else next((each for each in operands if each.dim()), operands[0])).device_mesh
    if any(each.dim() and each.device_mesh != home for each in operands):
        return NotImplemented
    if any(_is_owned[mesh] for mesh in meshes):
        raise UsageError(
            "This combines a dense weight's values with an expert's, and the other experts are on other processes. "
            "For the norm of all gradients, or to clip by it, call pipe.clip_grad_norm_."
        )

    def at_home(item: object) -> object:
        if isinstance(item, list | tuple):
            return [at_home(each) for each in item]
        return item.full_tensor() if isinstance(item, DTensor) and item.device_mesh != home else item

    return op(*map(at_home, args), **{key: at_home(each) for key, each in kwargs.items()})


def _one_by_one(op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """An op on lists that lie on both meshes, with one scalar for all their items."""

    def at(position: int, argument: object) -> object:
        if isinstance(argument, DTensor):
            return wholes[id(argument)]
        return [argument[position]] if isinstance(argument, list | tuple) else argument

    wholes = {id(each): each.full_tensor() for each in (*args, *kwargs.values()) if isinstance(each, DTensor)}
    results: list[torch.Tensor] = []
    for position, _ in enumerate(tensors_in(args[0])):
        options = {key: at(position, each) for key, each in kwargs.items()}
        results += tensors_in(op(*(at(position, each) for each in args), **options))
    return results or None
