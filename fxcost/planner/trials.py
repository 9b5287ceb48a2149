"""The candidates of a search, from vague to exact. Each has a bound, and can be refined into more definite ones.

| A trial | Has decided | Its bound comes from |
|---|---|---|
| `SharingTrial` | the layout and the size of a micro-batch | the totals of the forms that are known |
| `ScheduleTrial` | the schedule too | the totals of its own form |
| `BalancedTrial` | about where to cut | the busiest rank |
| `RoughTrial` | no more | a simulated step |
| `CutTrial` | the cuts | a simulated step, with estimated memory |
| `Settled` | what to recompute | exact memory |
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fxcost.planner import partition
from fxcost.planner.chain import Chain
from fxcost.planner.choices import Choices
from fxcost.planner.events import MAX_ACTIONS, Events
from fxcost.planner.fitting import SMALL, Candidate, correct_estimate, estimated, settle
from fxcost.planner.floors import Bound, Variant, floor_of
from fxcost.planner.forms import Form, Forms, Least
from fxcost.planner.patterns import ONE_BY_ONE, PATTERNS, WITH_SPLIT_BACKWARD, Pattern
from fxcost.planner.pricing import Cluster, Estimate, Pricing
from fxcost.records.layout import Layout

MOST_STAGES_PER_RANK = 4
POLISH_GAIN = 0.04  # the most that moving cuts has been seen to gain over a first balance, with one stage a rank
DOUBT = 0.15  # how far an estimate of memory can be too high, as a share of the limit
EXACT_WORK = 150_000  # ops² × partitions that are settled, where all were enumerated
CORRECTIONS = 2  # of an estimate of memory by an exact figure


class BatchSharing(NamedTuple):
    """One way to share out the batch."""

    cluster: Cluster
    microbatches: int
    size: int  # of a micro-batch
    exchanges: bool = False  # as in `Form`

    @property
    def form(self) -> Form:
        return Form.of(self.size, self.cluster.layout, self.exchanges)


class Question:
    """What the trials of one search share."""

    def __init__(self, forms: Forms, choices: Choices, shapes: Sequence[BatchSharing]) -> None:
        self.forms = forms
        self.choices = choices
        self.shapes = shapes
        self.wanted = list(dict.fromkeys(shape.form for shape in shapes))
        self.cuts_by_rule = functools.cache(partition.by_rule)
        self.events = functools.lru_cache(maxsize=16)(Pattern.events)
        self._simulated: Events | None = None

    def turn_to(self, events: Events) -> None:
        """Before they are simulated. A large model's schedules are long, so only the latest keeps its tables."""
        if self._simulated and self._simulated is not events and self.forms.large:
            self._simulated.forget()
        self._simulated = events

    def variants(self, shape: BatchSharing) -> list[Variant]:
        choices, ranks = self.choices, len(shape.cluster.kinds)
        counts: Sequence[int] = range(1, 2 if ranks == 1 and not choices.schedule else MOST_STAGES_PER_RANK + 1)
        if choices.stages_per_rank:
            counts = (choices.stages_per_rank,)
        elif self.forms.known.get(shape.form) and (given := self.given_cuts(shape.form)) is not None:
            counts = ((len(given) + 1) // ranks or 1,)
        # One stage gains no time from a schedule. But the weight half of a split backward gathers no weights, which
        # lowers the peak of a model whose single blocks are a large part of it.
        for_one_stage = [ONE_BY_ONE]
        if shape.cluster.layout.sharding.regathers and not self.forms.large:
            for_one_stage.append(WITH_SPLIT_BACKWARD)

        def is_wanted(pattern: Pattern, count: int) -> bool:
            # A looped schedule with one stage a rank is one of the plain ones, so it is there only on request.
            is_plain = count == 1 and pattern.stages_per_rank is None and not (choices.schedule and len(counts) == 1)
            is_worth_it = bool(choices.schedule) or ranks * count > 1 or pattern in for_one_stage
            return is_worth_it and not is_plain and 3 * ranks * count * shape.microbatches <= MAX_ACTIONS

        return [
            Variant(pattern, count, shape.microbatches)
            for pattern in ([choices.schedule] if choices.schedule else PATTERNS)
            for count in counts
            if pattern.allows(count) and is_wanted(pattern, count)
        ]

    def given_cuts(self, form: Form) -> Sequence[int] | None:
        costed = None if isinstance(self.choices.split, str) else self.forms.costed(form)
        return costed.positions(self.choices.split) if costed else None

    def floor(self, shape: BatchSharing, variants: Sequence[Variant]) -> Bound:
        if not (variants and (least := self.forms.least(shape.form))):
            return Bound(0.0, 0.0)
        return floor_of(least, shape.cluster, variants, self.choices.recompute, alike=self.forms.large)

    def held_back_by_memory(self) -> Iterator[tuple[Layout, float]]:
        """The layouts of the shapes that are sure not to fit as they are, with the least time that they would take."""
        for shape in self.shapes:
            if (least := self.forms.least(shape.form)) and (variants := self.variants(shape)):
                plain = floor_of(least, shape.cluster, variants, "none", alike=self.forms.large)
                if plain.lack:
                    yield shape.cluster.layout, plain.time

    def hope(self, pricing: Pricing, cuts: np.ndarray, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
        """[case]: the two parts of a bound. An estimate of memory is the surer, the more ops it averages over."""
        if self.forms.large:
            return estimate.overflow, estimate.time
        plain = pricing.step_times(pricing.prices(cuts), np.zeros(cuts[1:].shape))
        if len(pricing.chain) <= SMALL:
            return np.maximum(estimate.overflow - 3 * DOUBT, 0), plain
        return np.maximum(estimate.overflow - DOUBT, 0), (plain + estimate.time) / 2


@dataclass(eq=False)
class Trial:
    REFINEMENTS_LEFT: ClassVar[int]

    question: Question
    shape: BatchSharing
    bound: Bound

    def refined(self) -> Iterator["Trial"]:
        raise NotImplementedError


@dataclass(eq=False)
class SharingTrial(Trial):
    REFINEMENTS_LEFT = 5

    least: Least | None = None  # that its bound comes from

    @property
    def needs_a_trace(self) -> bool:
        """Whether the forms that are known have nothing more to tell of it."""
        forms, form = self.question.forms, self.shape.form
        return form not in forms.known and forms.least(form) is self.least

    def refined(self) -> Iterator[Trial]:
        """Each form that is costed firms up the bounds of the others, so most are never costed."""
        question, shape, forms = self.question, self.shape, self.question.forms
        if self.needs_a_trace:
            forms.model(forms.telling(shape.form, question.wanted))
        if shape.form in forms.known and not forms.known[shape.form]:
            return
        least, variants = forms.least(shape.form), question.variants(shape)
        bound = self.bound if least is self.least else question.floor(shape, variants)
        if shape.form not in forms.known or bound > self.bound:
            yield SharingTrial(question, shape, max(bound, self.bound), least)
        else:
            yield from (ScheduleTrial(question, shape, question.floor(shape, [each]), each) for each in variants)


@dataclass(eq=False)
class ScheduleTrial(Trial):
    REFINEMENTS_LEFT = 4

    variant: Variant

    def refined(self) -> Iterator[Trial]:
        question, shape, (pattern, count, microbatches) = self.question, self.shape, self.variant
        model, ranks, split = question.forms.model(shape.form), len(shape.cluster.kinds), question.choices.split
        assert model is not None
        chain, stages = model.chain, ranks * count
        fixed = self._fixed_cuts(chain, stages)
        positions = chain.distinct if len(chain.distinct) >= stages else chain.valid
        if split == "whole-blocks":
            positions = np.intersect1d(chain.valid, chain.blocks[1:]).astype(np.int64)
        searching = split in ("auto", "whole-blocks") and len(positions) >= stages - 1
        if not (fixed or searching):
            return
        events = question.events(pattern, ranks, count, microbatches)
        question.turn_to(events)
        pricing = Pricing(model, shape.cluster, events, question.choices.recompute)
        if not searching or (stages > 1 and not question.forms.large):  # a large model's are only seeds
            yield from (CutTrial.of(self, pricing, cuts, rule) for rule, cuts in fixed.items())
        if not searching:
            return
        every = partition.every_partition(pricing, chain.valid if split == "auto" else positions)
        every = partition.every_partition(pricing, positions) if every is None else every
        if every is not None:
            yield CutTrial.of(self, pricing, every, str(split))
            return
        seeds = np.hstack([*fixed.values(), partition.balance(pricing, positions, thorough=False)])
        time = max(float(pricing.busiest(seeds).min()) * (1 - 2 * POLISH_GAIN), self.bound.time)
        yield BalancedTrial(question, shape, Bound(0.0, time), pricing, positions, seeds)

    def _fixed_cuts(self, chain: Chain, stages: int) -> dict[str, np.ndarray]:
        if (given := self.question.given_cuts(self.shape.form)) is not None:
            return {"given": partition.edges(chain, given)} if len(given) == stages - 1 else {}
        split = str(self.question.choices.split)
        wanted = {"auto": ("blocks", "params"), "whole-blocks": ("blocks",)}.get(split, (split,))
        return {rule: cuts for rule, cuts in self.question.cuts_by_rule(chain, stages).items() if rule in wanted}


@dataclass(eq=False)
class BalancedTrial(Trial):
    """Its schedule has not been simulated, which for a deep pipeline is most of the work."""

    REFINEMENTS_LEFT = 3

    pricing: Pricing
    positions: np.ndarray  # at which a cut may fall
    seeds: np.ndarray

    def refined(self) -> Iterator[Trial]:
        self.question.turn_to(events := self.pricing.events)
        first = self.pricing.estimate(self.seeds)
        gain = POLISH_GAIN * (2 if first.replay.any() or events.stages > events.ranks else 1)
        time = float(first.time[first.score.argmin()] * (1 - gain + first.overflow.min()))
        bound = Bound(max(float(first.overflow.min()) - 2 * DOUBT, 0.0), max(time, self.bound.time))
        yield RoughTrial(self.question, self.shape, bound, self.pricing, self.positions, self.seeds)


@dataclass(eq=False)
class RoughTrial(Trial):
    REFINEMENTS_LEFT = 2

    pricing: Pricing
    positions: np.ndarray
    seeds: np.ndarray
    corrected_by: tuple[Candidate, ...] = ()  # the earlier tries, whose exact memory corrects the estimate

    def refined(self) -> Iterator[Trial]:
        pricing, positions = self.pricing, self.positions
        self.question.turn_to(pricing.events)
        if self.corrected_by:
            correct_estimate(self.corrected_by[-1])
        seeds = np.hstack([self.seeds, partition.balance(pricing, positions, thorough=True)])
        cuts = partition.polish(pricing, positions, seeds)
        if tuple(cuts[:, 0].tolist()) not in [each.cuts for each in self.corrected_by]:
            yield CutTrial.of(self, pricing, cuts, str(self.question.choices.split))


@dataclass(eq=False)
class CutTrial(Trial):
    """One partition, or all that there are."""

    REFINEMENTS_LEFT = 1

    pricing: Pricing
    cuts: np.ndarray  # [edge, case], the best estimate first
    hopes: np.ndarray  # [case]: the score that each cannot beat
    split: str
    origin: Trial

    @classmethod
    def of(cls, origin: Trial, pricing: Pricing, cuts: np.ndarray, split: str) -> "CutTrial":
        estimate = pricing.estimate(cuts)
        lacks, hopes = origin.question.hope(pricing, cuts, estimate)
        hopes = hopes * (pricing.smoothing(cuts) if split == "auto" else 1)
        # No recomputation helps with what a rank holds while the optimizer steps.
        prices = pricing.prices(cuts)
        stepping = (pricing.stepping(prices) / pricing.limits[:, None]).max(axis=0)
        lacks = np.maximum(np.maximum(lacks, stepping - 1.01), pricing.host_lack(prices))
        order = np.lexsort((hopes, estimate.score, lacks))
        order = order[:1] if origin.question.forms.large else order[lacks[order] == lacks.min()]
        bound = Bound(float(lacks.min()), float(hopes[order].min()))
        return cls(origin.question, origin.shape, bound, pricing, cuts[:, order], hopes[order], split, origin)

    @functools.cached_property
    def estimated(self) -> Candidate:
        return estimated(self.pricing, self.cuts[:, :1], self.split)

    def refined(self) -> Iterator[Trial]:
        pricing = self.pricing
        if (whole := self.question.forms.whole(self.shape.form)) is not pricing.recomputation:
            pricing = Pricing(whole, pricing.cluster, pricing.events, pricing.recompute)
        tries, best = max(EXACT_WORK // len(pricing.chain) ** 2, 3), np.inf
        for case, hope in enumerate(self.hopes.tolist()):
            if tries and hope < best:
                tries -= 1
                candidate = settle(pricing, self.cuts[:, [case]], self.split)
                settled = Settled.of(self, candidate)
                best = best if settled.bound.lack else min(best, settled.bound.time)
                yield settled
                yield from self._another_try(candidate, settled.bound)

    def _another_try(self, candidate: Candidate, reached: Bound) -> Iterator[Trial]:
        """Where the estimate of memory steered the cuts, other cuts may do a little better once it is corrected."""
        rough = self.origin
        if not isinstance(rough, RoughTrial) or len(rough.corrected_by) == CORRECTIONS:
            return
        if reached.lack or (candidate.replay.any() and not self.question.forms.large):
            bound = Bound(0.0, candidate.step_time * (1 - POLISH_GAIN / 2 + reached.lack))
            tries = (*rough.corrected_by, candidate)
            yield RoughTrial(self.question, self.shape, bound, candidate.pricing, rough.positions, self.cuts, tries)


@dataclass(eq=False)
class Settled(Trial):
    REFINEMENTS_LEFT = 0

    candidate: Candidate

    @classmethod
    def of(cls, origin: Trial, candidate: Candidate) -> "Settled":
        lack = max(candidate.shortfall, 0) / max(candidate.pricing.cluster.limits)
        return cls(origin.question, origin.shape, Bound(lack, candidate.score), candidate)
