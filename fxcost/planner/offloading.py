"""The ways to keep a chain's saved activations on the host, on top of each way to recompute.

A stage runs in segments, which are its repeated blocks. What one segment has saved travels to the host while the next
runs forward, and comes back while that one runs backward. So a copy is free as long as it is no longer than the next
segment, and a rank waits for the rest. Each tensor that recomputation leaves is either kept or sent, the largest first.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxcost.planner.chain import Chain, Offloaded, RangeMax, Regions
from fxcost.planner.costs import running_sum
from fxcost.planner.recomputation import Option, Recomputation, RecomputeLevel

SEGMENTS = 8  # of a model without repeated blocks
MOST_BASES = 12  # ways to recompute, on which a stage's ways to offload are built
STEPS = 6  # between sending what the first segment saves, and what all do
NEGLIGIBLE = 0.02  # of its segment's largest tensor, below which one is not worth a copy of its own
_ROUNDING = 1.2  # the ratio between neighbouring sizes of a host's room


class HostLink(NamedTuple):
    """Seconds for a byte."""

    sending: float  # one way
    reading: float  # that the device's own memory spends on it, which even a hidden copy costs


class _Sending(NamedTuple):
    """What the whole chain sends beside one level of recomputation."""

    base: RecomputeLevel
    sent: np.ndarray  # [segment]: bytes
    waiting: np.ndarray  # [segment]: seconds


class Offloading:
    def __init__(self, recomputation: Recomputation, link: HostLink) -> None:
        self._recomputation = recomputation
        self._chain = recomputation.chain
        self._link = link
        self._edges = _segment_edges(self._chain)
        self._options: dict[tuple[int, int, int, Option], list[Option]] = {}
        self._levels: dict[tuple[str, float, int], list[RecomputeLevel]] = {}
        self._totals: dict[tuple[str, float, int], tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def of(cls, recomputation: Recomputation, link: HostLink) -> "Offloading":
        """One serves all layouts."""
        if link not in recomputation.offloadings:
            recomputation.offloadings[link] = cls(recomputation, link)
        return recomputation.offloadings[link]

    def levels(self, recompute: str, most: float, stages: int) -> list[RecomputeLevel]:
        """Each level of recomputation with the copies that hide, and then the last with all.

        The hosts have room for `most` bytes of each micro-batch. No copy hides at the end of each of the `stages`.
        """
        if (key := (recompute, self._rounded(most), stages)) not in self._levels:
            sendings = self._sendings(*key)
            self._levels[key] = [sendings[0].base, *map(self._level, sendings)]
        return self._levels[key]

    def level_totals(self, recompute: str, most: float, stages: int) -> tuple[np.ndarray, np.ndarray]:
        """[level]: the bytes that the whole chain keeps, and the seconds that it adds. Bounds need no more."""
        if (key := (recompute, self._rounded(most), stages)) not in self._totals:
            sendings = self._sendings(*key)
            sendings.insert(0, _Sending(sendings[0].base, np.zeros(1), np.zeros(1)))
            kept = [each.base.kept[-1] - each.sent.sum() for each in sendings]
            seconds = [each.base.time[0, -1] + each.waiting.sum() for each in sendings]
            self._totals[key] = np.array(kept), np.array(seconds)
        return self._totals[key]

    def _rounded(self, most: float) -> float:
        """Up, so that layouts share levels."""
        saved = max(float(self._chain.kept[-1]), 1.0)
        return saved * min(_ROUNDING ** math.ceil(math.log(max(most, 1.0) / saved, _ROUNDING)), 1.0)

    def options(self, start: int, stop: int, kind: int, bases: Sequence[Option]) -> list[Option]:
        """`bases`, which are ways to recompute in the stage of ops [start, stop), and ways to offload beside them."""
        found = list(bases)
        for at in np.unique(np.linspace(0, len(bases) - 1, MOST_BASES).round().astype(int)):
            if (key := (start, stop, kind, bases[at])) not in self._options:
                self._options[key] = list(dict.fromkeys(self._beside(*key)))
            found += self._options[key]
        return found

    def _beside(self, start: int, stop: int, kind: int, base: Option) -> Iterator[Option]:
        edges = np.array([start, *self._edges[(self._edges > start) & (self._edges < stop)], stop])
        sizes, holders = self._kept(start, stop, base.regions)
        ops = np.flatnonzero(sizes)
        segment = np.searchsorted(edges, holders[ops], "right") - 1
        rooms = self._rooms(edges, kind)
        hidden, everything = [], []
        for at, room in enumerate(rooms[0].tolist()):
            own = sorted(ops[segment == at].tolist(), key=lambda op: -sizes[op])
            everything.append([op for op in own if sizes[op] >= NEGLIGIBLE * sizes[own[0]]])
            hidden.append(_as_many_as_fit(everything[-1], sizes, room))
        curve = self._curve(start, stop, base)
        lasts = tuple((edges[1:-1] - 1).tolist())
        counts = {-(-len(hidden) * step // STEPS) for step in range(1, STEPS + 1)} | {max(len(hidden) - 2, 1)}
        for count in counts:  # early segments go first, since their tensors wait longest
            for chosen in (hidden[:count], everything[:count], everything[:count] + hidden[count:]):
                sent = np.zeros(len(hidden))
                sent[: len(chosen)] = [sizes[own].sum() for own in chosen]
                if total := float(sent.sum()):
                    waiting = float(self._waiting(sent, rooms).sum())
                    relief = curve.max() - (curve - _gone(edges, sent)).max()
                    yield Option(
                        time=base.time + waiting,
                        freed=base.freed + total,
                        relief=base.relief + float(relief),
                        regions=base.regions,
                        offloaded=Offloaded(tuple(sorted(op for own in chosen for op in own)), lasts),
                        sent=tuple(sent.tolist()),
                        waiting=waiting,
                    )

    def _rooms(self, edges: np.ndarray, kind: int) -> np.ndarray:
        """[direction, segment]: the bytes that can travel while the next segment runs."""
        costs = self._chain.costs[kind]
        seconds = np.diff(running_sum(np.array([costs.forward, costs.backward]), axis=1)[:, edges])
        return np.pad(seconds[:, 1:], ((0, 0), (0, 1))) / self._link.sending

    def _waiting(self, sent: np.ndarray, rooms: np.ndarray) -> np.ndarray:
        """[segment]: the seconds that sending these bytes and fetching them again add to a micro-batch."""
        return np.maximum(sent - rooms, 0).sum(axis=0) * self._link.sending + 2 * sent * self._link.reading

    def _curve(self, start: int, stop: int, base: Option) -> np.ndarray:
        """[op of the stage]: about what is alive, if the regions of `base` free equal amounts."""
        ends = np.bincount([last - start for _, last in base.regions], minlength=stop - start + 1).cumsum()[:-1]
        return self._recomputation.curve[start:stop] - ends * base.freed / max(len(base.regions), 1)

    @cached_property
    def _activations(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of (bytes, first op, last op, whether autograd holds it), and rows of (activation, op that reads it)."""
        activations = self._chain.activations
        rows = [(size, born, reads[-1] if reads else born, saved) for size, born, reads, saved in activations]
        reads = [(at, read) for at, each in enumerate(activations) for read in each.reads]
        return np.array(rows, np.int64).reshape(-1, 4), np.array(reads, np.int64).reshape(-1, 2)

    def _kept(self, start: int, stop: int, regions: Regions) -> tuple[np.ndarray, np.ndarray]:
        """[op]: about the bytes of its making that the stage alone holds for backward, and the last op to save them."""
        (size, born, last, saved), (which, reader) = (rows.T for rows in self._activations)
        region = np.full(len(self._chain), -1)
        for at, (first, end) in enumerate(regions):
            region[first:end] = at
        is_input = (region[reader] >= 0) & (region[reader] != region[born[which]])
        holds = is_input | ((region[reader] < 0) & (saved[which] > 0))
        holder = np.where((region[born] < 0) & (saved > 0), born, -1)
        np.maximum.at(holder, which[holds], reader[holds])
        own = (holder >= 0) & (born >= start) & (last < stop)
        holders = np.zeros(len(self._chain), np.int64)
        np.maximum.at(holders, born[own], holder[own])
        return np.bincount(born[own], size[own], len(self._chain)), holders

    def _sendings(self, recompute: str, most: float, stages: int) -> list[_Sending]:
        bases, rooms = self._recomputation.levels_for(recompute), self._rooms_of_the_chain
        at_an_end = min((stages - 1) / max(len(self._edges) - 2, 1), 1.0)  # the share of the segments

        def within_the_hosts(sent: np.ndarray) -> np.ndarray:
            return sent * min(most / max(sent.sum(), 1), 1)

        found = []
        for base in bases:
            sent = within_the_hosts(np.minimum(self._kept_by_segment(base), rooms[0]) * (1 - at_an_end))
            found.append(_Sending(base, sent, self._waiting(sent, rooms)))
        sent = within_the_hosts(np.where(rooms[0] > 0, self._kept_by_segment(bases[-1]), 0))
        waiting = (1 - at_an_end) * self._waiting(sent, rooms) + at_an_end * self._waiting(sent, 0 * rooms)
        return [*found, _Sending(bases[-1], sent, waiting)]

    @cached_property
    def _rooms_of_the_chain(self) -> np.ndarray:
        return self._rooms(self._edges, 0)

    def _kept_by_segment(self, base: RecomputeLevel) -> np.ndarray:
        return np.maximum(np.diff(base.kept[self._edges]), 0)

    def _level(self, sending: _Sending) -> RecomputeLevel:
        (base, sent, waiting), lengths = sending, np.diff(self._edges)
        left = np.diff(base.kept) * np.repeat(1 - sent / np.maximum(self._kept_by_segment(base), 1), lengths)
        time = base.time + running_sum(np.repeat(waiting / lengths, lengths))
        return RecomputeLevel(running_sum(left), RangeMax(base.peak.values - _gone(self._edges, sent)), time)


def _segment_edges(chain: Chain) -> np.ndarray:
    """What comes before the blocks goes with the first, and what follows them is a segment of its own."""
    if len(chain.blocks) > 1:
        return np.unique([0, *chain.blocks[1:], chain.blocks_end, len(chain)])
    forward = chain.forward_before[0]
    return np.unique([0, *np.searchsorted(forward, np.linspace(0, forward[-1], SEGMENTS + 1)[1:-1]), len(chain)])


def _as_many_as_fit(ops: Sequence[int], sizes: np.ndarray, room: float) -> list[int]:
    chosen = []
    for op in ops:
        if sizes[op] <= room:
            chosen.append(op)
            room -= sizes[op]
    return chosen


def _gone(edges: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """[op]: the bytes that have left the device by then. A segment's are gone when the one after it has ended."""
    return np.repeat(np.concatenate([[0, 0], sent.cumsum()])[: len(sent)], np.diff(edges))
