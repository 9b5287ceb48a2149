"""Storages that are alive, by reference count, with the fullest moment of each op."""

import dataclasses
import heapq

from fxcost.records.report import MEMORY_CATEGORIES, LiveTensor, MemoryPoint, MemoryProfile

PARAMS, BUFFERS, OPTIMIZER, GRADS, INPUTS, ACTIVATIONS, TEMPORARIES = range(len(MEMORY_CATEGORIES))
_LARGEST_SHOWN = 10


@dataclasses.dataclass(eq=False, slots=True)
class Live:
    nbytes: int
    size: int  # as the allocator rounds it
    category: int
    label: str
    born: int
    died: int | None = None
    holders: int = 1


class Ledger:
    def __init__(self, unit: int = 1) -> None:
        self.total = 0
        self.points: list[MemoryPoint] = []
        self._unit = unit
        self._by_category = [0] * len(MEMORY_CATEGORIES)
        self._all: list[Live] = []
        self._fullest, self._snapshot = -1, tuple(self._by_category)
        self._peak, self._peak_point, self._peak_clock = -1, 0, 0

    def allocate(self, nbytes: int, category: int, label: str) -> Live:
        """A new storage with one holder."""
        live = Live(nbytes, -(-nbytes // self._unit) * self._unit, category, label, len(self._all))
        self._all.append(live)
        self.total += live.size
        self._by_category[category] += live.size
        if self.total > self._fullest:
            self._fullest, self._snapshot = self.total, tuple(self._by_category)
            if self.total > self._peak:
                self._peak, self._peak_point, self._peak_clock = self.total, len(self.points), len(self._all)
        return live

    @staticmethod
    def hold(live: Live) -> Live:
        live.holders += 1
        return live

    def release(self, live: Live) -> None:
        live.holders -= 1
        if not live.holders:
            live.died = len(self._all)
            self.total -= live.size
            self._by_category[live.category] -= live.size

    def recategorise(self, live: Live, category: int, label: str) -> None:
        self._by_category[live.category] -= live.size
        self._by_category[category] += live.size
        live.category, live.label = category, label

    def mark(self, phase: str, op: int) -> int:
        """End an op, and return the most that was alive during it."""
        if self.total > self._fullest:
            self._fullest, self._snapshot = self.total, tuple(self._by_category)
        self.points.append(MemoryPoint(phase, op, self._snapshot))
        fullest, self._fullest = self._fullest, -1
        return fullest

    @property
    def peak(self) -> int:
        return max(self._peak, 0)

    def profile(self) -> MemoryProfile:
        clock = self._peak_clock
        alive = (live for live in self._all[:clock] if live.died is None or live.died >= clock)
        largest = heapq.nlargest(_LARGEST_SHOWN, alive, key=lambda live: live.size)
        tensors = tuple(LiveTensor(live.label, MEMORY_CATEGORIES[live.category], live.size) for live in largest)
        return MemoryProfile(tuple(self.points), self._peak_point, tensors)
