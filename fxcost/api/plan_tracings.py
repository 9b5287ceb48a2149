"""The model, traced and costed for each size of micro-batch and tensor degree that a search asks for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from fxcost.capture.inputs import Inputs
from fxcost.errors import GuardError, TraceError, UsageError
from fxcost.hardware.device import Device
from fxcost.passes import EstimateTime
from fxcost.passes.partition_stages import costed_ops, follow_stages, has_stages
from fxcost.planner.choices import Choices
from fxcost.planner.forms import Form
from fxcost.recipe.options import Recipe
from fxcost.recipe.road import annotate
from fxcost.recipe.tensor_parallel import with_tensor_parallel
from fxcost.stages.costing import CostedOps


class Tracing(NamedTuple):
    graph_module: fx.GraphModule
    costed: CostedOps


class Tracings:
    """The model may refuse some sizes, as BatchNorm does 1."""

    def __init__(self, model: Any, inputs: Inputs, kinds: Sequence[Device], recipe: Recipe) -> None:
        self._model, self._inputs, self._recipe = model, inputs, recipe
        measurements = recipe.costing.measurements if recipe.costing else None
        self._other_kinds = [EstimateTime(device, measurements=measurements) for device in kinds[1:]]
        self._cuts: tuple[str, ...] | None = None  # those that the recipe's passes have set
        self.traced: dict[Form, Tracing] = {}
        self._refused: dict[Form, Exception] = {}

    def costed(self, form: Form) -> CostedOps | None:
        if form not in self.traced and form not in self._refused:
            recipe = with_tensor_parallel(self._recipe, form.tensor)
            try:
                graph_module = annotate(self._model, self._inputs.part(0, form.size).tree, recipe)
            except (TraceError, GuardError) as error:
                self._refused[form] = error
                return None
            others = [each.estimate(graph_module) for each in self._other_kinds]
            costed = costed_ops(graph_module, "plan", others=others)
            if self._recipe.passes and has_stages(graph_module):
                self._cuts = follow_stages(graph_module, costed)
            self.traced[form] = Tracing(graph_module, costed)
        return self.traced[form].costed if form in self.traced else None

    def following_the_passes(self, choices: Choices, forms: Sequence[Form]) -> Choices:
        """A pass that gives nodes their stages has chosen the cuts."""
        if not self._recipe.passes or not any(map(self.costed, sorted(forms))) or self._cuts is None:
            return choices
        if choices.split != "auto":
            raise UsageError("A pass sets node.meta['stage'], and `split` names cuts too. Give one or the other.")
        return choices._replace(split=self._cuts)

    def notes(self, chosen: Form) -> list[str]:
        """Why the whole batch goes in one piece, where the model refused every smaller one."""
        if self._refused and chosen.size == self._inputs.size == min(self.traced).size:
            return [f"No smaller micro-batch could be traced: {self._refused[max(self._refused)]}"]
        return []

    def raise_if_all_failed(self) -> None:
        if self._refused and not self.traced:
            raise self._refused[max(self._refused)]
