"""What torch keeps private about a leaf tensor: its hooks, how often it was written to, and who shares its gradient."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def version(tensor: torch.Tensor) -> int:
    """It rises with each write in place, but for those through `.data`."""
    return tensor._version


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], torch.Tensor | None]]:
    """Those of `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], None]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


@contextlib.contextmanager
def hooks_suspended(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Autograd calls neither kind of hook that these tensors have now."""
    tables = [table for each in tensors for table in (each._backward_hooks, each._post_accumulate_grad_hooks) if table]
    kept = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether any other tensor that is still in use lies in its storage. A base that only this view holds is not."""
    return any(map(operator.gt, _holders(tensor), _holders_when_alone(is_view=tensor._base is not None)))


def _holders(tensor: torch.Tensor) -> tuple[int, ...]:
    """Of its storage; and of its base, in C++ and in Python."""
    storage, base = tensor.untyped_storage(), tensor._base
    of_the_base = () if base is None else (base._use_count(), sys.getrefcount(base))  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(storage._cdata), *of_the_base


@functools.cache
def _holders_when_alone(is_view: bool) -> tuple[int, ...]:
    """Counting adds holders of its own, and how many depends on the versions of torch and Python."""
    return _holders(torch.empty(1, device="cpu").view(1, 1) if is_view else torch.empty(1, device="cpu"))


def function_of(node: Any) -> type:
    """The `autograd.Function` whose backward this node of autograd's graph runs."""
    function: type = node._forward_cls
    return function
