"""Tracing a planned model again, for the device, the inputs and the mode at hand."""

import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Sequence

import torch
from torch import fx

from fxcost.capture.inputs import Inputs, example_from
from fxcost.capture.model_tapes import as_callable
from fxcost.capture.resizing import BatchSizes
from fxcost.errors import PlanError
from fxcost.exactness.separation import Method
from fxcost.ir.decisions import settled_by
from fxcost.ir.tape import Storage, Tape, Value
from fxcost.planner.patterns import pattern_behind
from fxcost.recipe.float8 import as_planned
from fxcost.recipe.microbatches import Batch, without_own_rewrites
from fxcost.recipe.options import Model, Recipe
from fxcost.recipe.rewrites import UNNAMED, Pass, Passes, as_passes, passes_for
from fxcost.recipe.road import Example, tape_by, with_passes
from fxcost.recipe.splitting import keeping_to, without_splits
from fxcost.records.plan import Exactness, PlanRecord
from fxcost.runtime.tracing.computations import Computation
from fxcost.runtime.weights.state import state_of
from fxcost.sharding.experts.loop_op import EXPERT_LOOP
from fxcost.stages.dataflow import Dataflow
from fxcost.stages.modules import chained_modules
from fxcost.stages.placement import StageCuts, buffers_read_elsewhere, check_model, place
from fxcost.torch_compat import internals


class Retracer:
    """`example` is the planned micro-batch and `recipe` the planned one, where the plan did not come from a file."""

    def __init__(
        self,
        plan: PlanRecord,
        model: Model,
        example: Example | None,
        recipe: Recipe | None,
        passes: Passes,
        exact: bool | None = None,
    ) -> None:
        self.exact = (plan.exactness or Exactness()).wanted if exact is None else bool(exact)
        self.plan, self.model, self._example = plan, as_callable(model), example
        if plan.autocast not in (None, "float16", "bfloat16"):
            raise PlanError(f"The plan's autocast, {plan.autocast!r}, is no 16-bit dtype. Plan again.")
        self.pattern = pattern_behind(plan.checked_schedule())
        recipe = recipe or Recipe()
        self.recipe = Recipe(
            autocast=getattr(torch, plan.autocast) if plan.autocast else None,
            opaque=(*plan.opaque, *(each for each in recipe.opaque if isinstance(each, type))),
            joins_chunks=True,
            groups_experts=any(op.op == EXPERT_LOOP for op in plan.report.ops),
            passes=tuple(
                keeping_to(plan.layout, as_planned(each, plan.report.ops)) for each in self._passes(recipe, passes)
            ),
        )
        self._as_written, self.own_rewrites = without_own_rewrites(self.recipe)
        self.has_users_passes = bool(self._as_written.passes)  # which may keep the graphs that they are given
        self.batch_sizes: dict[Hashable, BatchSizes] = {}

    def _passes(self, planned: Recipe, given: Passes) -> tuple[Pass, ...]:
        if given is None and any(record.name == UNNAMED for record in self.plan.passes):
            return () if isinstance(self.model, fx.GraphModule) else passes_for(self.plan.passes, ())
        return passes_for(self.plan.passes, planned.passes if given is None else as_passes(given))

    def agreeing(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, passes that choose by a stopwatch choose alike on every rank."""
        return settled_by(_first_answer)

    def batch(self, inputs: Inputs, size: int, computation: Computation, backward: bool, method: Method) -> Batch:
        with self.agreeing():
            recipe = dataclasses.replace(self._as_written, loss_fn=computation.loss_fn, backward=backward)
            return Batch(computation.on(self.model), inputs, size, recipe, method)

    def with_own_rewrites(self, tape: Tape) -> Tape:
        return with_passes(tape, self.own_rewrites)

    def trace_example(self) -> Tape:
        return tape_by(self.model, self._example or example_from(self.plan.inputs), without_splits(self.recipe))

    def checked_state(self) -> dict[str, torch.Tensor]:
        state = state_of(self.model, self.trace_example)
        check_model(self.plan, state)
        return state

    def placed(
        self, tape: Tape, roots: Sequence[Value] | None = None, updated: Collection[Storage] = ()
    ) -> tuple[Dataflow, StageCuts]:
        """The plan's cuts in this tape. `updated` are buffers that a step writes to after its stages.

        A buffer that the plan gives some ranks alone, such as one that only training writes to, must be read there.
        """
        ops, fixed = [(op.module, op.op) for op in self.plan.report.ops], set[Storage]()
        while True:
            flow = Dataflow(tape, tape.outputs, roots, fixed=fixed)
            flow.written.update(updated)
            cuts = place(ops, self.plan.stages, flow)
            if not (strays := buffers_read_elsewhere(self.plan.stages, flow, cuts.cuts)):
                return flow, cuts
            fixed = fixed | strays

    def chained(self) -> list[fx.GraphModule]:
        self.checked_state()
        tape = self.trace_example()
        flow, cuts = self.placed(tape)
        return chained_modules(flow, *cuts, [stage.state for stage in self.plan.stages])


def _first_answer(question: str, answer: str) -> str:
    """That of whichever rank gives one first. No rank waits for another."""
    return internals.default_store().compare_set(f"fxcost/{question}", "", answer).decode()
