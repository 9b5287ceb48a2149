"""The ways to recompute in a chain, from little to much, so that its activations need not be held.

Each price for memory in `regions.py` gives one `RecomputeLevel`. Taking the early regions of one level with the late
regions of the one below fills the gaps.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fxcost.planner.chain import LARGE, Chain, Offloaded, RangeMax, Regions
from fxcost.planner.costs import running_sum
from fxcost.planner.regions import LONGEST, PRICES, Freeing, Stretch, replay_times, spans_of

SPLICES = 12  # between two neighbouring prices

Freeings = tuple[Freeing, ...]


class Option(NamedTuple):
    """One way to recompute in a stage, and to offload."""

    time: float
    freed: float  # of what the stage holds between forward and backward
    relief: float  # of its peak, where one region at a time is alive again
    regions: Regions
    offloaded: Offloaded = Offloaded()
    sent: tuple[float, ...] = ()  # about the bytes that each segment sends to the host, which are part of `freed`
    waiting: float = 0.0  # the part of `time` that their copies take


NOTHING = Option(0.0, 0.0, 0.0, ())


class RecomputeLevel(NamedTuple):
    """The whole chain at one price, spread over its ops so that any range can be estimated."""

    kept: np.ndarray  # [position], as `Chain.kept`
    peak: RangeMax
    time: np.ndarray  # [kind of device, position]


class Recomputation:
    """`working` stands in for the chain's own, which takes a simulation to find."""

    def __init__(self, chain: Chain, working: np.ndarray | None = None) -> None:
        self.chain = chain
        self.curve = chain.kept[1:] + (chain.working if working is None else working)
        self.plain = RecomputeLevel(chain.kept, RangeMax(self.curve), np.zeros(chain.forward_before.shape))
        self._options: dict[tuple[int, int, int], list[Option]] = {}
        self.offloadings: dict[Hashable, Any] = {}  # what `Offloading` has worked out from it, for each link

    def time(self, regions: Regions, kind: int) -> float:
        first, last = np.array(regions, np.int64).reshape(-1, 2).T
        return float(replay_times(self.chain, first, last, kind).sum())

    @cached_property
    def levels(self) -> list[RecomputeLevel]:
        """From no recomputation to the most."""
        by_price = [
            each for each in dict.fromkeys(self._best(0, len(self.chain), [self._balanced_size], [])[0]) if each
        ]
        if len(by_price) > 1:  # the largest regions raise the peak where it lies, which is at the end
            by_price.insert(-1, _spliced(by_price[-1], by_price[-2], -(-3 * len(by_price[-1]) // 4)))
        return [self.plain, *map(self._level, dict.fromkeys(by_price))]

    def levels_for(self, recompute: str) -> list[RecomputeLevel]:
        """Those that "auto", "none" or "full" allows."""
        if recompute == "none":
            return [self.plain]
        return self.levels[-1:] if recompute == "full" else self.levels

    def _level(self, regions: Freeings) -> RecomputeLevel:
        chain, (start, stop, net) = self.chain, _columns(regions)
        region = np.searchsorted(start, np.arange(len(chain)), "right") - 1
        region[np.arange(len(chain)) >= stop[region]] = -1
        forward = chain.forward_before[0]
        replayed = replay_times(chain, start, stop, 0) / np.maximum(forward[stop] - forward[start], 1e-30)
        time = chain.costs.forward * np.append(replayed, 0)[region]
        born, last, saved, _ = self._spans.T
        inside = (region[born] == region[last]) & (region[born] >= 0)
        kept = np.diff(chain.kept) - np.bincount(born[inside], saved[inside], len(chain))
        kept[start] += np.bincount(region[born[inside]], saved[inside], len(start)) - net  # each holds its inputs
        relief = np.bincount(stop, net, len(chain) + 1).cumsum()[:-1]
        return RecomputeLevel(running_sum(kept), RangeMax(self.curve - relief), running_sum(time, 1))

    def options(self, start: int, stop: int, kind: int) -> list[Option]:
        """Ways to recompute in the stage of ops [start, stop), by rising time."""
        if (start, stop, kind) not in self._options:
            chain = self.chain
            saved = chain.kept[stop] - chain.kept[start]
            sizes = [self._balanced_size, *(saved / 2.2**at for at in range(4))]
            # With one micro-batch in flight, early regions can be larger than late ones, so the peak is bounded.
            peak = self.curve[start:stop].max() - chain.kept[start]
            ratio, count = (1.1, 14) if len(chain) <= LONGEST else (1.5, 7)
            peaks = [peak / ratio**at for at in range(1, count + 1)] if stop == len(chain) < LARGE else []
            found: dict[Freeings, None] = {}
            for by_price in self._best(start, stop, sizes, peaks):
                for light, heavy in itertools.pairwise(dict.fromkeys([(), *by_price])):
                    for count in {-(-len(heavy) * step // SPLICES) for step in range(1, SPLICES + 1)} - {0}:
                        found[_spliced(heavy, light, count)] = None
            options = {option for regions in found for option in self._priced(start, stop, kind, regions)}
            self._options[start, stop, kind] = [NOTHING, *sorted(options)]
        return self._options[start, stop, kind]

    def every(self, start: int, stop: int, kind: int) -> list[Option]:
        """Each set of regions that free something, with its time alone. Their number is exponential in the ops."""
        stretch = Stretch(self.chain, self._spans, start, stop, opens_stage=True)
        sets = [[NOTHING]]  # [ops]: the sets that lie within so many
        for at in range(stop - start):
            sets.append(list(sets[at]))
            for first in stretch.firsts[at, stretch.allowed[at]].tolist():
                last = ((first, start + at + 1),)
                added = self.time(last, kind)
                sets[-1] += [Option(each.time + added, 0, 0, each.regions + last) for each in sets[first - start]]
        return sets[-1]

    def _priced(self, start: int, stop: int, kind: int, regions: Freeings) -> list[Option]:
        """With all of `regions`, and with the first few: later ones free memory without lowering the peak."""
        first, last, freed = _columns(regions)
        curve = self.curve[start:stop]
        lower = curve.max() - (curve - np.bincount(last - start, freed, stop - start + 1).cumsum()[:-1]).max()
        times, freed = replay_times(self.chain, first, last, kind).cumsum().tolist(), freed.cumsum()
        enough = min(int(np.searchsorted(freed, lower - 0.5)), len(regions) - 1)
        ranges = tuple(zip(first.tolist(), last.tolist(), strict=True))
        return [
            Option(times[at], float(freed[at]), float(min(lower, freed[at])), ranges[: at + 1])
            for at in {max(enough - 1, 0), enough, len(regions) - 1}
        ]

    @cached_property
    def _balanced_size(self) -> float:
        """The size of region at which the inputs of all weigh as much as the inside of one."""
        return 1.5 * float(np.sqrt(self.chain.kept[-1] * self.chain.narrow_cut)) or np.inf

    @cached_property
    def _spans(self) -> np.ndarray:
        return spans_of(self.chain)

    def _best(self, start: int, stop: int, sizes: Sequence[float], peaks: Sequence[float]) -> list[list[Freeings]]:
        """For each of `sizes` and then of `peaks`, the stage's best regions at each price."""
        solved: dict[Hashable, tuple[int, list[list[Freeing]]]] = {}
        paths: list[list[Freeing]] = [[] for _ in range(len(PRICES) * (len(sizes) + len(peaks)))]
        for stretch in self._stretches(start, stop):
            if (form := stretch.form) not in solved:
                ends = np.broadcast_to(stretch.ends, stretch.firsts.shape)
                heights = self.plain.peak(stretch.firsts, ends) - self.chain.kept[start] if peaks else None
                solved[form] = stretch.start, stretch.best(sizes, peaks, heights)
            origin, found = solved[form]
            shift = stretch.start - origin
            for path, own in zip(paths, found, strict=True):
                path += [Freeing(first + shift, last + shift, freed) for first, last, freed in own]
        return [list(map(tuple, paths[at : at + len(PRICES)])) for at in range(0, len(paths), len(PRICES))]

    def _stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        """A large chain's stage is taken a few layers at a time, so that equal stretches are solved once."""
        layers = [at for at in self.chain.layers if start < at < stop] if len(self.chain) >= LARGE else []
        first = start
        for edge, following in itertools.pairwise([*layers, stop]):
            if following - first > LONGEST:
                yield Stretch(self.chain, self._spans, first, edge, opens_stage=first == start)
                first = edge
        yield Stretch(self.chain, self._spans, first, stop, opens_stage=first == start)


def _spliced(heavy: Freeings, light: Freeings, count: int) -> Freeings:
    """So many of `heavy`, and then `light`. The early regions go first, since their activations wait longest."""
    return heavy[:count] + light[bisect.bisect_left(light, (heavy[count - 1].stop,)) :]


def _columns(regions: Freeings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    start, stop, freed = zip(*regions, strict=True)
    return np.array(start), np.array(stop), np.array(freed)
