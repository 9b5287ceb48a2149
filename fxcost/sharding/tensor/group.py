"""The group of devices that share each tensor, and its collectives as ops. Only running them needs the group."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from fxcost.errors import UsageError
from fxcost.torch_compat import process_groups

_current: list[dist.ProcessGroup] = []  # no context variable, since a GPU's backward runs on another thread


@contextlib.contextmanager
def running_on(group: dist.ProcessGroup) -> Iterator[None]:
    _current.append(group)
    try:
        yield
    finally:
        _current.pop()


def position() -> int:
    """This process's in the group. A graph that is only costed is the first device's."""
    return _current[-1].rank() if _current else 0


def _group(size: int) -> dist.ProcessGroup:
    if not _current or _current[-1].size() != size:
        raise UsageError(
            f"This graph is one of {size} devices' that share its tensors, and cannot run alone. "
            "Train it through plan.pipeline, on a plan with tensor_parallel."
        )
    return _current[-1]


def _all_reduce(x: Tensor, group_size: int, largest: bool = False) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, _group(group_size))
    return total


def _all_gather(x: Tensor, group_size: int) -> Tensor:
    gathered = x.new_empty(group_size, *x.shape)
    process_groups.all_gather(gathered.view(-1), x.view(-1), _group(group_size))
    return gathered


def _reduce_scatter(x: Tensor, group_size: int) -> Tensor:
    own = x.new_empty(x.shape[1:])
    process_groups.reduce_scatter(own.view(-1), x.view(-1), group=_group(group_size))
    return own


def _all_to_all(x: Tensor, group_size: int, received: list[int], sent: list[int]) -> Tensor:
    own = x.new_empty(x.shape)
    dist.all_to_all_single(own, x, received, sent, _group(group_size))
    return own


_library = torch.library.Library("fxcost", "FRAGMENT")
for _schema, _run, _shape in (
    ("all_reduce(Tensor x, int group_size, bool largest=False)", _all_reduce, lambda x, *_: x.shape),
    ("all_gather(Tensor x, int group_size)", _all_gather, lambda x, size: (size, *x.shape)),
    ("reduce_scatter(Tensor x, int group_size)", _reduce_scatter, lambda x, _: x.shape[1:]),
    ("all_to_all(Tensor x, int group_size, int[] received, int[] sent)", _all_to_all, lambda x, *_: x.shape),
):
    _name = _schema.partition("(")[0]
    _library.define(f"{_schema} -> Tensor")
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, lambda x, *rest, shape=_shape: x.new_empty(shape(x, *rest)), "Meta")

# The last three take a contiguous tensor. `all_gather` adds a first axis, and `reduce_scatter` takes it away.
all_reduce, all_gather = torch.ops.fxcost.all_reduce.default, torch.ops.fxcost.all_gather.default
reduce_scatter, all_to_all = torch.ops.fxcost.reduce_scatter.default, torch.ops.fxcost.all_to_all.default
