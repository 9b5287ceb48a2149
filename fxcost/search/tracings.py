"""The model, costed in each form that a search asks for: whole, or as a sketch."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from fxcost.capture.inputs import Inputs
from fxcost.errors import GuardError, NotExact, TraceError, UsageError
from fxcost.exactness.separation import Separation
from fxcost.hardware.device import Device
from fxcost.ir import collector
from fxcost.passes import EstimateTime
from fxcost.passes.partition_stages import costed_ops, follow_stages, has_stages
from fxcost.planner.chain import Chain, MeetingCost
from fxcost.planner.choices import Choices
from fxcost.planner.forms import Form
from fxcost.recipe.microbatches import without_own_rewrites
from fxcost.recipe.options import Model, Recipe
from fxcost.recipe.road import annotate_tape
from fxcost.recipe.splitting import with_splits
from fxcost.search.proofs import Proofs
from fxcost.search.sketches import Sketches
from fxcost.search.tapes import Tapes
from fxcost.stages.costing import CostedOps


class Tracing(NamedTuple):
    graph_module: fx.GraphModule
    costed: CostedOps
    separation: Separation | None = None  # of a graph that has been made exact


class Tracings:
    """The model may refuse some sizes, as BatchNorm does 1. With `proofs`, the graphs are those that train exactly."""

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        kinds: Sequence[Device],
        recipe: Recipe,
        proofs: Proofs | None = None,
        tapes: Tapes | None = None,
    ) -> None:
        self.proofs = proofs
        self._model = model
        self._inputs = inputs
        self._kinds = kinds
        self._recipe = recipe
        measurements = recipe.costing.measurements if recipe.costing else None
        self._timers = [EstimateTime(device, measurements=measurements) for device in kinds]
        self._cuts: tuple[str, ...] | None = None  # those that the recipe's passes have set
        self.traced: dict[Form, Tracing] = {}
        self._refused: dict[Form, Exception] = {}
        self.tapes = tapes or Tapes(model, inputs, recipe)
        self._sketches = Sketches(self.tapes, inputs, recipe, self._timers)
        self.dispatching = self._sketches.dispatching

    def costed(self, form: Form) -> CostedOps | None:
        if form not in self.traced and form not in self._refused:
            try:
                graph_module, meeting, separation = self._graph(form)
            except (TraceError, GuardError, NotExact) as error:
                self._refused[form] = error
                return None
            collector.sweep()  # the graphs that passes have replaced
            others = [timer.estimate(graph_module) for timer in self._timers[1:]]
            costed = costed_ops(graph_module, "plan", [None, *others])
            costed.chain.meeting = meeting
            if self._recipe.passes and has_stages(graph_module):
                self._cuts = follow_stages(graph_module, costed)
            self.traced[form] = Tracing(graph_module, costed, separation)
        return self.traced[form].costed if form in self.traced else None

    def _graph(self, form: Form) -> tuple[fx.GraphModule, MeetingCost, Separation | None]:
        if self.proofs:
            return self.proofs.graph(form)
        tape = self.tapes.for_the_passes(form.size)
        return annotate_tape(tape, with_splits(self._recipe, form.splits)), MeetingCost(), None

    def sketch(self, form: Form) -> Chain | None:
        """None where the model has to be costed whole."""
        if self.proofs or form in self.traced:
            return None
        if chain := self._sketches.chain(form):
            collector.sweep()  # its graphs
        return chain

    def following_the_passes(self, choices: Choices, forms: Sequence[Form]) -> Choices:
        """A pass that gives nodes their stages has chosen the cuts. No such model is sketched."""
        if not without_own_rewrites(self._recipe)[0].passes or self.sketch(min(forms)):
            return choices
        if not any(map(self.costed, sorted(forms))) or self._cuts is None:
            return choices
        if choices.split != "auto":
            raise UsageError("A pass sets node.meta['stage'], and `split` names cuts too. Give one or the other.")
        return choices._replace(split=self._cuts)

    def without_checkpoints(self) -> "Tracings | None":
        """The same, as if the model had no checkpoints of its own. None if it has none."""
        if not any(step.regions for tape in self.tapes.finished.values() for step in tape.steps):
            return None
        other = Tracings(self._model, self._inputs, self._kinds, self._recipe)
        other.tapes.keeps_checkpoints = False
        return other

    def costed_by(self, recipe: Recipe) -> "Tracings":
        """The same traces under a recipe that differs only in how it costs them."""
        return Tracings(self._model, self._inputs, self._kinds, recipe, tapes=self.tapes)

    def notes(self, chosen: Form) -> list[str]:
        """Why the whole batch goes in one piece, where the model refused every smaller one."""
        if self._refused and not self.proofs and chosen.size == self._inputs.size == min(self.tapes.accepted):
            return [f"No smaller micro-batch could be traced: {self._refused[max(self._refused)]}"]
        return []

    def raise_if_all_failed(self) -> None:
        if self._refused and not (self.traced or self._sketches.exist):
            raise self._refused[max(self._refused)]
