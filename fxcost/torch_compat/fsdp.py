"""The private parts of FSDP2 and of DTensor that the runtime calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def start(root: FSDPModule) -> None:
    """What the root's first forward does. The modules under it then share their streams and buffers."""
    root._get_fsdp_state()._lazy_init()


def after_backward(module: FSDPModule) -> None:
    """What FSDP's own hook does when backward leaves the module: reduce its gradients, or add them up unsharded."""
    for group in _groups(module):
        group.post_backward()


def sum_in_fp32(module: FSDPModule, is_wide: bool) -> None:
    """Choose the dtype in which the next `after_backward` adds up, reduces and keeps the gradients of 16-bit shards.

    A `MixedPrecisionPolicy` cannot say this: FSDP rounds each reduction to the shards' dtype. Each gather undoes it.
    """
    for group in (each for each in _groups(module) if each.fsdp_params[0].orig_dtype.itemsize == 2):
        group._reduce_dtype = torch.float32 if is_wide else None
        group._orig_dtype = torch.float32 if is_wide else group.fsdp_params[0].orig_dtype
        for parameter in group.fsdp_params:
            parameter.reduce_dtype = group._reduce_dtype


def forget_sums(module: FSDPModule) -> None:
    """Free the gradients' sum over groups of shards, which FSDP keeps on the device until backward is done.

    They have gone on to the host. The buffer is that of the reduce-scatter's stream, which must not reuse it before.
    """
    for group in _groups(module):
        if group._all_reduce_state is not None:
            group.comm_ctx.reduce_scatter_stream.wait_stream(group.comm_ctx.all_reduce_stream)
            group._all_reduce_state = None


def _groups(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # torch 2.11 has one


def finish(root: FSDPModule) -> None:
    """Wait for the reductions, and free their buffers."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's piece, out of autograd's sight. A plain tensor is its own."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placed_like(piece: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The DTensor whose local tensor is `piece`, with the shape and placements of `other`."""
    assert isinstance(other, DTensor)
    spec = other._spec
    if piece.dtype != other.dtype:
        assert spec.tensor_meta is not None
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=piece.dtype))
    if not piece.storage_offset():
        return DTensor(piece, spec, requires_grad=False)
    placed = DTensor(piece.new_empty(0), spec, requires_grad=False)  # one that took the offset could not be deep-copied
    placed._local_tensor = piece
    return placed


def before_backward_of(tensor: torch.Tensor, hook: Callable[[object], None]) -> None:
    """Call `hook` before the backward of the op that made `tensor`, even if that is a view which is then written to."""
    for each in (tensor, tensor._base):
        if each is not None and each.grad_fn is not None:
            each.grad_fn.register_prehook(hook)


def before_reading_a_number(check: Callable[[DTensor], None]) -> None:
    """From now on, `item()`, `float()` and `bool()` of any DTensor call `check` with it."""

    def read(op: Callable[[torch.Tensor], object], args: tuple[DTensor], kwargs: object) -> object:
        check(args[0])
        return op(args[0]._local_tensor)

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[torch.ops.aten._local_scalar_dense.default] = read


@functools.cache
def before_placing_an_op(
    run: Callable[[Callable[..., object], Sequence[object], Mapping[str, object]], object],
) -> None:
    """From now on, `run` may give the result of an op on DTensors, or else `NotImplemented`.

    It is asked only while torch has not worked out placements for such operands, so other ops cost no more.
    """
    dispatcher: Any = DTensor._op_dispatcher
    place = dispatcher._propagate_op_sharding_dispatch_slow_path

    def run_or_place(
        op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], *rest: object
    ) -> object:
        result = run(op, args, kwargs)
        return place(op, args, kwargs, *rest) if result is NotImplemented else result

    dispatcher._propagate_op_sharding_dispatch_slow_path = run_or_place
