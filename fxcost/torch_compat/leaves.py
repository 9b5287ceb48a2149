"""What torch keeps private about a leaf tensor: its gradient hooks, and how often it was written to."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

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
