"""Which runs of ops to compute again during backward, so that their activations need not be held.

A region is a run of ops under a checkpoint. It frees what is made and last read inside it, still holds its inputs,
and costs its forward time again, up to the last op that saves anything.

To choose regions, we say how many seconds a freed byte is worth, and find the set of regions whose freed bytes are
worth the most beyond their time; that is a shortest path over the ops. Where a byte is worth little, only cheap ops
such as activations are recomputed. Where it is worth much, whole blocks are. Each of a few such prices gives one
`RecomputeLevel`, and taking the early regions of one level with the late regions of the one below fills the gaps.
"""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fxcost.planner.chain import Chain, RangeMax, Regions, running_sum

LONGEST = 192  # ops in a region
PRICES = (0.04, 0.12, 0.35, 0.9, 2.5, 1000.0)  # as multiples of the model's forward time for each saved byte
SPLICES = 12  # between two neighbouring prices


class Option(NamedTuple):
    """One way to recompute in a stage."""

    time: float
    freed: float  # of what the stage holds between forward and backward
    relief: float  # of its peak, where one region at a time is alive again
    regions: Regions


NOTHING = Option(0.0, 0.0, 0.0, ())


class RecomputeLevel(NamedTuple):
    """The whole chain at one price, spread over its ops so that any range can be estimated."""

    kept: np.ndarray  # [position], as `Chain.kept`
    peak: RangeMax
    time: np.ndarray  # [kind of device, position]


