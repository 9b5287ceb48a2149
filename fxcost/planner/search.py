"""The search over micro-batches, schedules, stages and cuts: best first, so that most are never priced.

A line of inquiry is a generator. It yields ever firmer lower bounds on its step time, each costing
more than the last, and at the end its layouts. Only the line with the lowest bound is advanced.
"""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fxcost.planner import chain as column
from fxcost.planner import partition
from fxcost.planner.chain import Chain
from fxcost.planner.events import MAX_ACTIONS, Events
from fxcost.planner.fitting import Layout, settle
from fxcost.planner.pricing import Cluster, Pricing
from fxcost.planner.recomputation import Recomputation
from fxcost.planner.schedules import LOOPED, SPLIT_BACKWARD, allows

# Simplest first, which is how ties are settled.
PREFERENCE = ("1f1b", "gpipe", "zb-h1", "interleaved", "looped-bfs", "zbv", "interleaved-zb", "dualpipev")
POLISH_GAIN = 0.04  # the most that moving cuts is expected to gain over the first balance
DOUBT = 0.15  # the overflow of an estimate beyond which exact memory is not looked at
EXACT_WORK = 12_000  # ops × partitions that are settled beyond the best estimate, where all were enumerated

Line = Iterator["float | Layout | Line"]


class Shape(NamedTuple):
    """One way to share out the batch."""

    cluster: Cluster
    microbatches: int
    size: int  # of a micro-batch


@dataclass
class Request:
    shapes: Sequence[Shape]
    chain: Callable[[int], Chain | None]  # for a size of micro-batch; None where the model refuses it
    schedule: str | None = None
    stages_per_rank: int | None = None
    split: str | Callable[[Chain], Sequence[int]] = "auto"
    recompute: str = "auto"
    runners_up: int = 3
    any_will_do: bool = False  # stop at the first layout that fits
    progress: Callable[[float], None] = lambda done: None


@dataclass
class Outcome:
    layouts: list[Layout] = field(default_factory=list)  # that fit, the best first
    nearest: Layout | None = None  # where none does


def search(request: Request) -> Outcome:
    return _Search(request).run()


def baselines(layout: Layout) -> list[Layout]:
    """Equal blocks and equal parameters, where they exist, with all else as in `layout`."""
    rules = _cuts_by_rule(layout.pricing.chain, layout.pricing.events.stages)
    return [settle(layout.pricing, cuts, name) for name, cuts in rules.items()]


def _cuts_by_rule(chain: Chain, stages: int) -> dict[str, np.ndarray]:
    found = {"blocks": partition.equal_blocks(chain, stages), "params": partition.equal_parameters(chain, stages)}
    return {name: cuts for name, cuts in found.items() if cuts is not None}


