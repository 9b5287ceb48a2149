"""The two ways in which graphs read this process's piece of a weight: gathered by FSDP2, or in place.

Both kinds have that `piece`. A step calls `begin` with the gradient so far, and `end` returns it with the step's added.
With `is_wide`, 16-bit gradients are added up in fp32.
"""

import functools

import torch
from torch.utils.hooks import RemovableHandle

from fxcost.runtime.training.early_sums import EarlyGradient
from fxcost.runtime.training.wide_sums import sum_dtype
from fxcost.runtime.weights.state import HeldTensor, added
from fxcost.runtime.weights.units import LocalWeight
from fxcost.torch_compat import fsdp


class GatheredWeight:
    """A weight that FSDP gathers from `shard`, and whose gradient it adds to that of `shard`."""

    def __init__(self, shard: torch.Tensor) -> None:
        self._shard, self.piece = shard, fsdp.local(shard).detach()

    def begin(self, trains: bool, grad: torch.Tensor | None, is_wide: bool) -> None:
        self._shard.requires_grad = trains
        self._shard.grad_dtype = None if is_wide else self._shard.dtype
        self._shard.grad = None if grad is None else fsdp.placed_like(grad, self._shard)

    def end(self) -> torch.Tensor | None:
        grad, self._shard.grad = self._shard.grad, None
        return None if grad is None else fsdp.local(grad)


class ResidentWeight:
    """A weight that is never gathered. Graphs read `piece` itself, or a copy where that is a master or on the host."""

    def __init__(self, share: LocalWeight, device: torch.device, home: torch.device) -> None:
        self.piece = torch.empty(share.shape, dtype=share.stored, device=home)
        self._leaf = torch.nn.Parameter(self.piece.to(device, share.dtype), requires_grad=False)
        self._grad: torch.Tensor | None = None
        self._sum_dtype = share.stored
        self._hook: RemovableHandle | None = None

    def read(self) -> torch.Tensor:
        return self._leaf

    def begin(self, trains: bool, grad: torch.Tensor | None, is_wide: bool) -> None:
        self._sum_dtype = sum_dtype(self.piece, is_wide)
        if (self._leaf.dtype, self._leaf.device) != (self.piece.dtype, self.piece.device):
            self._leaf.detach().copy_(self.piece)
        self._leaf.requires_grad, self._grad = trains, grad
        self._hook = self._leaf.register_post_accumulate_grad_hook(self._collect) if trains else None

    def end(self) -> torch.Tensor | None:
        if self._hook:
            self._hook.remove()
        grad, self._grad = self._grad, None
        return grad

    def gradient(self, held: HeldTensor, stage: int) -> EarlyGradient:
        def start() -> torch.Tensor:
            self._grad = torch.zeros_like(self.piece, dtype=self._sum_dtype)
            return self._grad

        return EarlyGradient(
            held, stage, self._leaf, lambda: self._grad, start, functools.partial(setattr, self, "_grad")
        )

    def _collect(self, leaf: torch.Tensor) -> None:
        if (grad := leaf.grad) is not None:
            leaf.grad = None
            grad = grad.to(self.piece.device)
            self._grad = grad.to_dense().to(self._sum_dtype) if self._grad is None else added(self._grad, grad)
