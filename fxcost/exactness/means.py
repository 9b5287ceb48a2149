"""The weights by which means over a micro-batch add up to the mean over the batch."""

from collections.abc import Callable, Hashable, Mapping

import torch

from fxcost.exactness.value_facts import ValueFacts
from fxcost.exactness.weights import Count, Weight, labels_count
from fxcost.ir.tape import Step, Value
from fxcost.sharding.op_names import name_of
from fxcost.sharding.placements import Averaged, Cut, Placement
from fxcost.sharding.steps import LABELS, chooser, classification


class Means:
    """`twin` and `placed` are those of the `BatchAxis` that fills this in, as is `is_early`."""

    def __init__(
        self,
        facts: ValueFacts,
        cut: Cut,
        blind: bool,
        twin: Mapping[Value, Value],
        placed: Mapping[Value, Placement],
        is_early: Callable[[Value], bool],
    ) -> None:
        self.weights: dict[Value, Weight] = {}  # of averaged values, still to be applied by whatever reads them
        self.reductions: dict[Value, Step] = {}  # where each averaged value lost the axis
        self.of_rows: dict[Hashable, Weight] = {}  # of a mean over the rows that have this source
        self._facts = facts
        self._cut = cut
        self._blind = blind
        self._twin = twin
        self._placed = placed
        self._is_early = is_early

    def reduction_behind(self, step: Step) -> Step | None:
        return next((self.reductions[value] for value in step.inputs if value in self.reductions), None)

    def add(self, step: Step, twin: Step | None, value: Value, result: Averaged) -> None:
        self.reductions[value] = self.reduction_behind(step) or step
        if (weight := self._weight(step, twin, result)) != Weight():
            self.weights[value] = weight
        elif self._cut.uneven and not self._blind and self.reductions[value] is step:
            size = max(each.spec.numel for each in step.inputs) / max(value.spec.numel, 1)
            self.weights[value] = Weight(by=Count(step, (), lambda: torch.tensor(size), early=True))

    def name_rows(self, step: Step) -> Hashable:
        """Rows that equal masks choose are the same rows."""
        mask = step.inputs[chooser(step.effect)]
        source = self._facts.number(mask)
        if source not in self.of_rows and mask in self._twin:
            count = Count(source, (self._twin[mask],), torch.count_nonzero, self._is_early(mask))
            self.of_rows[source] = Weight(by=count)
        return source

    def is_known_in_time(self, weight: Weight, reader: Step) -> bool:
        """With one trace alone, any factor on a sum may be the batch's size."""
        if weight.by:
            return weight.by.early
        return not (self._blind and reader.op.strip("_r") in ("mul", "div", "truediv"))

    def _weight(self, step: Step, twin: Step | None, result: Averaged) -> Weight:
        if self._blind and self.reductions[step.outputs[0]] is step and not result.rows and _sums(step):
            return Weight(self._cut.parts)
        if result.rows is None:
            return Weight(result.scale)
        source = result.rows.source
        if source == LABELS and (loss := classification(step.effect)):
            labels, weight = step.inputs[loss.labels], None if loss.weight is None else step.inputs[loss.weight]
            rows = self._placed[step.inputs[0]].rows  # type: ignore[union-attr]
            if weight or loss.ignored >= 0 or not self._facts.is_never_negative(labels):
                early = all(self._is_early(each) for each in (labels, weight) if each)
                own = weight and twin.inputs[loss.weight]  # type: ignore[index, union-attr]
                return Weight(result.scale, labels_count(step, self._twin[labels], own, loss.ignored, early))
            if rows is None or rows.is_sorted:
                return Weight(result.scale)
            source = rows.source
        while source not in self.of_rows and isinstance(source, tuple):  # flattened since they were chosen
            source = source[0]
        of_rows = self.of_rows[source]
        return of_rows._replace(scale=of_rows.scale * result.scale)


def _sums(step: Step) -> bool:
    """Whether its reduction is a sum, which one trace alone shows by its calls."""
    calls = step.effect.calls
    return any(name_of(call) == "sum" or call.arg("reduction") == 2 for call in calls) and name_of(calls[-1]) != "div"
