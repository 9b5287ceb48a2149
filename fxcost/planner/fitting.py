"""Settling one partition: the least recomputation and offloading that fit each rank, checked against exact memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxcost.planner.chain import LARGE, RankState, Running
from fxcost.planner.occupancy import FIRST_WEIGHT, FORWARD, HELD, LATE, SIZES, StageMemory, in_flight_at, peaks
from fxcost.planner.offloading import Offloading
from fxcost.planner.partition import by_rule
from fxcost.planner.pricing import Prices, Pricing
from fxcost.planner.recomputation import NOTHING, Option
from fxcost.records.layout import Layout
from fxcost.records.mesh import REPLICATE

MOST_CHOICES = 96  # kept for a rank as its stages' options are combined
MOST_CHECKS = 6  # of one rank's exact memory, times the number by which it falls short of SMALL ops
SMALL = 200
TINY = 12  # ops on a rank, up to which every set of regions is tried
MOST_TRIED = 64  # of those sets, the quickest first, where the search has many ranks to settle
FEW_WAITING = 2  # micro-batches in flight, beyond which stages count as equal, and so are simulated once
NEAR = 1.05  # times its limit, within which such a rank is worth those tries

Choice = tuple[Option, ...]  # one for each of a rank's stages


class _Trade(NamedTuple):
    """The seconds that a choice costs, and about the bytes by which it lowers a rank's peak."""

    time: float
    saving: float
    choice: Choice

    def plus(self, other: "_Trade") -> "_Trade":
        return _Trade(self.time + other.time, self.saving + other.saving, self.choice + other.choice)


@dataclass(eq=False)
class Candidate:
    """A partition with everything about it decided."""

    pricing: Pricing
    cuts: tuple[int, ...]  # each stage's start, and then the end
    prices: Prices
    options: list[Option]  # for each stage
    sizes: list[StageMemory]  # for each stage; none where the recomputation and the peaks are only estimated
    peaks: list[int]  # for each rank
    split: str = "auto"
    host_peaks: Sequence[int] = ()  # for one process of each rank, where anything is offloaded

    @property
    def layout(self) -> Layout:
        """It offloads activations only if some stage does."""
        layout = self.pricing.cluster.layout
        is_unused = layout.offloads_activations and self.sizes and not any(each.on_host for each in self.sizes)
        return replace(layout, offloads_activations=False) if is_unused else layout

    @property
    def host(self) -> tuple[int, int]:
        """The bytes that the fullest host needs, and has."""
        hosts = self.pricing.cluster.hosts
        return hosts.fullest(self.host_peaks) if hosts else (0, 0)

    @cached_property
    def replay(self) -> np.ndarray:
        return np.array([[option.time] for option in self.options])

    @cached_property
    def durations(self) -> np.ndarray:
        """[stage, kind of action]."""
        return self.pricing.durations(self.prices, self.replay)[..., 0]

    @cached_property
    def step_time(self) -> float:
        return float(self.pricing.step_times(self.prices, self.replay)[0])

    @property
    def shortfall(self) -> int:
        """The most that a rank or a host lacks; not above zero where all fit."""
        needed, limit = self.host
        lacking = max(peak - limit for peak, limit in zip(self.peaks, self.pricing.cluster.limits, strict=True))
        return max(lacking, needed - limit) if needed > limit else lacking

    @property
    def score(self) -> float:
        smoothing = self.pricing.smoothing(np.array(self.cuts)) if self.split == "auto" else 1.0
        return self.step_time * float(smoothing)


def settle(pricing: Pricing, cuts: np.ndarray, split: str) -> Candidate:
    """The candidate for `cuts` [edge, 1]. A rank that cannot fit gets the choice that comes nearest."""
    prices, edges = pricing.prices(cuts), tuple(cuts[:, 0].tolist())
    options: dict[int, Option] = {}
    sizes: dict[int, StageMemory] = {}
    rank_peaks, host_peaks = [], []
    for index, stages in enumerate(pricing.events.stages_of.tolist()):
        rank = _Rank(pricing, prices, edges, index)
        choice = rank.choose()
        options.update(zip(stages, choice, strict=True))
        sizes.update(zip(stages, rank.measure(choice), strict=True))
        rank_peaks.append(round(rank.peak(choice)))
        host_peaks += [rank.host_peak(choice)] if pricing.cluster.hosts else []
    order = range(pricing.events.stages)
    chosen, measured = [options[s] for s in order], [sizes[s] for s in order]
    return Candidate(pricing, edges, prices, chosen, measured, rank_peaks, split, host_peaks)


