"""The search over layouts, micro-batches, schedules and cuts. Only the trial with the lowest bound is ever refined.

A large model's exact memory takes seconds to simulate. So its estimate serves wherever a candidate is only compared or
listed, and only one that is to run is settled.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from fxcost.planner.choices import Choices
from fxcost.planner.fitting import Candidate
from fxcost.planner.floors import Bound
from fxcost.planner.forms import FalseSketch, Forms
from fxcost.planner.trials import DOUBT, BatchSharing, CutTrial, Question, Settled, SharingTrial, Trial
from fxcost.records.layout import Layout

TOLERANCE = 0.004  # what a large model's trial must hope to gain over a more definite one, to be worth the work
LOSERS_TOLERANCE = 0.025  # the same, among those that have already lost and are only to be listed
RUNNERS_UP_WITHIN = 1.5  # times the best step
NEAR_MISSES = 3  # that are followed to the end, where nothing is expected to fit

Among = Callable[[Layout], bool]
_Key = Callable[[Trial], tuple[float, ...]]


def _any_layout(layout: Layout) -> bool:
    return True


class Search:
    """It keeps its trials between questions, so that each further one costs little."""

    def __init__(
        self,
        forms: Forms,
        choices: Choices,
        shapes: Sequence[BatchSharing],
        progress: Callable[[float], None] = lambda done: None,
    ) -> None:
        self.question = Question(forms, choices, shapes)
        self._progress = progress
        self._tickets = itertools.count()
        self._start()

    def _start(self) -> None:
        shapes = sorted(self.question.shapes, key=lambda shape: (shape.form.devices, shape.form))
        # Each trial has its place among its elders', so that of equal plans the simplest wins.
        self._trials: dict[Trial, tuple[int, ...]] = {
            SharingTrial(self.question, shape, Bound(0.0, 0.0)): (at,) for at, shape in enumerate(shapes)
        }

    def over(self, shapes: Sequence[BatchSharing]) -> "Search":
        """The same question about other shapes."""
        return Search(self.question.forms, self.question.choices, shapes, self._progress)

    def is_large(self) -> bool:
        """As `Forms.large`, once enough is costed to give each shape a bound."""
        self.best(within=0.0)
        return self.question.forms.large

    def best(self, among: Among = _any_layout, within: float = math.inf, settled: bool = False) -> Candidate | None:
        """The fastest that fits. Unless it is to be `settled`, a large model's has estimated memory."""
        return self._first(lambda trial: among(trial.shape.cluster.layout), self._promise, within, settled)

    def best_loser(self, among: Among) -> Candidate | None:
        """About the fastest that fits, or else the nearest to fitting."""

        def promise(trial: Trial) -> tuple[float, ...]:
            is_costed = trial.shape.form in self.question.forms.known
            return self._promise(trial, LOSERS_TOLERANCE * (1 if is_costed else 2))

        return self._first(lambda trial: among(trial.shape.cluster.layout), promise) or self.nearest(among)

    def fits(self) -> bool:
        """Whether any candidate does, however slow."""
        found = self._first(lambda _: True, lambda trial: (trial.bound.lack, trial.REFINEMENTS_LEFT, trial.bound.time))
        found = found or self.nearest(worst=DOUBT * (1 if self.question.forms.large else 3))
        return found is not None and found.shortfall <= 0

    def runners_up(self, chosen: Candidate, count: int) -> list[Candidate]:
        """The best under other layouts, schedules or micro-batches. None of them is worth a trace."""
        found = [chosen]

        def is_another(trial: Trial) -> bool:
            if pricing := getattr(trial, "pricing", None) or (isinstance(trial, Settled) and trial.candidate.pricing):
                return all(pricing.choice != each.pricing.choice for each in found)
            return trial.shape.form in self.question.forms.known

        within = RUNNERS_UP_WITHIN * chosen.step_time
        while len(found) <= count and (following := self._first(is_another, self._promise, within)):
            found.append(following)
        return sorted(found[1:], key=lambda each: each.step_time)

    def nearest(self, among: Among = _any_layout, worst: float = math.inf) -> Candidate | None:
        """Where none is expected to fit, the one that lacks the least, unless that is sure to be above `worst`.

        It may fit after all.
        """
        try:
            while own := [each for each in self._trials if among(each.shape.cluster.layout)]:
                reached = [each.candidate for each in own if isinstance(each, Settled)]
                hopeful = [each for each in own if each.REFINEMENTS_LEFT and each.bound.lack <= worst]
                hopeful.sort(key=lambda trial: (trial.REFINEMENTS_LEFT, trial.bound))
                followed = hopeful[: 1 if self.question.forms.large else NEAR_MISSES]
                reached += filter(None, map(self._followed, followed))
                if reached or not followed:
                    return min(reached, key=lambda each: (max(each.shortfall, 0), each.score), default=None)
        except FalseSketch:
            self._start()
            return self.best(among, settled=True) or self.nearest(among, worst)
        return None

    def _followed(self, trial: Trial) -> Candidate | None:
        """Its likeliest descendant. A large model's is not settled if it is far from fitting."""
        while not isinstance(trial, Settled):
            if isinstance(trial, CutTrial) and self.question.forms.large and trial.bound.lack > DOUBT / 3:
                return trial.estimated
            if not (children := self._refine(trial)):
                return None
            trial = min(children, key=lambda each: (not isinstance(each, Settled), each.bound))
        return trial.candidate

    def _promise(self, trial: Trial, tolerance: float = TOLERANCE) -> tuple[float, ...]:
        """Rounded, so that equal plans tie whatever the order in which their times were added up."""
        handicap = tolerance * min(trial.REFINEMENTS_LEFT, 2) if self.question.forms.large else 0.0
        return trial.bound.lack, float(f"{trial.bound.time * (1 + handicap):.9g}")

    def _first(
        self, is_wanted: Callable[[Trial], bool], key: _Key, within: float = math.inf, settled: bool = False
    ) -> Candidate | None:
        queue = [(key(trial), place, trial) for trial, place in self._trials.items() if is_wanted(trial)]
        heapq.heapify(queue)
        while queue:
            trial = heapq.heappop(queue)[-1]
            if trial.bound.lack > 0:
                break
            if trial.bound.time > within:
                continue
            if isinstance(trial, Settled):
                return trial.candidate
            if isinstance(trial, CutTrial) and self.question.forms.large and not settled:
                return trial.estimated
            done = next(self._tickets)
            self._progress(done / (done + len(queue) + 1))
            try:
                for child in filter(is_wanted, self._refine(trial)):
                    heapq.heappush(queue, (key(child), self._trials[child], child))
            except FalseSketch:
                self._start()
                return self._first(is_wanted, key, within, settled)
        return None

    def _refine(self, trial: Trial) -> list[Trial]:
        place = self._trials.pop(trial)
        children = list(trial.refined())
        for at, child in enumerate(children):
            self._trials[child] = place if len(children) == 1 else (*place, at)
        return children
