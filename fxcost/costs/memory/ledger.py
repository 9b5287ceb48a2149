"""Storages that are alive, by reference count, with the fullest moment of each op."""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence

from fxcost.records.lifetimes import Moment, StorageLifetime
from fxcost.records.report import MEMORY_CATEGORIES, LiveTensor, MemoryPoint, MemoryProfile

PARAMS, BUFFERS, OPTIMIZER, GRADS, INPUTS, ACTIVATIONS, TEMPORARIES = range(len(MEMORY_CATEGORIES))
_LARGEST_SHOWN = 10


@dataclasses.dataclass(eq=False, slots=True)
class Live:
    nbytes: int
    size: int  # as the allocator rounds it
    category: int
    label: str
    born: int  # how many allocations came before it
    first_point: int
    last_point: int | None = None
    died: int | None = None
    holders: int = 1


class Ledger:
    def __init__(self, unit: int = 1) -> None:
        self.total = 0
        self._points: list[tuple[str, int, tuple[int, ...]]] = []  # the fields of each `MemoryPoint`
        self._unit, self._in_op = unit, False
        self._by_category = [0] * len(MEMORY_CATEGORIES)
        self._all: list[Live] = []
        self._fullest, self._snapshot = -1, tuple(self._by_category)
        self._peak, self._peak_point, self._peak_clock = -1, 0, 0

    def allocate(self, nbytes: int, category: int, label: str) -> Live:
        """A new storage with one holder."""
        size = -(-nbytes // self._unit) * self._unit
        live = Live(nbytes, size, category, label, len(self._all), len(self._points))
        self._all.append(live)
        self.total += live.size
        self._by_category[category] += live.size
        if self.total > self._fullest:
            self._fullest, self._snapshot = self.total, tuple(self._by_category)
            if self.total > self._peak:
                self._peak, self._peak_point, self._peak_clock = self.total, len(self._points), len(self._all)
        return live

    @staticmethod
    def hold(live: Live) -> Live:
        live.holders += 1
        return live

    def release(self, live: Live) -> None:
        live.holders -= 1
        if not live.holders:
            live.died = len(self._all)
            live.last_point = len(self._points) if self._in_op else len(self._points) - 1
            self.total -= live.size
            self._by_category[live.category] -= live.size

    def recategorise(self, live: Live, category: int, label: str) -> None:
        self._by_category[live.category] -= live.size
        self._by_category[category] += live.size
        live.category, live.label = category, label

    def begin(self) -> None:
        """Start an op. What is released from here on was alive during it."""
        self._in_op = True

    def mark(self, phase: str, op: int) -> int:
        """End an op, and return the most that was alive during it."""
        if self.total > self._fullest:
            self._fullest, self._snapshot = self.total, tuple(self._by_category)
        self._points.append((phase, op, self._snapshot))
        fullest, self._fullest, self._in_op = self._fullest, -1, False
        return fullest

    @property
    def peak(self) -> int:
        return max(self._peak, 0)

    def lifetimes(self, nodes: Sequence[str]) -> tuple[StorageLifetime, ...]:
        """`nodes` has the name of the node that runs each op."""
        moments = [Moment(at, phase, nodes[op] if op >= 0 else "") for at, (phase, op, _) in enumerate(self._points)]
        end = len(moments) - 1

        def lifetime(live: Live) -> StorageLifetime:
            first = min(live.first_point, end)
            last = end if live.last_point is None else min(max(live.last_point, first), end)
            return StorageLifetime(
                live.size, MEMORY_CATEGORIES[live.category], live.label, moments[first], moments[last]
            )

        return tuple(lifetime(live) for live in self._all if live.size)

    def profile(self) -> MemoryProfile:
        clock = self._peak_clock
        alive = (live for live in self._all[:clock] if live.died is None or live.died >= clock)
        largest = heapq.nlargest(_LARGEST_SHOWN, alive, key=lambda live: live.size)
        tensors = tuple(LiveTensor(live.label, MEMORY_CATEGORIES[live.category], live.size) for live in largest)
        return MemoryProfile(tuple(itertools.starmap(MemoryPoint, self._points)), self._peak_point, tensors)