def estimated(pricing: Pricing, cuts: np.ndarray, split: str) -> Candidate:
    """As `settle`, with no simulation of memory. It can be compared and listed, but not run."""
    estimate = pricing.estimate(cuts)
    options = [NOTHING._replace(time=seconds) for seconds in estimate.replay[:, 0].tolist()]
    rank_peaks = np.rint(pricing.limits + estimate.excess[pricing.events.stages_of[:, 0], 0]).astype(np.int64)
    prices = pricing.prices(cuts)
    host_peaks = np.rint(pricing.replicas.host_state(prices.rank_costs)[:, 0]).astype(np.int64).tolist()
    return Candidate(pricing, tuple(cuts[:, 0].tolist()), prices, options, [], rank_peaks.tolist(), split, host_peaks)


def has_room_to_spare(candidate: Candidate) -> bool:
    """Whether it would fit even if its estimate of memory were somewhat low, since it could recompute more."""
    pricing, cuts = candidate.pricing, np.array(candidate.cuts)[:, None]
    leanest = np.min([pricing.estimated_peaks(cuts, candidate.prices, level) for level in pricing.levels], axis=0)
    return candidate.shortfall <= 0 and bool((NEAR * leanest[:, 0] <= pricing.limits).all())


def correct_estimate(candidate: Candidate) -> None:
    """Shift each rank's estimate of memory so that it gives this candidate's exact peak at its recomputation."""
    pricing = candidate.pricing
    cuts, events = np.array(candidate.cuts)[:, None], pricing.events
    spent = candidate.replay[events.stages_of, 0].sum(axis=1)
    times = [np.diff(level.time[0, cuts[:, 0]])[events.stages_of].sum(axis=1) for level in pricing.levels]
    guesses = [pricing.estimated_peaks(cuts, candidate.prices, level)[:, 0] for level in pricing.levels]
    for rank, peak in enumerate(candidate.peaks):
        at = np.maximum.accumulate([time[rank] for time in times])
        own = np.minimum.accumulate([guess[rank] for guess in guesses])
        over = peak > pricing.limits[rank]
        pricing.bias[rank] = peak - (own[-1] if over else np.interp(spent[rank], at, own)) + over * 0.005 * peak


def baselines(candidate: Candidate) -> list[Candidate]:
    """Equal blocks and equal parameters, where they exist, with all else as in `candidate`."""
    pricing = candidate.pricing
    priced = estimated if len(pricing.chain) >= LARGE else settle
    return [
        replace(candidate, split=rule) if tuple(cuts[:, 0]) == candidate.cuts else priced(pricing, cuts, rule)
        for rule, cuts in by_rule(pricing.chain, pricing.events.stages).items()
    ]


