"""Keeping writes away from a gradient whose memory something else still reads.

autograd hands one gradient to both terms of a sum, and makes a view of it a parameter's `.grad` without a copy. In
`layer(x) + position[None]`, the layer's gradient and `position.grad` are then the same memory. One eager backward gets
away with that. A pipeline goes on to add other micro-batches to `.grad`, sums it over replicas in place, and reads
the layer's gradient much later if it has put off the weight's.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fxcost.torch_compat import leaves

_read_later = weakref.WeakSet[torch.UntypedStorage]()  # of all stages, since one on this rank may hand its own over


def read_later(grad: torch.Tensor) -> None:
    if _is_plain(grad):
        _read_later.add(grad.untyped_storage())


def kept_apart(outputs: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> contextlib.ExitStack:
    """To surround the backward of `outputs`. The gradients of `received` are only sent on, so they may share."""
    sent_on, hooks = set(map(id, received)), contextlib.ExitStack()
    for node in _nodes_behind(outputs):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            if not leaves.function_of(node).__module__.startswith("fxcost."):  # a user's may write to its gradients
                hooks.enter_context(node.register_prehook(_copying(_is_read_later)))
        elif (leaf := getattr(node, "variable", None)) is not None and leaf.grad is None and id(leaf) not in sent_on:
            hooks.enter_context(node.register_prehook(_copying(leaves.shares_memory)))
    return hooks


def _nodes_behind(outputs: Iterable[torch.Tensor]) -> set[Any]:
    found = {each.grad_fn for each in outputs if each.grad_fn}
    pending = list(found)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return found


def _copying(needs_a_copy: Callable[[torch.Tensor], bool]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return lambda grads: tuple(each.clone() if _is_plain(each) and needs_a_copy(each) else each for each in grads)


def _is_read_later(grad: torch.Tensor) -> bool:
    return grad.untyped_storage() in _read_later


def _is_plain(grad: torch.Tensor | None) -> bool:
    return type(grad) is torch.Tensor and grad.layout == torch.strided
