"""A schedule's actions as a graph of events: who waits for whom, and where messages are posted."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fxcost.errors import UsageError
from fxcost.records.schedule import ACTION_KINDS, B, F, I, Schedule, W

MAX_ACTIONS = 4_000_000


def check_size(stages: int, microbatches: int) -> None:
    if 3 * stages * microbatches > MAX_ACTIONS:
        raise UsageError(
            f"{stages:,} stages and {microbatches:,} micro-batches are above the limit of {MAX_ACTIONS:,} actions "
            "in a step. Use fewer of either."
        )


class _Wave(NamedTuple):
    """Actions that end on one tick. They do not wait for one another, so they are timed in one go."""

    span: slice  # of their places
    awaited: np.ndarray  # [2, action]: the places of the action before on the same rank, and of its input's sender
    work: np.ndarray  # [2, action]: the rows of `_spans` that follow those
    sent_before: np.ndarray  # the cut over which the action before sends


class Events:
    """All actions of one step, rank after rank, as parallel arrays."""

    def __init__(self, schedule: Schedule, splits_backward: bool) -> None:
        self.schedule = schedule
        self.splits_backward = splits_backward
        self.ranks = ranks = schedule.ranks
        self.microbatches = schedule.microbatches
        self.placement = np.array(schedule.placement)
        self.stages = len(self.placement)
        self.stages_of = np.argsort(self.placement, kind="stable").reshape(ranks, -1)
        orders = [order.codes for order in schedule.orders]
        self.offsets = np.cumsum([0, *map(len, orders)])
        self.code = np.fromiter(itertools.chain.from_iterable(orders), np.int32)

    def forget(self) -> None:
        """Let go of the tables that are large and quick to make again."""
        for name in ("rank", "stage", "kind", "microbatch", "source", "_outgoing", "_waves"):
            vars(self).pop(name, None)

    def of(self, rank: int) -> slice:
        return slice(self.offsets[rank], self.offsets[rank + 1])

    @functools.cached_property
    def rank(self) -> np.ndarray:
        return np.repeat(np.arange(self.ranks, dtype=np.int32), np.diff(self.offsets))

    @functools.cached_property
    def stage(self) -> np.ndarray:
        return self.stages_of[self.rank, self.code // 4].astype(np.int32)

    @functools.cached_property
    def kind(self) -> np.ndarray:
        return self.code % 4

    @functools.cached_property
    def microbatch(self) -> np.ndarray:
        numbers = np.empty(len(self.code), np.int32)
        turns = np.flatnonzero(self.kind != W)
        turns = turns[np.argsort(2 * self.stage[turns] + (self.kind[turns] != F), kind="stable")]
        numbers[turns] = np.arange(len(turns)) % self.microbatches
        first, second = (np.flatnonzero(self.kind == kind) for kind in (I, W))
        first, second = (half[np.argsort(self.stage[half], kind="stable")] for half in (first, second))
        numbers[second] = numbers[first]
        for rank, order in enumerate(self.schedule.orders):
            if order.numbers:
                numbers[self.of(rank)] = order.numbers
        return numbers

    @functools.cached_property
    def source(self) -> np.ndarray:
        """The action whose result each one needs from another stage, or -1."""
        backward = (self.kind != F).astype(np.int64)
        sends = np.flatnonzero(self.kind != W)
        table = np.full((2, self.stages + 2, self.microbatches), -1, np.int32)
        table[backward[sends], self.stage[sends] + 1, self.microbatch[sends]] = sends
        return np.where(self.kind == W, -1, table[backward, self.stage + 2 * backward, self.microbatch])

    @functools.cached_property
    def tick(self) -> np.ndarray:
        """When each action would end if F, I and W took one tick each. An order that would deadlock is refused."""
        ticks = np.append(np.full(len(self.code), -1, np.int32), np.int32(0))
        # Views are as quick as lists here, and a tenth of their size.
        source, length, ends = self.source.data, (1 + (self.kind == B)).data, ticks.data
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
        if blocked:
            waits = [
                f"rank {rank} waits at {self._named(cursor[rank])} for {self._named(at)}"
                for at, rank in blocked.items()
            ]
            raise UsageError(
                f"The schedule {self.schedule.name} would deadlock: {', and '.join(sorted(waits)[:4])}. "
                "Move an action that is waited for ahead of its own rank's wait."
            )
        return ticks[:-1]

    def _named(self, action: int) -> str:
        return f"{self.stage[action]}{ACTION_KINDS[self.kind[action]]}{self.microbatch[action]}"

    @functools.cached_property
    def _outgoing(self) -> np.ndarray:
        """The cut over which each action sends to another rank. For none, it is the one past the last."""
        cut = self.stage - (self.kind != F)
        between_ranks = np.append(np.diff(self.placement) != 0, False)
        return np.where(between_ranks[cut] & (self.kind != W), cut, self.stages - 1)

    @functools.cached_property
    def _waves(self) -> tuple[np.ndarray, list[_Wave]]:
        """Each action's place among the waves, with one more for "no action", and the waves."""
        count = len(self.code)
        order = np.argsort(self.tick, kind="stable")
        place = np.append(np.argsort(order), count)
        before = np.arange(count) - 1
        before[self.offsets[:-1]] = -1
        source = np.where(self.rank[self.source] == self.rank, -1, self.source)  # its own rank's order is enough
        awaited, work = place[[before[order], source[order]]], (4 * self.stage + self.kind)[order]
        sent_before = np.append(self._outgoing, self.stages - 1)[before[order]]
        edges = [0, *(np.flatnonzero(np.diff(self.tick[order])) + 1).tolist(), count]
        # Each wave's indices lie together, and have the type that `take` needs. It would copy any others.
        columns = np.stack([*awaited, work, work + 4 * self.stages]).astype(np.intp)
        blocks = ((slice(*span), columns[:, slice(*span)].copy()) for span in itertools.pairwise(edges))
        return place, [_Wave(span, block[:2], block[2:], sent_before[span]) for span, block in blocks]

    @functools.cached_property
    def _last_sends(self) -> np.ndarray:
        """[rank]: its last action that sends, or else its first."""
        sending = np.where(self._outgoing < self.stages - 1, np.arange(len(self.code)), self.offsets[self.rank])
        return np.maximum.reduceat(sending, self.offsets[:-1])

    @property
    def depth(self) -> int:
        return int(self.tick.max())

    def ends(self, durations: np.ndarray, transfers: np.ndarray) -> np.ndarray:
        """When each action ends, as [action, case], from durations [stage, kind, case] and transfers [cut, case].

        Each rank has a lane beside its device, on which its transfers leave one after another. A transfer delays its
        receiver and the lane's next one, and occupies neither device.
        """
        return self._run(durations, transfers)[0][self._waves[0][:-1]]

    def finishes(self, durations: np.ndarray, transfers: np.ndarray) -> np.ndarray:
        """[rank, case]: when its device and its lane are both free, so that a collective can take its turn."""
        (ends, departures, transfers), place, last = self._run(durations, transfers), self._waves[0], self._last_sends
        return np.maximum(ends[place[self.offsets[1:] - 1]], departures[place[last]] + transfers[self._outgoing[last]])

    def _run(self, durations: np.ndarray, transfers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By place, when each action ends and when its transfer starts; and the transfers, with a last one of zero."""
        cases, (place, waves) = durations.shape[-1], self._waves
        transfers = np.concatenate([transfers, np.zeros((1, cases))])
        # A transfer that is shorter than every action that sends is gone before the next is ready.
        backward = I if self.splits_backward else B
        queues = bool((transfers.max(axis=0) > durations[:, [F, backward]].min(axis=(0, 1))).any())
        spans = self._spans(durations, transfers)
        ends = np.zeros((len(place), cases))
        departures = np.zeros_like(ends) if queues else ends
        for span, awaited, work, sent_before in waves:
            earliest = ends.take(awaited, 0)
            if queues:
                earliest[1] = departures.take(awaited[1], 0)
            earliest += spans.take(work, 0)
            own = np.maximum(earliest[0], earliest[1], out=ends[span])
            if queues:
                np.maximum(own, departures.take(awaited[0], 0) + transfers.take(sent_before, 0), out=departures[span])
        return ends, departures, transfers

    def _spans(self, durations: np.ndarray, transfers: np.ndarray) -> np.ndarray:
        """[row, case]: each stage's four kinds of action, and then the same with the transfer of their input."""
        leaving = transfers * np.append(np.diff(self.placement) != 0, False)[:, None]
        incoming = np.zeros(durations.shape)
        incoming[:, F] = np.roll(leaving, 1, axis=0)
        incoming[:, B] = incoming[:, I] = leaving
        return np.concatenate([durations, durations + incoming]).reshape(-1, durations.shape[-1])

    def receives(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The actions of `rank` that need a message, and before which of its actions each receive is posted.

        All ranks post their sends and receives in one order, that of the senders' ticks. So no
        backend can deadlock or mismatch them, and a buffer exists only shortly before it is filled.
        """
        own = self.of(rank)
        takers = own.start + np.flatnonzero(self.source[own] >= 0)
        sent = self._turn(self.source[takers])
        in_turn = np.argsort(sent)
        return takers[in_turn], np.searchsorted(self._turn(own), sent[in_turn], side="right")

    def _turn(self, actions: np.ndarray | slice) -> np.ndarray:
        return self.tick[actions].astype(np.int64) * self.ranks + self.rank[actions]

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