class _Rank:
    def __init__(self, pricing: Pricing, prices: Prices, cuts: tuple[int, ...], rank: int) -> None:
        self.pricing, self.rank, self.limit = pricing, rank, pricing.cluster.limits[rank]
        self.stages = pricing.events.stages_of[rank].tolist()
        self.ranges = [(cuts[stage], cuts[stage + 1]) for stage in self.stages]
        replicas, self.on_host = pricing.replicas, RankState(0, 0, 0)
        if replicas.sharding.on_host:
            assert pricing.chain.host_state is not None
            self.on_host = pricing.chain.host_state(self.ranges, replicas.shards)
            held = RankState(round(prices.rank_costs.buffers[rank, 0]), 0, 0)
        else:
            held = pricing.chain.rank_state(self.ranges, replicas.shards)
        self.grads = prices.costs.grads[self.stages, 0]
        self.fixed = pricing.cluster.resident + held.state
        meeting = pricing.meeting_peaks(prices)[rank, 0] if pricing.chain.meeting.peak else 0
        self.stepping = max(held.grads + held.scratch, meeting)
        self.beside = pricing.beside_stages(prices)[rank, 0]
        self.running = [
            each._replace(split=pricing.split, local=stage - 1 in self.stages)
            for stage, each in zip(self.stages, _sharding(pricing, prices, self.stages), strict=True)
        ]

    def measure(self, choice: Choice) -> list[StageMemory]:
        return [
            self.pricing.chain.measure(
                start, stop, running._replace(regions=option.regions, offloaded=option.offloaded)
            )
            for (start, stop), running, option in zip(self.ranges, self.running, choice, strict=True)
        ]

    def peak(self, choice: Choice) -> float:
        return float(self._peaks(np.array(self.measure(choice), float)[..., None])[0])

    def host_peak(self, choice: Choice) -> int:
        """In a stage's last backward, its late blocks' gradients arrive while its early activations are still there."""
        sent, (state, grads, _) = [each.on_host for each in self.measure(choice)], self.on_host
        prefix, meeting = self.pricing.chain.ranges.prefix[0], 0.0
        for (_, stop), option, size in zip(self.ranges, choice, sent, strict=True):
            if len(starts := np.add(option.offloaded.lasts[1:], 1)):  # of the segments two after the first, and so on
                done = prefix[stop] - prefix[starts]
                waiting = np.cumsum(option.sent)[: len(starts)] * size / sum(option.sent)
                meeting = max(meeting, *waiting + grads * (done.grads - done.outer_grads) / max(self.grads.sum(), 1))
        return round(max(self._host_peak(sent), state + meeting))

    def _host_peak(self, sent: Sequence[float]) -> float:
        """Where each micro-batch scatters its gradients, those are on the host beside the next one's activations."""
        moments, (state, grads, scratch) = self.pricing.moments[self.rank], self.on_host
        running = in_flight_at(moments) @ sent
        if self.pricing.replicas.sharding.regathers:
            shares = self.grads / max(self.grads.sum(), 1)
            running = running + moments.reshape(len(moments), -1, SIZES)[..., LATE] @ (grads * shares)
        return state + max(float(running.max()), grads + scratch)

    def _peaks(self, sizes: np.ndarray) -> np.ndarray:
        running = peaks(self.pricing.moments[self.rank][None], sizes[None])[0] + self.beside
        return self.fixed + np.maximum(running, self.stepping)

    def choose(self) -> Choice:
        plain, mode = (NOTHING,) * len(self.stages), self.pricing.recompute
        hopeless = self.fixed + self.stepping > self.limit and self.peak(plain) == self.fixed + self.stepping
        ops = sum(stop - start for start, stop in self.ranges)
        least = self._leanest(self._choices(self._recomputing())) if mode == "full" else plain
        if (mode != "auto" and not self.pricing.offloading) or hopeless or self.peak(least) <= self.limit:
            return least
        if self.pricing.offloading:
            bases = self._recomputing() if mode == "auto" else [[option] for option in least]
            return self._by_price(self._offloading(self.pricing.offloading, bases), ops)
        found = self._by_price(self._choices(self._recomputing()), ops)
        return self._least(found) if ops <= TINY else found

    def _recomputing(self) -> list[list[Option]]:
        """For each stage."""
        pricing = self.pricing
        spans = zip(self.stages, self.ranges, strict=True)
        return [pricing.recomputation.options(*span, pricing.kinds[stage]) for stage, span in spans]

    def _offloading(self, offloading: Offloading, bases: Sequence[Sequence[Option]]) -> list[Choice]:
        """As `_choices`, with as much offloading beside `bases` as the host has room for."""
        pricing, stages = self.pricing, zip(self.stages, self.ranges, bases, strict=True)
        assert pricing.cluster.hosts is not None
        room = max(pricing.cluster.hosts.rooms[self.rank], self._host_peak([0] * len(bases)))

        def fits(option: Option) -> bool:
            return self._host_peak([sum(option.sent)] * len(bases)) <= room

        options = (offloading.options(*span, pricing.kinds[stage], own) for stage, span, own in stages)
        return self._choices([list(filter(fits, own)) for own in options])

    def _guesses(self, choices: Sequence[Choice]) -> np.ndarray:
        """About the peak of each."""
        plain = (NOTHING,) * len(self.stages)
        sizes = np.repeat(np.array(self.measure(plain), float)[..., None], len(choices), axis=2)
        sizes[:, HELD] -= np.array([[option.freed for option in choice] for choice in choices]).T
        relief = np.array([[option.relief for option in choice] for choice in choices]).T
        sizes[:, FORWARD:FIRST_WEIGHT] -= relief[:, None]
        return self._peaks(sizes)

    def _leanest(self, choices: Sequence[Choice]) -> Choice:
        """Of those with equal peaks, the one that holds the least."""
        guesses = self._guesses(choices)
        return choices[int(np.flatnonzero(guesses == guesses.min())[-1])]

    def _by_price(self, choices: Sequence[Choice], ops: int) -> Choice:
        """Of the choices that putting a price on memory gives, the quickest that fits."""
        guesses = self._guesses(choices)
        leanest = int(guesses.argmin())

        # Each exact figure corrects the guesses, which then point at the next choice worth checking.
        exact, best, error = {0: self.peak(choices[0])}, len(choices), 0.0
        checks = MOST_CHECKS * max(SMALL // ops, 1)
        doubt = 0.01 * self.limit if checks == MOST_CHECKS else np.inf
        for _ in range(checks):
            likely = [at for at in range(best) if at not in exact and guesses[at] + error <= self.limit + doubt]
            if not likely:
                break
            at = likely[0]
            exact[at] = self.peak(choices[at])
            if exact[at] <= self.limit:
                best = at
            error = exact[at] - guesses[at]
            doubt = doubt if np.isinf(doubt) else 0.0
        if best == len(choices):
            exact[leanest] = self.peak(choices[leanest])
            best = min(exact, key=exact.__getitem__)
        trims = checks > MOST_CHECKS and exact[best] <= self.limit and self.pricing.recompute == "auto"
        return self._trimmed(choices[best]) if trims else choices[best]

    def _least(self, known: Choice) -> Choice:
        """Of every choice, the quickest that fits, or else the one that comes nearest. `known` bounds the search."""
        recomputation, kinds, peak = self.pricing.recomputation, self.pricing.kinds, self.peak(known)
        alone = self.pricing.cluster.layout.mesh.world_size == 1
        if peak > NEAR * self.limit and not alone:
            return known

        def time(choice: Choice) -> float:
            return sum(option.time for option in choice)

        own = (recomputation.every(*span, kinds[stage]) for stage, span in zip(self.stages, self.ranges, strict=True))
        choices = sorted(
            (each for each in itertools.product(*own) if peak > self.limit or time(each) < time(known)), key=time
        )
        choices = [*(choices if alone else choices[:MOST_TRIED]), known]
        return next((each for each in choices if self.peak(each) <= self.limit), None) or min(choices, key=self.peak)

    def _trimmed(self, choice: Choice) -> Choice:
        """Without the regions that it fits without, the latest first. In a small stage each one counts."""
        for at, stage in reversed(list(enumerate(self.stages))):
            for region in () if choice[at].sent else reversed(choice[at].regions):
                rest = tuple(each for each in choice[at].regions if each != region)
                time = self.pricing.recomputation.time(rest, self.pricing.kinds[stage])
                lighter = (*choice[:at], choice[at]._replace(time=time, regions=rest), *choice[at + 1 :])
                choice = lighter if self.peak(lighter) <= self.limit else choice
        return choice

    def _choices(self, by_stage: Sequence[Sequence[Option]]) -> list[Choice]:
        """By rising time and falling memory."""
        front = [_Trade(0.0, 0.0, ())]
        for stage, options in zip(self.stages, by_stage, strict=True):
            waiting = self.pricing.in_flight[stage] - 1
            own = _front([_Trade(o.time, waiting * o.freed + o.relief + 1e-3 * o.freed, (o,)) for o in options])
            front = _front([earlier.plus(trade) for earlier in front for trade in own])
        return [trade.choice for trade in front]


def _sharding(pricing: Pricing, prices: Prices, stages: list[int]) -> list[Running]:
    """How each of one rank's stages holds its sharded weights and their gradients."""
    replicas, microbatches = pricing.replicas, pricing.events.microbatches
    if not replicas.sharding.divides:
        return [Running()] * len(stages)
    sharded = Running(shards=replicas.shards, sharding=replicas.sharding, accumulates=microbatches > 1)
    sharded = sharded._replace(replicated=pricing.cluster.layout.mesh.size(REPLICATE) > 1)
    if not replicas.sharding.regathers:
        waiting = np.minimum(pricing.in_flight[stages] - 1, microbatches - 2).clip(0, FEW_WAITING)
        return [sharded._replace(others_waiting=int(count)) for count in waiting]
    # A reduce-scatter's input stays until the next. It is counted with the stage that has the largest root unit.
    keeper = stages[int(prices.costs.outer_grads[stages, 0].argmax())]
    costs = prices.costs[keeper, 0]
    buffer = int(costs.outer_grads) or min(int(costs.grads), replicas.gathered_block.grads)
    return [
        sharded._replace(keeps_buffer=True)
        if stage == keeper
        else sharded._replace(other_buffer=(buffer if keeper > stage else 0, buffer))
        for stage in stages
    ]


def _front(trades: list[_Trade]) -> list[_Trade]:
    """The first, and those that save more than any quicker one does."""
    kept = trades[:1]
    for trade in sorted(trades, key=lambda trade: (trade.time, -trade.saving)):
        if trade.saving > kept[-1].saving:
            kept.append(trade)
    return [kept[at] for at in np.unique(np.linspace(0, len(kept) - 1, MOST_CHOICES).round().astype(int))]
