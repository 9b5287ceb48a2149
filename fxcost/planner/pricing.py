"""The step time and memory of many partitions at once, under one schedule on one set of ranks.

Times are exact but for recomputation. Memory, and so recomputation, is an estimate that steers the
search; `fitting` settles both for the partitions that come out on top.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxcost.planner import chain as column
from fxcost.planner.events import Events
from fxcost.planner.occupancy import FORWARD, HELD, SIZES, StageMemory, fullest_moments, peaks
from fxcost.planner.recomputation import Recomputation, RecomputeLevel
from fxcost.planner.schedules import SPLIT_BACKWARD

SMOOTHING = 0.004  # the share of a step that cuts between blocks are worth, against cuts inside modules
OVERFLOW = 10.0  # how much slower a partition looks for each limit's worth of memory that it lacks


class Cluster(NamedTuple):
    """The ranks of one pipeline. A link is its latency and its seconds for a byte."""

    kinds: tuple[int, ...]  # of device, as the chain's costs number them
    limits: tuple[int, ...]
    replicas: int
    link: Callable[[int, int], tuple[float, float]]
    reduction: tuple[tuple[float, float], ...]  # each rank's sum over replicas, in the same form
    resident: int  # the bytes of the batch, which every rank holds


class Prices(NamedTuple):
    """What each case costs before recomputation. The last axis is the case."""

    costs: np.ndarray  # [stage, column, case]
    rank_costs: np.ndarray  # [rank, column, case], with what a rank's stages share counted once
    transfers: np.ndarray  # [cut, case]
    replica_sum: np.ndarray  # [rank, case]
    tie_sum: np.ndarray  # [case]


class Estimate(NamedTuple):
    time: np.ndarray  # [case]
    recompute: np.ndarray  # [case]: whether it needs any
    overflow: np.ndarray  # [case]: the most that a rank lacks even so, as a share of its limit
    score: np.ndarray  # [case]: what the search minimises


class Pricing:
    def __init__(self, recomputation: Recomputation, cluster: Cluster, events: Events, recompute: str) -> None:
        self.chain, self.recomputation, self.cluster, self.events = recomputation.chain, recomputation, cluster, events
        self.recompute = recompute  # "auto", "none" or "full"
        self.split = events.name in SPLIT_BACKWARD
        self.kinds = np.array(cluster.kinds)[events.placement]
        self.limits = np.array(cluster.limits, float)
        self.bias = np.zeros(events.ranks)  # what exact figures have shown each rank's estimate to miss
        self.repeats = 1 - 1 / events.microbatches  # the share of backwards that add to earlier gradients
        pairs = zip(events.placement[:-1].tolist(), events.placement[1:].tolist(), strict=True)
        self.links = np.array([cluster.link(*pair) for pair in pairs]).reshape(-1, 2)

    @cached_property
    def moments(self) -> np.ndarray:
        return fullest_moments(self.events)

    @cached_property
    def in_flight(self) -> np.ndarray:
        """[stage]: the most micro-batches that it holds."""
        moments = self.moments.reshape(self.events.ranks, self.moments.shape[1], -1, SIZES)
        counts = np.empty(self.events.stages)
        counts[self.events.stages_of] = (moments[..., HELD] + moments[..., FORWARD]).max(axis=1)
        return counts

    @property
    def rungs(self) -> list[RecomputeLevel]:
        if self.recompute == "none":
            return [self.recomputation.plain]
        return self.recomputation.ladder[-1:] if self.recompute == "full" else self.recomputation.ladder

    def transfer(self, cut: int | np.ndarray, position: np.ndarray) -> np.ndarray:
        size = self.chain.crossing[position]
        return (self.links[cut, 0] + size * self.links[cut, 1]) * (size > 0)

    def prices(self, cuts: np.ndarray) -> Prices:
        """`cuts` is [edge, case]: each stage's start, and then the end."""
        chain, events, kinds = self.chain, self.events, self.kinds[:, None]
        own = chain.prefix[kinds, cuts[1:]] - chain.prefix[kinds, cuts[:-1]]
        used = np.diff(chain.uses[cuts], axis=0) > 0
        held = used[events.stages_of].any(axis=1)
        costs = own + used @ chain.shared_costs[self.kinds]
        rank_costs = own[events.stages_of].sum(axis=1) + held @ chain.shared_costs[list(self.cluster.kinds)]
        grads, holders = chain.shared_costs[0, :, column.GRADS], held.sum(axis=0)
        latency, pace = self.cluster.link(0, events.ranks - 1)
        ties = (2 * (holders - 1) * (latency + grads / holders * pace) * (grads > 0)).sum(axis=1)
        latency, pace = np.array(self.cluster.reduction).T[..., None]
        replicas = latency + rank_costs[..., column.GRADS] * pace
        transfers = self.transfer(np.arange(events.stages - 1)[:, None], cuts[1:-1])
        return Prices(costs.transpose(0, 2, 1), rank_costs.transpose(0, 2, 1), transfers, replicas, ties)

    def durations(self, prices: Prices, replay: np.ndarray) -> np.ndarray:
        """[stage, kind of action, case], with `replay` [stage, case] seconds of recomputation."""
        costs = prices.costs.transpose(1, 0, 2)
        backward = costs[column.BACKWARD] + self.repeats * costs[column.ACCUMULATE] + replay
        weight = np.clip(costs[column.WEIGHT] + self.repeats * costs[column.LATE_ACCUMULATE], 0, backward)
        return np.stack([costs[column.FORWARD], backward, backward - weight, weight], axis=1)

    def step_times(self, prices: Prices, replay: np.ndarray) -> np.ndarray:
        """Ranks sum their gradients as they finish, meet to share the loss, and step the optimizer."""
        ends = self.events.ends(self.durations(prices, replay), prices.transfers, self.events.offsets[1:] - 1)
        optimizer = prices.rank_costs[:, column.OPTIMIZER].max(axis=0)
        return (ends + prices.replica_sum).max(axis=0) + prices.tie_sum + optimizer

    def activations(self, rung: RecomputeLevel, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What ops [start, stop) hold for one micro-batch, and their peak."""
        chain, plain = self.chain, self.recomputation.plain
        held = np.maximum(rung.kept[stop] - rung.kept[start], 0) + chain.crossing[start] + chain.unsaved[stop]
        peak = plain.peak(start, stop) - plain.kept[start]
        if rung is not plain:
            peak = np.minimum(peak, rung.peak(start, stop) - rung.kept[start])
        return held, np.maximum(held, peak + chain.crossing[start] + chain.unsaved[stop]) + chain.returning[stop]

    def rank_peaks(self, prices: Prices, sizes: np.ndarray, scratch: np.ndarray) -> np.ndarray:
        """[rank, case] from the stages' sizes [stage, field of StageMemory, case]."""
        costs, stages_of = prices.rank_costs, self.events.stages_of
        twice = prices.costs[:, column.GRADS][stages_of].sum(axis=1) - costs[:, column.GRADS]
        running = peaks(self.moments, sizes[stages_of]) - twice
        return self.cluster.resident + costs[:, column.STATE] + np.maximum(running, costs[:, column.GRADS] + scratch)

    def estimated_peaks(self, cuts: np.ndarray, prices: Prices, rung: RecomputeLevel) -> np.ndarray:
        chain, costs, start, stop = self.chain, prices.costs, cuts[:-1], cuts[1:]
        held, peak = (size + costs[:, column.COPIES] for size in self.activations(rung, start, stop))
        grads, deferred = costs[:, column.GRADS], costs[:, column.DEFERRED] * self.split
        half = np.maximum(peak, deferred + chain.crossing[start] + chain.returning[start] + chain.returning[stop])
        sizes = StageMemory(
            *(held, deferred, chain.crossing[start], chain.returning[stop], chain.returning[start], 0 * grads, grads),
            *(peak, np.maximum(peak, grads), peak, half, half, np.maximum(deferred, grads), deferred),
        )
        return self.rank_peaks(prices, np.stack(sizes, axis=1), prices.rank_costs[:, column.SCRATCH])

    def estimate(self, cuts: np.ndarray) -> Estimate:
        prices, rank = self.prices(cuts), self.events.placement
        limits, kinds = self.limits[:, None], self.kinds[:, None]

        def at(rung: RecomputeLevel) -> tuple[np.ndarray, np.ndarray]:
            over = self.estimated_peaks(cuts, prices, rung) + self.bias[:, None] - limits
            return over[rank], rung.time[kinds, cuts[1:]] - rung.time[kinds, cuts[:-1]]

        over, replay = self.climb(at)
        time = self.step_times(prices, replay)
        overflow = np.maximum(over / limits[rank], 0).max(axis=0)
        return Estimate(time, replay.sum(axis=0) > 0, overflow, time * self.smoothing(cuts) * (1 + OVERFLOW * overflow))

    def climb(self, at: Callable[[RecomputeLevel], tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """The (excess, time) at the point of the ladder where the excess that `at` gives is gone, or least."""
        over, time = at(self.rungs[0] if self.recompute == "full" else self.recomputation.plain)
        for rung in self.rungs[1:] if (over > 0).any() else ():
            lower, longer = at(rung)
            part = np.where((over > 0) & (lower < over), np.minimum(over / np.maximum(over - lower, 1e-9), 1), 0)
            over, time = np.where(part < 1, np.where(part > 0, 0, over), lower), time + part * (longer - time)
            if not (over > 0).any():
                break
        return over, time

    def smoothing(self, cuts: np.ndarray) -> np.ndarray:
        return 1 + SMOOTHING * self.chain.roughness[cuts[1:-1]].sum(axis=0) / max(len(cuts) - 2, 1)