class _Search:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.models: dict[int, Recomputation | None] = {}
        self.best = np.inf
        self.misses: list[tuple[float, int, Callable[[], Layout]]] = []  # by the share of a limit that is lacking
        self.cuts_by_rule = functools.cache(_cuts_by_rule)

    def run(self) -> Outcome:
        ticket = itertools.count()
        shapes = sorted(self.request.shapes, key=lambda shape: shape.size)
        queue: list[tuple[float, int, Layout | Line]] = [(0.0, next(ticket), self._shape(shape)) for shape in shapes]
        found: dict[Pricing, Layout] = {}
        while queue and len(found) <= self.request.runners_up:
            bound, number, item = heapq.heappop(queue)
            if isinstance(item, Layout):
                self.best = min(self.best, bound)
                found.setdefault(item.pricing, item)
                continue
            if bound > 1.5 * self.best:
                break
            for result in item:
                if isinstance(result, float):
                    heapq.heappush(queue, (max(bound, result), number, item))
                    break
                if not isinstance(result, Layout):
                    heapq.heappush(queue, (bound, next(ticket), result))
                elif result.shortfall <= 0 and self.request.any_will_do:
                    return Outcome([result])
                elif result.shortfall <= 0:
                    heapq.heappush(queue, (float(f"{result.score:.9g}"), number, result))
                else:
                    self._missed(result.shortfall / max(result.pricing.cluster.limits), lambda kept=result: kept)  # type: ignore[misc]
            self.request.progress(1 - sum(entry[0] < self.best for entry in queue) / max(next(ticket), 1))
        if found:
            return Outcome(sorted(found.values(), key=lambda layout: float(f"{layout.score:.9g}")))
        near = sorted((make() for _, _, make in sorted(self.misses)[:3]), key=lambda layout: layout.shortfall)
        if near and near[0].shortfall <= 0:
            return Outcome(near[:1])
        return Outcome(nearest=near[0] if near else None)

    def _missed(self, share: float, make: Callable[[], Layout]) -> None:
        self.misses.append((share, len(self.misses), make))

    def _model(self, size: int) -> Recomputation | None:
        if size not in self.models:
            chain = self.request.chain(size)
            self.models[size] = Recomputation(chain) if chain is not None else None
        return self.models[size]

    def _variants(self, shape: Shape) -> Iterator[tuple[str, int]]:
        request, ranks = self.request, len(shape.cluster.kinds)
        counts: Sequence[int] = (1,) if ranks == 1 and not request.schedule else (1, 2, 3, 4)
        if request.stages_per_rank:
            counts = (request.stages_per_rank,)
        elif callable(request.split) and (known := [model for model in self.models.values() if model]):
            counts = ((len(request.split(known[0].chain)) + 1) // ranks or 1,)
        for name, count in itertools.product([request.schedule] if request.schedule else PREFERENCE, counts):
            # A looped schedule with one stage a rank is one of the plain ones, so it is there only on request.
            plain = count == 1 and name in LOOPED and not (request.schedule and len(counts) == 1)
            if allows(name, count) and not plain and (request.schedule or ranks * count > 1 or name == "1f1b"):
                yield name, count

    def _shape(self, shape: Shape) -> Line:
        """Tracing a size is the dearest move, so other sizes bound it first.

        A micro-batch takes no less time than a smaller one, and no less for each sample than a larger one.
        """
        variants = list(self._variants(shape))
        largest = max(each.size for each in self.request.shapes)
        if self.models and shape.size not in self.models:
            self._model(largest)
        known = -1
        while shape.size not in self.models and known < len(self.models):
            known = len(self.models)
            floors = [m.chain.totals * min(shape.size / size, 1) for size, m in self.models.items() if m]
            if floors:
                yield min((_floor(np.max(floors, axis=0), shape, *variant) for variant in variants), default=0.0)
        if np.isfinite(self.best) and shape.size not in self.models:
            return  # not worth a trace for the sake of a runner-up
        if model := self._model(shape.size):
            for name, count in self._variants(shape):
                if 3 * len(shape.cluster.kinds) * count * shape.microbatches <= MAX_ACTIONS:
                    yield self._variant(model, shape, name, count)

    def _variant(self, model: Recomputation, shape: Shape, name: str, count: int) -> Line:
        chain, split, ranks = model.chain, self.request.split, len(shape.cluster.kinds)
        stages = ranks * count
        positions = chain.distinct if len(chain.distinct) >= stages else chain.valid
        if split == "whole-blocks":
            positions = np.intersect1d(chain.valid, chain.blocks[1:]).astype(np.int64)
        if callable(split):
            given = partition.edges(chain, split(chain))
            fixed = {"given": given} if len(given) == stages + 1 else {}
        else:
            rules = self.cuts_by_rule(chain, stages) if len(positions) >= stages - 1 else {}
            wanted = {"auto": ("blocks", "params"), "whole-blocks": ("blocks",)}.get(split, (split,))
            fixed = {rule: cuts for rule, cuts in rules.items() if rule in wanted}
        searching = split in ("auto", "whole-blocks") and len(positions) >= stages - 1
        if not (fixed or searching):
            return
        weights = chain.totals[0, column.STATE] + chain.totals[0, column.GRADS]
        if weights > sum(shape.cluster.limits) and self.misses:
            return  # nothing can fit, and one try is enough to tell by how much
        yield _floor(chain.totals, shape, name, count)
        if weights > sum(shape.cluster.limits) and self.misses:
            return
        events = Events(name, ranks, count, shape.microbatches)
        pricing = Pricing(model, shape.cluster, events, self.request.recompute)
        for rule, cuts in fixed.items():
            yield self._fixed(pricing, cuts, rule)
        if searching:
            every = partition.every_partition(pricing, chain.valid if split == "auto" else positions)
            every = partition.every_partition(pricing, positions) if every is None else every
            if every is None:
                yield from self._balanced(pricing, positions, list(fixed.values()), str(split))
            else:
                yield from self._enumerated(pricing, every, str(split))

    def _fixed(self, pricing: Pricing, cuts: np.ndarray, split: str) -> Line:
        plain = _without_recomputation(pricing, cuts)[0]
        yield float(plain)
        estimate = pricing.estimate(cuts)
        if estimate.overflow[0] > DOUBT and len(pricing.chain) * 20 > EXACT_WORK:
            self._missed(estimate.overflow[0], lambda: settle(pricing, cuts, split))
            return
        if len(pricing.chain) * 20 > EXACT_WORK:
            yield float(plain + estimate.time[0]) / 2
        yield settle(pricing, cuts, split)

    def _enumerated(self, pricing: Pricing, every: np.ndarray, split: str) -> Line:
        """The best estimates first, then whatever else could win if it needed no recomputation."""
        floors = _without_recomputation(pricing, every) * (pricing.smoothing(every) if split == "auto" else 1)
        yield float(floors.min())
        estimate = pricing.estimate(every)
        order = np.lexsort((floors, estimate.score))
        tries, best = max(EXACT_WORK // len(pricing.chain), 3), np.inf
        if estimate.overflow.min() > (DOUBT if tries < 20 else 1.0):
            self._missed(
                estimate.overflow.min(), lambda: settle(pricing, every[:, [estimate.overflow.argmin()]], split)
            )
            return
        for case in order.tolist():
            if floors[case] < min(best, self.best * 1.5):
                layout = settle(pricing, every[:, [case]], split)
                best = min(best, layout.score if layout.shortfall <= 0 else np.inf)
                yield layout
                if not (tries := tries - 1):
                    return

    def _balanced(self, pricing: Pricing, positions: np.ndarray, seeds: list[np.ndarray], split: str) -> Line:
        for attempt in range(3):
            if not attempt:
                seeds = [*seeds, partition.balance(pricing, positions, thorough=False)]
                first = pricing.estimate(np.hstack(seeds))
                gain = POLISH_GAIN * (2 if first.recompute.any() or pricing.events.stages > pricing.events.ranks else 1)
                yield float(first.time[first.score.argmin()] * (1 - gain + min(first.overflow.min(), 1)))
                if first.overflow.min() > 4 * DOUBT:
                    cuts = np.hstack(seeds)[:, [first.overflow.argmin()]]
                    self._missed(first.overflow.min(), functools.partial(settle, pricing, cuts, split))
                    return
            seeds = [*seeds, partition.balance(pricing, positions, thorough=True)]
            cuts = partition.polish(pricing, positions, np.hstack(seeds))
            estimate = pricing.estimate(cuts)
            if estimate.overflow[0] > DOUBT:
                self._missed(estimate.overflow[0], functools.partial(settle, pricing, cuts, split))
                return
            yield float(estimate.time[0]) * (0.98 if estimate.recompute[0] else 1)
            layout = settle(pricing, cuts, split)
            yield layout
            if layout.shortfall <= 0 and layout.step_time <= 1.005 * estimate.time[0] and not estimate.overflow[0]:
                return
            _correct(pricing, layout)
            seeds = [cuts]


def _correct(pricing: Pricing, layout: Layout) -> None:
    """Shift each rank's estimate of memory so that it gives this layout's exact peak at its recomputation."""
    cuts, events = np.array(layout.cuts)[:, None], pricing.events
    spent = layout.replay[events.stages_of, 0].sum(axis=1)
    times = [np.diff(rung.time[0, cuts[:, 0]])[events.stages_of].sum(axis=1) for rung in pricing.rungs]
    guesses = [pricing.estimated_peaks(cuts, layout.prices, rung)[:, 0] for rung in pricing.rungs]
    for rank, peak in enumerate(layout.peaks):
        at = np.maximum.accumulate([time[rank] for time in times])
        own = np.minimum.accumulate([guess[rank] for guess in guesses])
        over = peak > pricing.limits[rank]
        pricing.bias[rank] = peak - (own[-1] if over else np.interp(spent[rank], at, own)) + over * 0.005 * peak


def _without_recomputation(pricing: Pricing, cuts: np.ndarray) -> np.ndarray:
    return pricing.step_times(pricing.prices(cuts), np.zeros(cuts[1:].shape))


def _floor(totals: np.ndarray, shape: Shape, name: str, stages_per_rank: int) -> float:
    """A step time that no partition is expected to beat: even loads, and most of the bubble of equal stages."""
    own = totals[list(shape.cluster.kinds)]
    forward, whole = own[:, column.FORWARD], own[:, column.FORWARD] + own[:, column.BACKWARD]
    weight = own[:, column.WEIGHT] * (name in SPLIT_BACKWARD)
    repeats = shape.microbatches * whole + (shape.microbatches - 1) * own[:, column.ACCUMULATE]
    busy = 1 / (1 / np.maximum(repeats, 1e-30)).sum()
    idle = np.maximum(whole - 2 * weight, forward).min() * (len(own) - 1) / len(own) / stages_per_rank
    # With about as few micro-batches as ranks, unequal stages can hide more of the bubble.
    trust = 0.8 * shape.microbatches / (shape.microbatches + len(own))
    step = max(busy + trust * idle, (whole - weight).min())
    return float(step + own[:, column.OPTIMIZER].min() / len(own))