class Recomputation:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.curve = chain.kept[1:] + chain.working
        self.plain = RecomputeLevel(chain.kept, RangeMax(self.curve), np.zeros(chain.prefix.shape))
        self._options: dict[tuple[int, int, int], list[Option]] = {}

    def time(self, regions: Regions, kind: int) -> float:
        return float(sum(self._times(np.array(start), np.array(stop), kind) for start, stop in regions))

    @cached_property
    def levels(self) -> list[RecomputeLevel]:
        """From no recomputation to the most."""
        chain, levels = self.chain, [self.plain]
        for regions in dict.fromkeys(self._best(0, len(chain), [self._balanced_size], [])[0]):
            if not regions:
                continue
            region = np.full(len(chain), -1)
            freed, time = np.zeros(len(chain)), np.zeros(chain.costs.shape)
            for index, (start, stop) in enumerate(regions):
                region[start:stop] = index
                forward = chain.costs.forward[:, start:stop]
                time[:, start:stop] = forward * self.time(((start, stop),), 0) / (forward[0].sum() or 1.0)
            for each in chain.activations:
                if each.saved and region[each.born] == region[(each.born, *each.reads)[-1]] >= 0:
                    freed[each.born] += each.size
            relief, kept = np.zeros(len(chain) + 1), np.diff(chain.kept) - freed
            for start, stop in regions:
                relief[stop] = self._bytes[0][stop, stop - start]
                kept[start] += freed[start:stop].sum() - relief[stop]
            levels.append(
                RecomputeLevel(running_sum(kept), RangeMax(self.curve - relief.cumsum()[:-1]), running_sum(time, 1))
            )
        return levels

    def options(self, start: int, stop: int, kind: int) -> list[Option]:
        """Ways to recompute in the stage of ops [start, stop), by rising time."""
        if (start, stop, kind) not in self._options:
            saved = self.chain.kept[stop] - self.chain.kept[start]
            found: dict[Regions, None] = {}
            peak = self.curve[start:stop].max() - self.chain.kept[start]
            sizes = [self._balanced_size, *(saved / 2.2**at for at in range(4))]
            # With one micro-batch in flight, early regions can be larger than late ones, so the peak is bounded.
            ratio, count = (1.1, 14) if len(self.chain) <= LONGEST else (1.5, 7)
            peaks = [peak / ratio**at for at in range(1, count + 1)] if stop == len(self.chain) else []
            for by_price in self._best(start, stop, sizes, peaks):
                for light, heavy in itertools.pairwise(dict.fromkeys([(), *by_price])):
                    # The early regions go first: their activations are the ones that wait longest.
                    for count in {-(-len(heavy) * step // SPLICES) for step in range(1, SPLICES + 1)} - {0}:
                        found[heavy[:count] + tuple(r for r in light if r[0] >= heavy[count - 1][1])] = None
            options = {option for regions in found for option in self._priced(start, stop, kind, regions)}
            self._options[start, stop, kind] = [NOTHING, *sorted(options)]
        return self._options[start, stop, kind]

    def every(self, start: int, stop: int, kind: int) -> list[Option]:
        """Each set of regions that free something, with its time alone. Their number is exponential in the ops."""
        firsts, _, allowed = self._candidates(start, stop)
        sets = [[NOTHING]]  # [ops]: the sets that lie within so many
        for at in range(stop - start):
            sets.append(list(sets[at]))
            for first in firsts[at, allowed[at]].tolist():
                last = ((first, start + at + 1),)
                added = self.time(last, kind)
                sets[-1] += [Option(each.time + added, 0, 0, each.regions + last) for each in sets[first - start]]
        return sets[-1]

    def _priced(self, start: int, stop: int, kind: int, regions: Regions) -> list[Option]:
        """With all of `regions`, and with the first few: later ones free memory without lowering the peak."""
        first, last = np.array(regions).T
        net, inner = self._bytes
        freed = np.where(first == start, inner[last, last - first], net[last, last - first])
        relief = np.zeros(stop - start + 1)
        relief[last - start] = freed
        curve = self.curve[start:stop]
        lower = curve.max() - (curve - relief.cumsum()[:-1]).max()
        times, freed = self._times(first, last, kind).cumsum().tolist(), freed.cumsum()
        enough = min(int(np.searchsorted(freed, lower - 0.5)), len(regions) - 1)
        return [
            Option(times[at], float(freed[at]), float(min(lower, freed[at])), regions[: at + 1])
            for at in {max(enough - 1, 0), enough, len(regions) - 1}
        ]

    @cached_property
    def _balanced_size(self) -> float:
        """The size of region at which the inputs of all weigh as much as the inside of one."""
        return 1.5 * float(np.sqrt(self.chain.kept[-1] * self.chain.narrow_cut)) or np.inf

    @cached_property
    def _bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """[stop, length]: what a region frees after paying for its inputs, and before."""
        longest = min(LONGEST, len(self.chain))
        inner, inputs = np.zeros((2, len(self.chain) + 1, longest + 1))

        def add(table: np.ndarray, first: int, last: int, size: int) -> None:
            if last - first < longest:
                table[last + 1, last + 1 - first] += size

        for size, born, reads, saved in self.chain.activations:
            if saved:
                add(inner, born, reads[-1] if reads else born, size)
                continue
            for earlier, read in itertools.pairwise((born, *reads)):
                add(inputs, read, read, size)
                add(inputs, earlier, read, -size)
        for table in (inner, inputs):  # from spans to the regions that contain them
            table.cumsum(axis=1, out=table)
            for length in range(1, longest + 1):
                table[1:, length] += table[:-1, length - 1]
        return inner - inputs, inner

    @cached_property
    def _last_saver(self) -> np.ndarray:
        """[position]: the last op before it that saves, or -1."""
        return np.insert(np.maximum.accumulate(np.where(self.chain.saves, np.arange(len(self.chain)), -1)), 0, -1)

    def _times(self, start: np.ndarray, stop: np.ndarray, kind: int) -> np.ndarray:
        chain, last = self.chain, self._last_saver[stop]
        before = chain.prefix.forward[kind]
        time = before[last] - before[start] + chain.costs.forward[kind, last] * chain.last_replay[last]
        return np.where(last >= start, time, 0.0)

    def _candidates(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[last op, length - 1]: where that region of the stage starts, what it frees, and whether it can help."""
        chain = self.chain
        net, inner = (table[start + 1 : stop + 1, 1 : stop - start + 1] for table in self._bytes)
        ends = np.arange(start + 1, stop + 1)[:, None]
        firsts = ends - np.arange(1, net.shape[1] + 1)
        allowed = firsts >= start
        firsts = np.maximum(firsts, start)
        barriers = running_sum(~chain.replayable)
        allowed &= chain.opens[firsts] & (barriers[ends] == barriers[firsts])
        net = np.where(firsts == start, inner, net)  # a stage holds its inputs anyway
        return firsts, net, allowed & (net > 0)

    def _best(self, start: int, stop: int, sizes: list[float], peaks: list[float]) -> list[list[Regions]]:
        """For each largest size of a region, and each highest peak within one, the best regions at each of PRICES."""
        chain, ends = self.chain, np.arange(start + 1, stop + 1)[:, None]
        firsts, net, allowed = self._candidates(start, stop)
        inner = self._bytes[1][start + 1 : stop + 1, 1 : stop - start + 1]
        # Every region costs a little, so that of equal choices the one with fewer and shorter regions wins.
        unit = (chain.totals.forward[0] or 1.0) / len(chain)
        times = self._times(firsts, ends, 0) + unit * (1e-3 + 1e-6 * (ends - firsts))
        prices = np.tile(PRICES, len(sizes) + len(peaks))[:, None] * unit * len(chain) / (chain.kept[-1] or 1.0)
        caps = np.repeat([*sizes, *[np.inf] * len(peaks)], len(PRICES))[:, None]
        ceilings = np.repeat([*[np.inf] * len(sizes), *peaks], len(PRICES))[:, None] + chain.kept[start]
        heights = self.plain.peak(firsts, np.broadcast_to(ends, firsts.shape))
        gain, freed = np.zeros((2, len(prices), stop - start + 1))
        length: Any = np.zeros(gain.shape, np.int64)
        for at in range(stop - start):
            gain[:, at + 1], freed[:, at + 1] = gain[:, at], freed[:, at]
            if len(tried := np.flatnonzero(allowed[at])):
                fits = (inner[at, tried] <= caps) & (heights[at, tried] - freed[:, at - tried] <= ceilings)
                worth = np.where(fits, gain[:, at - tried] + prices * net[at, tried] - times[at, tried], -np.inf)
                better = np.flatnonzero(worth.max(axis=1) > gain[:, at])
                best = worth[better].argmax(axis=1)
                length[better, at + 1], gain[better, at + 1] = tried[best] + 1, worth[better, best]
                freed[better, at + 1] = freed[better, at - tried[best]] + net[at, tried[best]]
        paths = [_walk_back(row, start) for row in length.tolist()]
        return [paths[at : at + len(PRICES)] for at in range(0, len(paths), len(PRICES))]


def _walk_back(lengths: list[int], start: int) -> Regions:
    regions, at = [], len(lengths) - 1
    while at:
        if lengths[at]:
            regions.append((start + at - lengths[at], start + at))
        at -= lengths[at] or 1
    return tuple(reversed(regions))
