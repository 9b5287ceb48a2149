"""The step time and memory of many partitions at once, under one schedule on one set of ranks.

Times are exact but for recomputation. Memory, and so recomputation, is an estimate that steers the
search; `fitting` settles both for the partitions that come out on top.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxcost.planner.chain import Weights
from fxcost.planner.costs import Costs, running_sum
from fxcost.planner.events import Events
from fxcost.planner.hosts import Hosts
from fxcost.planner.occupancy import StageMemory, fullest_moments, most_in_flight, peaks
from fxcost.planner.offloading import HostLink, Offloading
from fxcost.planner.recomputation import Recomputation, RecomputeLevel
from fxcost.planner.replicas import Replicas
from fxcost.records.layout import Layout
from fxcost.records.schedule import B, F
from fxcost.records.summing import needs_wide_sums

SMOOTHING = 0.004  # the share of a step that cuts between blocks are worth, against cuts inside modules
OVERFLOW = 10.0  # how much slower a partition looks for each limit's worth of memory that it lacks


class Cluster(NamedTuple):
    """The ranks of one pipeline. A link is its latency and its seconds for a byte."""

    layout: Layout
    kinds: tuple[int, ...]  # of device, as the chain's costs number them
    limits: tuple[int, ...]
    action_times: tuple[float, ...]  # each rank's seconds in the runtime itself, for each action
    link: Callable[[int, int], tuple[float, float]]
    replicas: Callable[[Weights], Replicas]
    tie: Callable[[int, int], float]  # the further seconds to sum a gradient of these bytes that so many ranks hold
    among_all: Callable[[int], float]  # the seconds to sum these bytes over all processes
    resident: int  # the bytes of the batch, which every rank holds
    hosts: Hosts | None = None  # where anything is offloaded
    host_link: HostLink | None = None  # the slowest, where activations are


class Prices(NamedTuple):
    """What each case costs before recomputation. The last axis is the case."""

    costs: Costs  # [stage, case]
    rank_costs: Costs  # [rank, case], with what a rank's stages share counted once
    transfers: np.ndarray  # [cut, case]
    replica_sum: np.ndarray  # [rank, case]: as `Replicas.once_a_step`
    tie_sum: np.ndarray  # [case]


class Estimate(NamedTuple):
    time: np.ndarray  # [case]
    replay: np.ndarray  # [stage, case]: the seconds of recomputation
    excess: np.ndarray  # [stage, case]: the bytes by which its rank is then over the limit, or under it
    overflow: np.ndarray  # [case]: the most that a rank lacks even so, as a share of its limit
    score: np.ndarray  # [case]: what the search minimises


class Pricing:
    def __init__(self, recomputation: Recomputation, cluster: Cluster, events: Events, recompute: str) -> None:
        self.recomputation, self.cluster, self.events = recomputation, cluster, events
        self.wide_sums = needs_wide_sums(events.microbatches, cluster.layout.dense_mesh.replicas)
        self.chain = recomputation.chain.with_wide_sums if self.wide_sums else recomputation.chain
        self.recompute = recompute  # "auto", "none" or "full"
        self.offloading = cluster.host_link and Offloading.of(recomputation, cluster.host_link)
        self.split = events.splits_backward
        self.kinds = np.array(cluster.kinds)[events.placement]
        self.limits = np.array(cluster.limits, float)
        self.bias = np.zeros(events.ranks)  # what exact figures have shown each rank's estimate to miss
        self.repeats = 1 - 1 / events.microbatches  # the share of backwards that add to earlier gradients
        pairs = zip(events.placement[:-1].tolist(), events.placement[1:].tolist(), strict=True)
        self.links = np.array([cluster.link(*pair) for pair in pairs]).reshape(-1, 2)
        self.replicas = cluster.replicas(self.chain.weights)
        self.stage_replicas = self.replicas.at(events.placement[:, None])
        self._rank_replicas = self.replicas.at(np.arange(events.ranks)[:, None])
        self.action_times = np.array(cluster.action_times)[events.placement, None]

    @property
    def choice(self) -> tuple[Layout, str, int, int]:
        """What a user would pin to get it."""
        return self.cluster.layout, self.events.schedule.name, self.events.stages, self.events.microbatches

    @cached_property
    def ties(self) -> np.ndarray:
        """[tied, how many ranks hold it]: the seconds that its sum takes beyond that over replicas."""
        tied, ranks = self.chain.ranges.tied, self.events.ranks
        ties = np.zeros((len(tied), ranks + 1))
        for at, (users, costs) in enumerate(tied):
            for holders in range(2, min(len(users), ranks) + 1) if costs.grads[0] else ():
                ties[at, holders] = max(self.cluster.tie(int(costs.grads[0]), holders), 0.0)
        return ties

    @cached_property
    def ties_of_neighbours(self) -> np.ndarray:
        """The same for the weights in each entry of `Ranges.again`, which two ranks hold."""
        sizes, entries = np.unique(self.chain.ranges.again.grads[0], return_inverse=True)
        is_shared = self.events.ranks > 1
        seconds = [max(self.cluster.tie(int(size), 2), 0.0) if size and is_shared else 0.0 for size in sizes]
        return np.array(seconds)[entries]

    @cached_property
    def moments(self) -> np.ndarray:
        return fullest_moments(self.events)

    @cached_property
    def in_flight(self) -> np.ndarray:
        """[stage]: the most micro-batches that it holds."""
        return most_in_flight(self.events)

    @cached_property
    def levels(self) -> list[RecomputeLevel]:
        if not (self.offloading and self.cluster.hosts):
            return self.recomputation.levels_for(self.recompute)
        events, replicas = self.events, self.replicas
        has_grads = replicas.sharding.regathers and events.microbatches > 1  # beside the next activations
        state = (replicas.host_state if has_grads else replicas.lasting_on_host)(self.chain.totals[0])
        rooms = self.cluster.hosts.rooms - state / events.ranks
        waiting = self.in_flight[events.stages_of].mean(axis=1)
        return self.offloading.levels(self.recompute, float((rooms / waiting).sum()), events.stages)

    def transfer(self, cut: int | np.ndarray, position: np.ndarray) -> np.ndarray:
        size = self.chain.crossing[position]
        return (self.links[cut, 0] + size * self.links[cut, 1]) * (size > 0)

    def prices(self, cuts: np.ndarray) -> Prices:
        """`cuts` is [edge, case]: each stage's start, and then the end."""
        ranges, events = self.chain.ranges, self.events
        kinds, again = self.kinds[:, None], ranges.made_again(cuts[:-1], cuts[1:])
        own = ranges.prefix.take(kinds, cuts[1:]) - ranges.prefix.take(kinds, cuts[:-1])
        costs = own + ranges.again.take(kinds, again)
        again[1:][np.diff(events.placement) == 0] = 0  # its rank has them from the stage before
        rank_costs = (own + ranges.again.take(kinds, again)).grouped(events.stages_of)
        used = np.diff(ranges.uses[cuts], axis=0) > 0
        held = used[events.stages_of].any(axis=1)
        if ranges.tied:
            costs.table += used @ ranges.tied_costs.table[self.kinds]
            rank_costs.table += held @ ranges.tied_costs.table[list(self.cluster.kinds)]
        ties = self.ties[np.arange(len(ranges.tied)), held.sum(axis=0)].sum(axis=1)
        ties += self.ties_of_neighbours[again].sum(axis=0)
        replicas = self._rank_replicas.once_a_step(rank_costs)
        transfers = self.transfer(np.arange(events.stages - 1)[:, None], cuts[1:-1])
        return Prices(costs=costs, rank_costs=rank_costs, transfers=transfers, replica_sum=replicas, tie_sum=ties)

    def durations(self, prices: Prices, replay: np.ndarray) -> np.ndarray:
        """[stage, kind of action, case], with `replay` [stage, case] seconds of recomputation."""
        costs, replicas = prices.costs, self.stage_replicas
        adding, late = (
            self.repeats * replicas.accumulation(costs, own) for own in (costs.accumulate, costs.late_accumulate)
        )
        forward, backward = (
            replicas.forward(costs, costs.forward),
            replicas.backward(costs, costs.backward + adding + replay),
        )
        weight = np.clip(costs.weight + late, 0, backward)
        inputs = backward - weight + self.action_times
        if self.split:  # the weight half is an action of its own
            weight = weight + self.action_times
        return np.stack([forward + self.action_times, inputs + weight, inputs, weight], axis=1)

    def step_times(self, prices: Prices, replay: np.ndarray) -> np.ndarray:
        """Ranks sum their gradients as they finish, meet to share the loss, and step the optimizer."""
        ends = self.events.finishes(self.durations(prices, replay), prices.transfers)
        optimizer = self.optimizer_times(prices).max(axis=0)
        return (ends + prices.replica_sum).max(axis=0) + prices.tie_sum + optimizer + self.meeting_times(prices)

    def busiest(self, cuts: np.ndarray) -> np.ndarray:
        """[case]: the least that a step takes, by the work of one rank and the way of a micro-batch up to it."""
        durations, stages = self.durations(self.prices(cuts), np.zeros(1)), self.events.stages_of
        waiting = running_sum(durations[:, F])[stages[:, 0]]
        return (waiting + self.events.microbatches * durations[:, [F, B]].sum(axis=1)[stages].sum(axis=1)).max(axis=0)

    def optimizer_times(self, prices: Prices) -> np.ndarray:
        """[rank, case]."""
        return self._rank_replicas.stepping(prices.rank_costs)

    def meeting_times(self, prices: Prices) -> np.ndarray:
        """[case]: what runs on the whole batch, with the first pass that leads up to it."""
        meeting = self.chain.meeting
        times = np.full(prices.tie_sum.shape, meeting.time + self.cluster.among_all(meeting.exchanged))
        if meeting.first_pass:
            durations = self.durations(prices, np.zeros(1))
            durations[:, F + 1 :] = 0
            ends = self.events.finishes(durations, prices.transfers)
            times += (ends + self._rank_replicas.before_a_pass(prices.rank_costs)).max(axis=0)
        return times

    def meeting_peaks(self, prices: Prices) -> np.ndarray:
        """[rank, case]: beside its state. After the schedule, a rank has its gradients too."""
        meeting, costs = self.chain.meeting, prices.rank_costs
        return meeting.peak + (0 if meeting.first_pass else 1) * costs.grads * self.replicas.on_device(costs)

    def activations(self, start: np.ndarray, stop: np.ndarray) -> Callable[[RecomputeLevel], tuple[np.ndarray, ...]]:
        """For a level of recomputation, what ops [start, stop) hold for one micro-batch, and their peak."""
        chain, plain, ranges = self.chain, self.recomputation.plain, self.recomputation.plain.peak.ranges(start, stop)
        edges, highest = chain.crossing[start] + chain.unsaved[stop], plain.peak.of(ranges) - plain.kept[start]

        def at(level: RecomputeLevel) -> tuple[np.ndarray, np.ndarray]:
            held = np.maximum(level.kept[stop] - level.kept[start], 0)
            peak = highest if level is plain else np.minimum(highest, level.peak.of(ranges) - level.kept[start])
            return held + edges, np.maximum(held, peak) + edges + chain.returning[stop]

        return at

    def rank_peaks(self, prices: Prices, sizes: np.ndarray) -> np.ndarray:
        """[rank, case] from the stages' sizes [stage, field of StageMemory, case]."""
        running = peaks(self.moments, sizes[self.events.stages_of]) + self.beside_stages(prices)
        return np.maximum(
            self.cluster.resident + self.replicas.state(prices.rank_costs) + running, self.stepping(prices)
        )

    def stepping(self, prices: Prices) -> np.ndarray:
        """[rank, case]: about what it holds while the optimizer steps or samples meet, whatever it recomputes."""
        costs, replicas = prices.rank_costs, self.replicas
        updating = (costs.grads - costs.widening + costs.scratch) * replicas.on_device(costs)
        return self.cluster.resident + replicas.state(costs) + np.maximum(updating, self.meeting_peaks(prices))

    def host_lack(self, prices: Prices) -> np.ndarray | float:
        """[case]: about the share of its memory that a host lacks for the state."""
        return self.cluster.hosts.lack(self.replicas.host_state(prices.rank_costs)) if self.cluster.hosts else 0.0

    def beside_stages(self, prices: Prices) -> np.ndarray:
        """[rank, case]: its gathered weights and the meeting's tensors, less gradients that two stages both count."""
        replicas, count = self.replicas, self.events.microbatches
        counted = replicas.grads(prices.costs, count)[self.events.stages_of].sum(axis=1)
        kept = self.chain.meeting.kept * (np.arange(self.events.ranks) == self.events.placement[-1])[:, None]
        return replicas.gathered(prices.rank_costs) + replicas.grads(prices.rank_costs, count) - counted + kept

    def estimated_peaks(self, cuts: np.ndarray, prices: Prices, level: RecomputeLevel) -> np.ndarray:
        chain, costs, start, stop = self.chain, prices.costs, cuts[:-1], cuts[1:]
        held, peak = (size + costs.copies for size in self.activations(start, stop)(level))
        if self.replicas.sharding.divides:  # a loss is often the fullest moment, and comes before any block's backward
            _, in_blocks = self.activations(start, np.minimum(stop, chain.blocks_end))(level)
            in_blocks = np.where(start < chain.blocks_end, in_blocks + costs.copies, 0)
            after_blocks = self.replicas.buffers_outside_blocks(costs, self.events.microbatches)
            peak = np.maximum(peak + after_blocks, in_blocks + self.replicas.buffers(costs))
        grads = self.replicas.grads(costs, self.events.microbatches)
        deferred = costs.deferred if self.split else np.zeros_like(held)
        half = np.maximum(peak, deferred + chain.crossing[start] + chain.returning[start] + chain.returning[stop])
        sizes = StageMemory(
            held=held,
            deferred=deferred,
            received=chain.crossing[start],
            output_grads=chain.returning[stop],
            input_grads=chain.returning[start],
            early_grads=np.zeros_like(grads),
            late_grads=grads,
            forward=peak,
            first_backward=np.maximum(peak, grads),
            backward=peak,
            first_input=half,
            input=half,
            first_weight=np.maximum(deferred, grads),
            weight=deferred,
            on_host=np.zeros_like(held),
        )
        return self.rank_peaks(prices, np.stack(sizes, axis=1))

    def estimate(self, cuts: np.ndarray) -> Estimate:
        prices, rank = self.prices(cuts), self.events.placement
        limits, kinds = self.limits[:, None], self.kinds[:, None]

        def at(level: RecomputeLevel) -> tuple[np.ndarray, np.ndarray]:
            over = self.estimated_peaks(cuts, prices, level) + self.bias[:, None] - limits
            return over[rank], level.time[kinds, cuts[1:]] - level.time[kinds, cuts[:-1]]

        over, replay = self.climb(at)
        time = self.step_times(prices, replay)
        overflow = np.maximum(over / limits[rank], 0).max(axis=0)
        return Estimate(time, replay, over, overflow, time * self.smoothing(cuts) * (1 + OVERFLOW * overflow))

    def climb(self, at: Callable[[RecomputeLevel], tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """The (excess, time) at the point between two levels where the excess that `at` gives is gone, or least."""
        over, time = at(self.levels[0] if self.recompute == "full" else self.recomputation.plain)
        for level in self.levels[1:] if (over > 0).any() else ():
            lower, longer = at(level)
            part = np.where((over > 0) & (lower < over), np.minimum(over / np.maximum(over - lower, 1e-9), 1), 0)
            over, time = np.where(part < 1, np.where(part > 0, 0, over), lower), time + part * (longer - time)
            if not (over > 0).any():
                break
        return over, time

    def smoothing(self, cuts: np.ndarray) -> np.ndarray:
        return 1 + SMOOTHING * self.chain.roughness[cuts[1:-1]].sum(axis=0) / max(len(cuts) - 2, 1)
