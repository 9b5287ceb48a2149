"""The private parts of FSDP2 and of DTensor that the runtime calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def start(root: FSDPModule) -> None:
    """What the root's first forward does. The modules under it then share their streams and buffers."""
    root._get_fsdp_state()._lazy_init()


def after_backward(module: FSDPModule) -> None:
    """What FSDP's own hook does when backward leaves the module: reduce its gradients, or add them up unsharded."""
    state: Any = module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:  # torch 2.11 has one
        group.post_backward()


def finish(root: FSDPModule) -> None:
    """Wait for the reductions, and free their buffers."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's piece, out of autograd's sight. A plain tensor is its own."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placed_like(piece: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The DTensor whose local tensor is `piece`, with the shape, dtype and placements of `other`."""
    assert isinstance(other, DTensor)
    return DTensor(piece, other._spec, requires_grad=False)


def before_backward_of(tensor: torch.Tensor, hook: Callable[[object], None]) -> None:
    """Call `hook` before the backward of the op that made `tensor`, even if that is a view which is then written to."""
    for each in (tensor, tensor._base):
        if each is not None and each.grad_fn is not None:
            each.grad_fn.register_prehook(hook)
