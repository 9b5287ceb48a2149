"""The forms of a model that have been costed, and what they prove about those that have not. Tracing is dear."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fxcost.planner.chain import LARGE, Chain
from fxcost.planner.costs import Costs
from fxcost.planner.recomputation import Recomputation
from fxcost.planner.tiling import stands_for
from fxcost.records.layout import Layout
from fxcost.records.mesh import CONTEXT, EXPERT, GRAPH_AXES, TENSOR


class Form(NamedTuple):
    """What a device's graph depends on."""

    size: int  # of a micro-batch
    splits: tuple[tuple[str, int], ...] = ()  # as `Layout.splits`
    exchanges: bool = False  # whether it is its replica's only one, so that the replicas can exchange values in it

    @classmethod
    def of(cls, size: int, layout: Layout, exchanges: bool) -> "Form":
        return cls(size, tuple(layout.splits.items()), exchanges)

    @property
    def devices(self) -> int:
        """Among which each op is split."""
        return math.prod(size for axis, size in self.splits if axis in GRAPH_AXES)

    def degree(self, axis: str) -> int:
        return dict(self.splits).get(axis, 1)

    @property
    def rows_of_an_expert(self) -> float:
        """In proportion."""
        return self.size * self.degree(EXPERT) / self.degree(CONTEXT)

    @property
    def kind(self) -> Hashable:
        """All but its size."""
        return self.splits, self.exchanges

    def refines(self, other: "Form") -> bool:
        """Whether it splits along each of the other's axes, and no less."""
        return self.exchanges == other.exchanges and all(self.degree(axis) >= size for axis, size in other.splits)

    def bounds(self, other: "Form") -> bool:
        """Whether its costs prove anything of the other's. One sample needs fewer copies than each of several does."""
        return other.refines(self) and (other.size > 1 or self.size == 1)


class Cuttable(Protocol):
    """A model in one form."""

    chain: Chain
    name: str

    def positions(self, names: Sequence[str]) -> list[int]:
        """The cuts before these modules or ops."""


class Least(NamedTuple):
    """A form takes at least `totals`, and its activations are at least `scale` times those of `model`."""

    totals: Costs  # [kind of device]
    model: Recomputation
    scale: float


class FalseSketch(Exception):
    """A form, once costed whole, was not what its sketch said. No sketch is used from then on."""


class Forms:
    """`costed` gives None for a form that the model refuses, and `sketch` for one that has no cheaper stand-in.

    `dispatching` gives the least seconds of a form's all-to-alls to its experts, without costing it.
    """

    def __init__(
        self,
        costed: Callable[[Form], Cuttable | None],
        sketch: Callable[[Form], Chain | None] | None = None,
        dispatching: Callable[[Form], float] = lambda form: 0.0,
    ) -> None:
        self.costed = costed
        self.known: dict[Form, Recomputation | None] = {}
        self._sketch = sketch
        self._dispatching = dispatching
        self._wholes: dict[Form, Recomputation | None] = {}  # of those that are known by a sketch, once it is made
        self._least: dict[Form, Least | None] = {}

    def model(self, form: Form) -> Recomputation | None:
        """It may be a sketch."""
        if form not in self.known:
            if self._sketch and (sketch := self._sketch(form)):
                self.known[form] = Recomputation(sketch)
                self._wholes[form] = None
            else:
                costed = self.costed(form)
                self.known[form] = Recomputation(costed.chain) if costed else None
            self._least = {each: least for each, least in self._least.items() if not each.refines(form)}
        return self.known[form]

    def whole(self, form: Form) -> Recomputation:
        """Of a form that is known, and that the model takes."""
        model = self.known[form]
        assert model is not None
        if form in self._wholes and not self._wholes[form]:
            costed = self.costed(form)
            if costed is None or not stands_for(model.chain, costed.chain):
                self._sketch = None
                for table in (self.known, self._wholes, self._least):
                    table.clear()
                raise FalseSketch
            self._wholes[form] = Recomputation(costed.chain, model.chain.working)
        return self._wholes.get(form) or model

    @property
    def large(self) -> bool:
        """Whether exact memory is dear, and stages can only be much alike."""
        return bool(self._wholes) or any(len(model.chain) >= LARGE for model in self.known.values() if model)

    def telling(self, form: Form, wanted: Collection[Form]) -> Form:
        """The form to cost next on the way to `form`. The smallest and the largest of one kind bound all that refine
        them. So the unsplit kind comes first, and then the least split along each of its axes.
        """
        kinds: dict[Hashable, list[Form]] = defaultdict(list)
        for each in sorted(wanted, key=lambda each: (math.prod(size for _, size in each.splits), each.size)):
            if len(each.splits) < 2 and form.refines(each) and self.known.get(each, True):
                kinds[each.kind].append(each)
        by_axes = {tuple(dict(forms[0].splits)): forms for forms in reversed(kinds.values())}
        for forms in sorted(by_axes.values(), key=lambda forms: len(forms[0].splits)):
            ends = [forms[0], forms[-1]] if form.size > forms[0].size and len(forms) > 3 else forms[:1]
            if unknown := [each for each in ends if each not in self.known]:
                return unknown[0]
        return form

    def least(self, form: Form) -> Least | None:
        """From the known forms that it refines, if there are any.

        A micro-batch takes no less time than a smaller one, and no less for each sample than a larger one. A larger
        group divides the arithmetic and the state by its size at best, and talks no less. Waits along different
        axes add up.
        """
        if form not in self._least:
            self._least[form] = self._proved(form)
        return self._least[form]

    def _proved(self, form: Form) -> Least | None:
        if own := self.known.get(form):
            return Least(own.chain.totals, own, 1.0)
        models = {other: model for other, model in self.known.items() if model and form.refines(other)}
        if not (others := [other for other in models if other.bounds(form)]):
            return None
        totals = _least_from({other: model.chain for other, model in models.items()}, form, self._dispatching(form))
        near = max(others, key=lambda other: (other.devices, other.degree(EXPERT), other.size))
        return Least(totals, models[near], form.size / near.size * near.devices / form.devices)


