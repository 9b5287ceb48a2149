"""A schedule's actions as a graph of events: who waits for whom, and where messages are posted."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from fxcost.errors import UsageError
from fxcost.planner.schedules import B, F, I, W, order_of, placement
from fxcost.records.plan import ACTION_KINDS

MAX_ACTIONS = 4_000_000


def check_size(stages: int, microbatches: int) -> None:
    if 3 * stages * microbatches > MAX_ACTIONS:
        raise UsageError(
            f"{stages:,} stages and {microbatches:,} micro-batches are above the limit of {MAX_ACTIONS:,} actions "
            "in a step. Use fewer of either."
        )


class Events:
    """All actions of one step, rank after rank, as parallel arrays."""

    def __init__(self, name: str, ranks: int, stages_per_rank: int, microbatches: int) -> None:
        check_size(ranks * stages_per_rank, microbatches)
        self.name, self.ranks, self.microbatches = name, ranks, microbatches
        self.placement = np.array(placement(name, ranks, stages_per_rank))
        self.stages = len(self.placement)
        self.stages_of = np.argsort(self.placement, kind="stable").reshape(ranks, stages_per_rank)
        orders = [order_of(name, rank, ranks, stages_per_rank, microbatches) for rank in range(ranks)]
        self.offsets = np.cumsum([0, *map(len, orders)])
        self.code = np.fromiter(itertools.chain.from_iterable(orders), np.int32)
        self.rank = np.repeat(np.arange(ranks, dtype=np.int32), np.diff(self.offsets))
        self.stage, self.kind = self.stages_of[self.rank, self.code // 4].astype(np.int32), self.code % 4
        self.microbatch = self._number()
        self.source = self._sources()  # the action whose result this one needs from another stage, or -1
        self.tick = self._lock_step()

    def of(self, rank: int) -> slice:
        return slice(self.offsets[rank], self.offsets[rank + 1])

    def _number(self) -> np.ndarray:
        numbers = np.empty(len(self.code), np.int32)
        turns = np.flatnonzero(self.kind != W)
        turns = turns[np.argsort(2 * self.stage[turns] + (self.kind[turns] != F), kind="stable")]
        numbers[turns] = np.arange(len(turns)) % self.microbatches
        first, second = (np.flatnonzero(self.kind == kind) for kind in (I, W))
        first, second = (half[np.argsort(self.stage[half], kind="stable")] for half in (first, second))
        numbers[second] = numbers[first]
        return numbers

    def _sources(self) -> np.ndarray:
        backward = (self.kind != F).astype(np.int64)
        sends = np.flatnonzero(self.kind != W)
        table = np.full((2, self.stages + 2, self.microbatches), -1, np.int32)
        table[backward[sends], self.stage[sends] + 1, self.microbatch[sends]] = sends
        return np.where(self.kind == W, -1, table[backward, self.stage + 2 * backward, self.microbatch])

    def _lock_step(self) -> np.ndarray:
        """When each action would end if F, I and W took one tick each."""
        source, length = self.source.tolist(), (1 + (self.kind == B)).tolist()
        ends = [-1] * len(source) + [0]
        cursor, stop, clock = self.offsets[:-1].tolist(), self.offsets[1:].tolist(), [0] * self.ranks
        ready = list(range(self.ranks))
        blocked: dict[int, int] = {}
        while ready:
            rank = ready.pop()
            at, now = cursor[rank], clock[rank]
            while at < stop[rank]:
                arrival = ends[source[at]]
                if arrival < 0:
                    blocked[source[at]] = rank
                    break
                ends[at] = now = (arrival if arrival > now else now) + length[at]
                if at in blocked:
                    ready.append(blocked.pop(at))
                at += 1
            cursor[rank], clock[rank] = at, now
        assert not blocked, f"{self.name} deadlocks"
        return np.array(ends[:-1])

    @functools.cached_property
    def _waves(self) -> tuple[np.ndarray, list[tuple[int, int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]]]:
        """Actions that end on one tick do not wait for one another, so each such wave is timed in one go."""
        count = len(self.code)
        order = np.argsort(self.tick, kind="stable")
        place = np.append(np.argsort(order), count)
        before = np.arange(count) - 1
        before[self.offsets[:-1]] = -1
        link = np.where(self.source < 0, self.stages - 1, self.stage - (self.kind == F))
        columns = place[before[order]], place[self.source[order]], link[order], (4 * self.stage + self.kind)[order]
        edges = [0, *(np.flatnonzero(np.diff(self.tick[order])) + 1).tolist(), count]
        waves = [(lo, hi, *(column[lo:hi] for column in columns)) for lo, hi in itertools.pairwise(edges)]
        return place[:-1], waves  # type: ignore[return-value]

    @property
    def depth(self) -> int:
        return int(self.tick.max())

    def ends(self, durations: np.ndarray, transfers: np.ndarray, of: np.ndarray | slice = slice(None)) -> np.ndarray:
        """When the actions `of` end, as [action, case], from durations [stage, kind, case] and transfers [cut, case].

        A transfer delays its receiver and occupies neither rank.
        """
        cases = durations.shape[-1]
        durations = durations.reshape(-1, cases)
        transfers = np.concatenate([transfers, np.zeros((1, cases))])
        place, waves = self._waves
        ends = np.zeros((len(place) + 1, cases))
        for lo, hi, before, source, link, work in waves:
            start = ends.take(source, 0)
            start += transfers.take(link, 0)
            np.maximum(start, ends.take(before, 0), out=start)
            np.add(start, durations.take(work, 0), out=ends[lo:hi])
        return ends[place[of]]

    def receives(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The actions of `rank` that need a message, and before which of its actions each receive is posted.

        All ranks post their sends and receives in one order, that of the senders' ticks. So no
        backend can deadlock or mismatch them, and a buffer exists only shortly before it is filled.
        """
        own = self.of(rank)
        takers = own.start + np.flatnonzero(self.source[own] >= 0)
        sent = self.tick[self.source[takers]] * self.ranks + self.rank[self.source[takers]]
        in_turn = np.argsort(sent)
        return takers[in_turn], np.searchsorted(self.tick[own] * self.ranks + rank, sent[in_turn], side="right")

    def program(self, rank: int) -> Iterator[tuple[int, str, int]]:
        """The (stage, verb, micro-batch) that `rank` runs: its actions, with its sends and receives among them."""
        posted: dict[int, list[int]] = {}
        for taker, position in zip(*(column.tolist() for column in self.receives(rank)), strict=True):
            if self.rank[self.source[taker]] != rank:
                posted.setdefault(position, []).append(taker)
        for position, at in enumerate(range(self.offsets[rank], self.offsets[rank + 1])):
            for taker in posted.get(position, ()):
                verb = "RECV_F" if self.kind[taker] == F else "RECV_B"
                yield int(self.stage[taker]), verb, int(self.microbatch[taker])
            stage, kind, microbatch = int(self.stage[at]), self.kind[at], int(self.microbatch[at])
            yield stage, ACTION_KINDS[kind], microbatch
            peer = stage + 1 if kind == F else stage - 1
            if kind != W and 0 <= peer < self.stages and self.placement[peer] != rank:
                yield stage, "SEND_F" if kind == F else "SEND_B", microbatch
