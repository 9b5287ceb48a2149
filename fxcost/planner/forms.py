"""The forms of a model that have been costed, and what they prove about those that have not. Tracing is dear."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fxcost.planner.chain import Chain
from fxcost.planner.costs import Costs
from fxcost.planner.recomputation import Recomputation

LARGE = 1500  # ops, from which a model's second size is the next one up, in the hope that it is saturated
SATURATED = 0.9  # the time for a further sample, as a share of the mean, from which time is taken to be linear in size


class Form(NamedTuple):
    """What a device's graph depends on."""

    size: int  # of a micro-batch
    tensor: int = 1  # how many devices share each tensor


class Forms:
    """`chain` gives None for a form that the model refuses."""

    def __init__(self, chain: Callable[[Form], Chain | None]) -> None:
        self._chain = chain
        self.known: dict[Form, Recomputation | None] = {}

    def model(self, form: Form) -> Recomputation | None:
        if form not in self.known:
            chain = self._chain(form)
            self.known[form] = Recomputation(chain) if chain is not None else None
        return self.known[form]

    def sizes(self, tensor: int) -> dict[int, Recomputation]:
        """Those of one degree, rising."""
        return {
            form.size: model
            for form, model in sorted(self.known.items(), key=lambda item: item[0])
            if model and form.tensor == tensor
        }

    def telling(self, form: Form, wanted: Sequence[int]) -> Form | None:
        """The form to cost next, so that `form` is bounded from both sides. `wanted` has its degree's sizes, rising."""
        sizes = self.sizes(form.tensor)
        left = [size for size in wanted if Form(size, form.tensor) not in self.known]
        if not sizes:
            return Form(left[0], form.tensor)
        if form.size < max(sizes) or self._slope(form.tensor) is not None:
            return None
        hopeful = len(sizes) == 1 and len(sizes[max(sizes)].chain) >= LARGE
        return Form(min(size for size in left if size > max(sizes)) if hopeful else left[-1], form.tensor)

    def least(self, form: Form) -> Costs | None:
        """Lower bounds on its totals. A micro-batch takes no less time than a smaller one, and no less for each sample
        than a larger one.
        """
        sizes = self.sizes(form.tensor)
        tables = [model.chain.totals.table * min(form.size / size, 1) for size, model in sizes.items()]
        if sizes and form.size > max(sizes) and (slope := self._slope(form.tensor)) is not None:
            tables.append(tables[-1] + slope.table * (form.size - max(sizes)))
        if not tables:
            return None
        least, smallest = Costs(np.max(tables, axis=0)), sizes[min(sizes)].chain.totals
        for name in Costs.OF_THE_STATE:
            setattr(least, name, getattr(smallest, name))
        return least

    def least_time(self, form: Form) -> float:
        """For one micro-batch. A larger group does the arithmetic that much faster at best, and talks no less."""
        times = [0.0]
        for tensor in {each.tensor for each in self.known if each.tensor <= form.tensor}:
            if least := self.least(form._replace(tensor=tensor)):
                talking = least.communication
                times.append(float(((least.time - talking) * tensor / form.tensor + talking).min()))
        return max(times)

    def _slope(self, tensor: int) -> Costs | None:
        """What one more sample adds, if the two largest sizes show the device to be saturated."""
        sizes = list(self.sizes(tensor).items())[-2:]
        if len(sizes) < 2:
            return None
        (small, before), (large, after) = ((size, model.chain.totals) for size, model in sizes)
        slope = Costs((after - before).table / (large - small))
        return slope if (slope.time >= SATURATED * after.time / large).all() else None
