"""A loop over experts as one call, whose shapes do not depend on the routing."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcost.ir import trees
from fxcost.ir.call_types import Args, Func, Kwargs
from fxcost.ir.graph_ops import Whole
from fxcost.ir.signatures import ArgumentBuilder
from fxcost.records.mesh import EXPERT
from fxcost.sharding.axes import Axes
from fxcost.sharding.collectives import has_data, position
from fxcost.sharding.experts.routing import Combine, Dispatch, Route, counts_of, evenly

EXPERT_LOOP = "ExpertLoop"


class Call(NamedTuple):
    """`inputs` number the tensors so far: the rows, the expert's weights, and then each call's results."""

    func: Func
    arguments: object  # frozen
    inputs: tuple[int, ...]
    written: tuple[int, ...]  # those of its own inputs that it changes and does not return


class Program(NamedTuple):
    """What every expert does to its rows."""

    calls: tuple[Call, ...]
    rows: int  # how many tensors it takes that have a row for each token
    result: int

    def run(self, given: Sequence[Tensor]) -> Tensor:
        tensors = list(given)
        for func, arguments, numbers, written in self.calls:
            inputs = [tensors[number] for number in numbers]
            args, kwargs = ArgumentBuilder(inputs, given[0].device)(arguments)
            tensors += [*trees.flatten(func(*args, **kwargs)).tensors, *(inputs[at] for at in written)]
        return tensors[self.result]


class Group(NamedTuple):
    """The devices that share out the experts."""

    layer: str
    size: int
    assumed: int  # rows that arrive
    trains: bool  # whether the results of any device's experts need a gradient


class ExpertLoop(Whole):
    """It takes each token's experts as [token, slot], tensors of [token, slot, ...], and the experts' weights.

    Each weight is a list with a tensor for each expert, or their stack. The result is [token, slot, ...] too.
    With `skips`, an expert that gets no rows is not run, and so has no gradient.
    """

    def __init__(self, program: Program, experts: int, skips: bool, group: Group | None) -> None:
        super().__init__(self._loop, EXPERT_LOOP)
        self.program = program
        self.experts = experts
        self.skips = skips
        self.group = group

    def stated_axes(self, *_: object) -> Axes:
        return Axes([(0,)] * (1 + self.program.rows), [(0,)])

    def _run(self, args: Args, kwargs: Kwargs) -> Tensor:
        return self._loop(*args)

    def _loop(self, choices: Tensor, inputs: Sequence[Tensor], weights: Sequence[Any]) -> Tensor:
        experts, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.experts, device=experts.device), right=True)
        rows = [each[order // choices.shape[1], order % choices.shape[1]] for each in inputs]
        if self.group is None:
            counts = ends.diff(prepend=ends.new_zeros(1)).tolist() if has_data(ends) else None
            results = self._each(rows, weights, counts or evenly(len(order), self.experts))
        else:
            results = self._shared_out(rows, weights, ends, self.group)
        return results.new_empty(results.shape).index_copy_(0, order, results).unflatten(0, choices.shape)

    def _shared_out(self, rows: list[Tensor], weights: Sequence[Any], ends: Tensor, group: Group) -> Tensor:
        table, _, _, order = Route.apply(ends, group.layer, group.size, group.assumed)
        share, count = self.experts // group.size, len(rows[0])
        counts = evenly(len(order), share)
        if has_data(table):
            counts = list(map(sum, zip(*counts_of(table), strict=True)))[position(EXPERT) * share :][:share]
        rows = [Dispatch.apply(each, table, order) for each in rows]
        results = self._each(rows, weights, counts)
        if group.trains and torch.is_grad_enabled() and not results.requires_grad:
            results.requires_grad_()  # those that ran here are frozen, and the other devices wait for this in backward
        return Combine.apply(results, table, order, count)

    def _each(self, rows: Sequence[Tensor], weights: Sequence[Any], counts: Sequence[int]) -> Tensor:
        pieces = zip(*(each.split(list(counts)) for each in rows), strict=True)
        own = list(zip(*(each.unbind() if isinstance(each, Tensor) else each for each in weights), strict=True))
        results = []
        for count, given, tensors in zip(counts, pieces, own, strict=True):
            if count or not self.skips:
                results.append(self.program.run([*self._writable(given), *tensors]))
        if not results:  # the other devices still expect this one in backward, so the rows must lead on
            unused = [each.detach().requires_grad_(each.requires_grad) for each in own[0]]
            results.append(self.program.run([*self._writable(rows), *unused]))
        return torch.cat(results)

    def _writable(self, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        """Autograd lets nothing write to the pieces of a split."""
        writes = any(call.written or getattr(call.func, "__name__", "").endswith("_") for call in self.program.calls)
        return [each.clone() for each in rows] if writes else rows


# Equal loops share one, so that their steps have one effect.
expert_loop = functools.lru_cache(maxsize=256)(ExpertLoop)
