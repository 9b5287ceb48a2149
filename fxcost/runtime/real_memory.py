"""The peak of a real step, to set beside a plan's."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fxcost.ir import trees
from fxcost.torch_compat import internals


def peak_of(step: Callable[[], Any], held: Iterable[torch.Tensor], device: torch.device) -> int:
    """The most tensor bytes alive during `step()`. `held` is what is alive before it; a GPU's allocator knows that."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device)
    with _Storages() as storages:
        storages.add(held)
        step()
    return storages.peak


class _Storages(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = self._total = 0
        self._alive: set[int] = set()

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided):
            if id(storage) not in self._alive and storage.device.type == "cpu":
                self._alive.add(id(storage))
                self._total += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._total)

    def _forget(self, key: int, nbytes: int) -> None:
        self._alive.discard(key)
        self._total -= nbytes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.add(trees.flatten(result).tensors)
        return result
