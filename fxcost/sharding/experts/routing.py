"""Taking rows to the devices that have their experts, and back. The devices first tell each other their counts.

No row is dropped, so how many arrive depends on the data. A graph that is only costed is given a number to assume.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from fxcost.ir.graph_ops import Ragged
from fxcost.records.mesh import EXPERT
from fxcost.sharding.collectives import all_gather, all_to_all, has_data, position

Counts = list[list[int]]
Loads = dict[str, list[int]]  # by layer, the rows that this device has sent to each expert

_read: WeakIdKeyDictionary = WeakIdKeyDictionary()  # each table of counts as a list, so that the host waits for it once
_tallies: list[Loads] = []
_autograd = ModuleTracker()


@contextlib.contextmanager
def tallying() -> Iterator[Loads]:
    """Meanwhile, each forward adds to these loads alone. One that is run again during backward does not."""
    _tallies.append(loads := Loads())
    try:
        yield loads
    finally:
        _tallies.pop()


class Route(Ragged):
    """`ends` says where each expert's rows end. It gives the table of all devices' counts, [sender, expert].

    For the rows that arrive, once they are sorted by expert, it also gives their `ends`, their experts, and that order.
    """

    @staticmethod
    def forward(ctx: Any, ends: Tensor, layer: str, size: int, assumed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        table = all_gather(ends.diff(prepend=ends.new_zeros(1)).long(), EXPERT, size)
        here, arriving = position(EXPERT), assumed
        if has_data(table):
            arriving = sum(row[here] for row in _moves(table, 0, 0))
            if _tallies and not _autograd.is_bw:
                earlier = _tallies[-1].get(layer, itertools.repeat(0))
                _tallies[-1][layer] = list(map(sum, zip(earlier, counts_of(table)[here], strict=False)))
        own = table.unflatten(1, (size, -1))[:, here]
        runs = torch.searchsorted(own.flatten().cumsum(0), torch.arange(arriving, device=ends.device), right=True)
        experts, order = (runs % own.shape[1]).sort(stable=True)
        return table, own.sum(0).cumsum(0).to(ends.dtype), experts, order


class Dispatch(Ragged):
    """This device's rows, sorted by expert, to the rows of all devices for its own experts, sorted likewise."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, order: Tensor) -> Tensor:
        ctx.moves = _moves(table, len(rows), len(order))
        ctx.count = len(rows)
        ctx.save_for_backward(order)
        return _there(rows, ctx.moves, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _back(grad, ctx.moves, ctx.saved_tensors[0], ctx.count), None, None


class Combine(Ragged):
    """The way back, to the `count` rows that this device had."""

    gives_ragged = False

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, order: Tensor, count: int) -> Tensor:
        ctx.moves = _moves(table, count, len(order))
        ctx.save_for_backward(order)
        return _back(rows, ctx.moves, order, count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _there(grad, ctx.moves, ctx.saved_tensors[0]), None, None, None


def counts_of(table: Tensor) -> Counts:
    if table not in _read:
        _read[table] = table.tolist()
    return _read[table]


def evenly(total: int, parts: int) -> list[int]:
    return [(total + at) // parts for at in range(parts)]


def _moves(table: Tensor, sent: int, arriving: int) -> Counts:
    """[sender][receiver], in rows. Without data, only the first device's totals matter."""
    size, experts = table.shape
    if has_data(table):
        share = experts // size
        return [[sum(row[at : at + share]) for at in range(0, experts, share)] for row in counts_of(table)]
    moves = [[0] * size for _ in range(size)]
    moves[0][1], moves[1][0] = sent, arriving
    return moves


def _there(rows: Tensor, moves: Counts, order: Tensor) -> Tensor:
    """Rows after the last expert's belong to none."""
    sent = rows[: sum(moves[position(EXPERT) if has_data(rows) else 0])].contiguous()
    return all_to_all(sent, EXPERT, len(moves), list(itertools.chain(*moves))).index_select(0, order)


def _back(rows: Tensor, moves: Counts, order: Tensor, count: int) -> Tensor:
    by_sender = rows.index_select(0, order.argsort())  # a GPU gathers whole rows, but scatters element by element
    own = all_to_all(by_sender, EXPERT, len(moves), list(itertools.chain(*zip(*moves, strict=True))))
    return own if len(own) == count else functional.pad(own, (0, 0) * (own.dim() - 1) + (0, count - len(own)))