def _least_from(known: dict[Form, Chain], form: Form, dispatching: float) -> Costs:
    """`known` has the forms that it refines, and `dispatching` is the seconds that its tokens take to their experts."""
    bounds = {other: _least_by(other, chain, form) for other, chain in known.items() if other.bounds(form)}
    talking = _least_communication(bounds, dispatching)
    experts = {other: _in_experts(other, chain, form) for other, chain in known.items()}
    in_experts = Costs(np.max([each.table for each in experts.values()], axis=0))
    if not all(experts[other].table.any() for other in bounds):  # one has their time among that of its other ops
        experts = dict.fromkeys(bounds, in_experts := Costs(0 * in_experts.table))
    directions = []
    for other, each in bounds.items():  # the host catches up while the device is busy for longer
        launching = known[other].launching * known[other].totals.time * _share(other, form)
        longer = talking - each.communication + in_experts.time - experts[other].time
        hidden = launching if form.size > other.size else np.minimum(launching, longer)
        directions.append(np.array([each.forward, each.backward]) + (talking - hidden) / 2)
    least = Costs(np.max([each.table for each in bounds.values()], axis=0))
    least.forward, least.backward = max(directions, key=np.sum)
    least.communication = talking
    return least + in_experts


def _least_communication(bounds: dict[Form, Costs], dispatching: float) -> np.ndarray:
    most = np.max([each.communication for each in bounds.values()], axis=0)
    if any(each.communication.any() for other, each in bounds.items() if not other.splits):
        return most  # the model's own collectives would be counted with each axis
    along_one_axis = (
        [each.communication for other, each in bounds.items() if dict(other.splits).keys() == {axis}]
        for axis in GRAPH_AXES
    )
    return np.maximum(most, dispatching + sum(np.max(own, axis=0) for own in along_one_axis if own))


def _share(other: Form, form: Form) -> float:
    """The least share of the other's arithmetic that the form has."""
    return min(form.size / other.size, 1) * other.devices / form.devices


def _least_by(other: Form, chain: Chain, form: Form) -> Costs:
    """What one other form proves. The two directions leave out the communication, and the experts' products."""
    totals, samples = chain.totals, min(form.size / other.size, 1)
    least = Costs((totals - chain.in_experts).table * _share(other, form))
    least.forward -= least.communication / 2
    least.backward -= least.communication / 2
    # A larger group has less of the sequence, or fewer heads, to talk about along its other axes.
    talking = dict(other.splits).keys()
    alone = math.prod(other.degree(axis) / form.degree(axis) for axis in GRAPH_AXES if talking - {axis})
    least.communication = totals.communication * samples * alone
    state = totals.with_a_share_of_the_experts(other.degree(EXPERT) / form.degree(EXPERT))
    for name in Costs.OF_THE_STATE:
        setattr(least, name, getattr(state, name) * other.degree(TENSOR) / form.degree(TENSOR))
    return least


def _in_experts(other: Form, chain: Chain, form: Form) -> Costs:
    """The same for the experts' products. An expert that gets more rows may be quicker for each."""
    rows = min(form.rows_of_an_expert / other.rows_of_an_expert, 1)
    experts = other.degree(EXPERT) / form.degree(EXPERT)
    return Costs(chain.in_experts.table * rows * experts * other.degree(TENSOR) / form.degree(TENSOR))
