"""A large model of equal blocks, costed from a few of them. It is traced at two sizes, and the others follow."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from fxcost.capture.graph_tapes import example_of, graph_of, tape_of
from fxcost.capture.inputs import Inputs
from fxcost.capture.resizing import batch_sizes, resized
from fxcost.costs.time.communication import collective_bytes, dispatch_time, is_dispatch
from fxcost.errors import FxcostError
from fxcost.hardware.device import Device
from fxcost.ir.repeats import Abridged, abridged
from fxcost.passes import EstimateTime
from fxcost.passes.estimate_time import step_calls
from fxcost.passes.partition_stages import costed_ops
from fxcost.passes.shape_prop import shapes
from fxcost.planner.chain import LARGE, Chain
from fxcost.planner.forms import Form
from fxcost.planner.tiling import tiled
from fxcost.recipe.microbatches import without_own_rewrites
from fxcost.recipe.options import Recipe
from fxcost.recipe.road import annotate_tape
from fxcost.recipe.splitting import with_splits
from fxcost.records.mesh import CONTEXT, EXPERT, TENSOR
from fxcost.search.tapes import Tapes


class Sketches:
    """Blocks are compared after the user's passes, so a pass that treats them alike leaves them equal."""

    def __init__(self, tapes: Tapes, inputs: Inputs, recipe: Recipe, timers: Sequence[EstimateTime]) -> None:
        self._tapes = tapes
        self._inputs = inputs
        self._after_the_users = dataclasses.replace(recipe, passes=without_own_rewrites(recipe)[1])
        self._timers = timers
        self._short: dict[int, Abridged | None] = {}  # by size
        self._traced: dict[int, Abridged] = {}  # those of them that come from the model's own code
        self._dispatched: Counter[float] = Counter()  # the bytes, for each sample, of the all-to-alls to experts
        self._devices: Sequence[Device] = ()

    @property
    def exist(self) -> bool:
        return bool(self._traced)

    def chain(self, form: Form) -> Chain | None:
        """None where the model has to be costed whole."""
        try:
            if (short := self._at(form.size)) is None:
                return None
            graph_module = annotate_tape(short.tape, with_splits(self._after_the_users, form.splits), timed=False)
            order = short.order(shapes(graph_module))
            costed = costed_ops(graph_module, "plan", [timer.estimate(graph_module, order) for timer in self._timers])
            start, stop = costed.positions([short.first, short.following])
        except FxcostError:  # costing it whole will tell whether the fault is the model's
            return None
        if not self._dispatched and dict(form.splits).keys() == {EXPERT}:
            calls = step_calls(graph_module, costed.devices[0])
            every = (each.call for at in order for each in (*calls.forward[at], *calls.backward[at]))
            self._dispatched = Counter(collective_bytes(call) / form.size for call in every if is_dispatch(call))
            self._devices = costed.devices
        return tiled(costed.chain, start, stop, short.copies)

    def dispatching(self, form: Form) -> float:
        """The seconds of its all-to-alls, whose bytes follow from any one sketch with split experts. Else zero."""
        samples, stride = form.size / form.degree(CONTEXT), form.degree(TENSOR)
        group = range(0, form.degree(EXPERT) * stride, stride)
        times = (
            sum(count * dispatch_time(samples * size, device, group) for size, count in self._dispatched.items())
            for device in self._devices
        )
        return min(times, default=0.0)

    def _at(self, size: int) -> Abridged | None:
        if size not in self._short:
            is_hopeless = bool(self._short) and not self._traced
            self._short[size] = None if is_hopeless else self._derived(size) or self._abridged(size)
        return self._short[size]

    def _abridged(self, size: int) -> Abridged | None:
        if len(self._tapes.raw(size).steps) < LARGE:
            return None
        tape = self._tapes.after_the_users(size)
        if short := None if self._tapes.have_set_figures else abridged(tape):
            self._traced[size] = short
        return short and _recorded(short)

    def _derived(self, size: int) -> Abridged | None:
        """Two traces that make the same calls show which of their arguments are sizes of the batch."""
        if not self._traced:
            return None
        whole = self._inputs.size
        if whole not in self._short:  # the proof of exactness needs this trace anyway
            self._short[whole] = None
            self._short[whole] = self._abridged(whole)
        if size == whole or not (largest := self._traced.get(whole)):
            return self._short.get(size)
        # Models take short cuts for one sample. Of the other sizes the smallest is the likeliest to be costed whole.
        if size > (smallest := next(each for each in range(2, whole + 1) if whole % each == 0)):
            self._at(smallest)
        args, kwargs, target = self._inputs.part(0, size).tree
        given = [*args, *kwargs.values(), target][: len(largest.tape.arguments)]
        for other, short in self._traced.items():
            sizes = other < whole and batch_sizes(largest.tape, short.tape, whole // other)
            if sizes and (tape := resized(largest.tape, sizes._replace(parts=whole // size), given)):
                return _recorded(largest._replace(tape=tape))
        return None


def _recorded(short: Abridged) -> Abridged:
    """With a tape of its own, in which no value belongs to a block that was left out."""
    return short._replace(tape=tape_of(graph_of(short.tape), *example_of(short.tape)))
