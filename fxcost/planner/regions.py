"""The best regions to recompute in one stretch of ops, at each of a few prices for memory.

A region is a run of ops under a checkpoint. It frees what is made and last read inside it, still holds its inputs,
and costs its forward time again, up to the last op that saves anything.

To choose regions, we say how many seconds a freed byte is worth, and find the set of regions whose freed bytes are
worth the most beyond their time; that is a shortest path over the ops. Where a byte is worth little, only cheap ops
such as activations are recomputed. Where it is worth much, whole blocks are.
"""

import itertools
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxcost.planner.chain import Chain
from fxcost.planner.costs import running_sum

LONGEST = 192  # ops in a region
PRICES = (0.04, 0.12, 0.35, 0.9, 2.5, 1000.0)  # as multiples of the model's forward time for each saved byte


class Freeing(NamedTuple):
    """The region of ops [start, stop), with the bytes that it frees after paying for its inputs."""

    start: int
    stop: int
    freed: float


def spans_of(chain: Chain) -> np.ndarray:
    """Rows of (first op, last op, saved bytes, bytes of inputs), in order. A region has the sum of those inside it."""
    rows = []
    for size, born, reads, saved in chain.activations:
        if saved:
            rows.append((born, reads[-1] if reads else born, size, 0))
            continue
        for earlier, read in itertools.pairwise((born, *reads)):
            rows += (read, read, 0, size), (earlier, read, 0, -size)
    table = np.array(rows, np.int64).reshape(-1, 4)
    return table[np.lexsort(table.T[::-1])]


def replay_times(chain: Chain, start: np.ndarray, stop: np.ndarray, kind: int) -> np.ndarray:
    """The seconds that regions take to run again."""
    last, before = chain.last_saver[stop], chain.forward_before[kind]
    time = before[last] - before[start] + chain.costs.forward[kind, last] * chain.last_replay[last]
    return np.where(last >= start, time, 0.0)


class Stretch:
    """Ops [start, stop). One that `opens_stage` holds its inputs anyway. Tables are [last op, length - 1]."""

    def __init__(self, chain: Chain, spans: np.ndarray, start: int, stop: int, opens_stage: bool) -> None:
        self.start = start
        self.stop = stop
        self._chain = chain
        self._opens_stage = opens_stage
        own = spans[slice(*np.searchsorted(spans[:, 0], (start, stop)))]
        self._spans = own[(own[:, 1] < stop) & (own[:, 1] - own[:, 0] < LONGEST)] - (start, start, 0, 0)
        self.ends = np.arange(start + 1, stop + 1)[:, None]

    @property
    def form(self) -> Hashable:
        """Equal for stretches that differ in nothing but their place, as those of equal blocks do."""
        chain = self._chain
        columns = chain.costs.forward[0], chain.saves, chain.last_replay, chain.opens, chain.replayable
        return self._opens_stage, self._spans.tobytes(), *(each[self.start : self.stop].tobytes() for each in columns)

    @cached_property
    def firsts(self) -> np.ndarray:
        """Where each region starts."""
        return np.maximum(self.ends - self._lengths, self.start)

    @cached_property
    def allowed(self) -> np.ndarray:
        """Whether each region can be checkpointed, and frees anything."""
        barriers = running_sum(~self._chain.replayable[self.start : self.stop])
        unbroken = barriers[self.ends - self.start] == barriers[self.firsts - self.start]
        inside = self.ends - self._lengths >= self.start
        return inside & unbroken & self._chain.opens[self.firsts] & (self._bytes[0] > 0)

    @property
    def _lengths(self) -> np.ndarray:
        return np.arange(1, min(LONGEST, self.stop - self.start) + 1)

    @cached_property
    def _bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """What each region frees after paying for its inputs, and before."""
        first, last = self._spans[:, :2].T
        table = np.zeros((self.stop - self.start, len(self._lengths), 2))
        np.add.at(table, (last, last - first), self._spans[:, 2:])
        table.cumsum(axis=1, out=table)  # from spans to the regions that contain them
        for length in range(1, table.shape[1]):
            table[1:, length] += table[:-1, length - 1]
        inner, inputs = table.transpose(2, 0, 1)
        return inner - inputs * ~(self._opens_stage & (self.firsts == self.start)), inner

    def best(self, sizes: Sequence[float], peaks: Sequence[float], heights: np.ndarray | None) -> list[list[Freeing]]:
        """For each largest size of a region and then each highest peak, the best regions at each of PRICES.

        `heights` is a table of the most that is alive in each region, and is needed only for `peaks`.
        """
        chain, (net, inner) = self._chain, self._bytes
        # Every region costs a little, so that of equal choices the one with fewer and shorter regions wins.
        unit = (chain.totals.forward[0] or 1.0) / len(chain)
        times = replay_times(chain, self.firsts, self.ends, 0) + unit * (1e-3 + 1e-6 * (self.ends - self.firsts))
        prices = np.tile(PRICES, len(sizes) + len(peaks))[:, None] * unit * len(chain) / (chain.kept[-1] or 1.0)
        caps = np.repeat([*sizes, *[np.inf] * len(peaks)], len(PRICES))[:, None]
        ceilings = np.repeat([*[np.inf] * len(sizes), *peaks], len(PRICES))[:, None]
        gain, freed = np.zeros((2, len(prices), len(net) + 1))
        length: np.ndarray = np.zeros(gain.shape, np.int64)
        rows = np.arange(len(prices))
        for at, allowed in enumerate(self.allowed):
            gain[:, at + 1] = gain[:, at]
            freed[:, at + 1] = freed[:, at]
            if len(tried := allowed.nonzero()[0]):
                worth = gain[:, at - tried] + prices * net[at, tried] - times[at, tried]
                worth[inner[at, tried] > caps] = -np.inf
                if heights is not None:
                    worth[heights[at, tried] - freed[:, at - tried] > ceilings] = -np.inf
                best = worth.argmax(axis=1)
                if len(better := (worth[rows, best] > gain[:, at]).nonzero()[0]):
                    back = tried[best[better]]
                    length[better, at + 1] = back + 1
                    gain[better, at + 1] = worth[better, best[better]]
                    freed[better, at + 1] = freed[better, at - back] + net[at, back]
        return [self._walk_back(row) for row in length.tolist()]

    def _walk_back(self, lengths: list[int]) -> list[Freeing]:
        regions, at = [], len(lengths) - 1
        while at:
            if length := lengths[at]:
                freed = float(self._bytes[0][at - 1, length - 1])
                regions.append(Freeing(self.start + at - length, self.start + at, freed))
            at -= length or 1
        return regions[::-1]
