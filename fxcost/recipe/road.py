"""Following a recipe: trace the model, run the passes, cost the result."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxcost.capture.graph_tapes import is_current, tape_of
from fxcost.capture.model_tapes import record
from fxcost.errors import FxcostWarning, TraceError, UsageError
from fxcost.ir import annotations, trees
from fxcost.ir.tape import Tape
from fxcost.passes import BackwardCost, CountFlops, EstimateMemory, EstimateTime, ShardExperts
from fxcost.passes.shape_prop import backend_of, graph_with_shapes, label_shapes, shapes
from fxcost.recipe.changes import GraphSummary
from fxcost.recipe.chunk_loops import without_chunk_loops
from fxcost.recipe.expert_loops import with_loops_as_calls
from fxcost.recipe.options import Costing, Model, Recipe
from fxcost.recipe.rewrites import Pass, name_of, run_pass

Example = tuple[Any, Any, Any]  # args, kwargs and target


def annotate(model: Model, example: Example, recipe: Recipe, as_eager: bool = False) -> fx.GraphModule:
    """The model's graph for this example, rewritten by the recipe's passes and annotated with its costs."""
    return annotate_tape(traced(model, example, recipe, as_eager), recipe)


def annotate_tape(tape: Tape, recipe: Recipe, timed: bool = True) -> fx.GraphModule:
    """The road from `traced` on. The graph takes the tape for its own. Unless `timed`, the caller does that."""
    graph_module = _rewritten(tape, recipe)
    if recipe.costing:
        _cost(graph_module, recipe.costing, timed, may_be_edited=bool(recipe.passes))
        warn_of(shapes(graph_module))
    return graph_module


def tape_by(model: Model, example: Example, recipe: Recipe) -> Tape:
    """The tape of `annotate`'s graph. Where no pass is to read that graph, it is never built."""
    tape = traced(model, example, recipe)
    return shapes(_rewritten(tape, recipe)) if recipe.passes else tape


def with_passes(tape: Tape, passes: Sequence[Pass]) -> Tape:
    """The rest of the road, for a tape that has come part of the way."""
    return shapes(_rewritten(tape, Recipe(passes=tuple(passes)))) if passes else tape


def warn_of(tape: Tape) -> None:
    for message in tape.warnings:
        warnings.warn(message, FxcostWarning, stacklevel=5)


def traced(model: Model, example: Example, recipe: Recipe, as_eager: bool = False, may_end_early: bool = False) -> Tape:
    args, kwargs, target = example
    tracing: Callable[[], Tape] = functools.partial(
        record,
        model,
        args,
        kwargs,
        backend=backend_of(recipe.costing.device) if recipe.costing else None,
        grad=recipe.backward,
        autocast=recipe.autocast,
        loss_fn=recipe.loss_fn,
        target=target,
        opaque=recipe.opaque,
        as_eager=as_eager,
        may_end_early=may_end_early,
    )
    groups = recipe.groups_experts or any(isinstance(each, ShardExperts) for each in recipe.passes)
    if recipe.joins_chunks:
        samples = {length for tensor in trees.flatten(example).tensors for length in tensor.shape[:1]}
        tracing = functools.partial(without_chunk_loops, tracing, samples)
    tape = with_loops_as_calls(tracing) if groups else tracing()
    tape.warnings += recipe.notes
    if empty := [value for value in tape.inputs[:1] if value.spec.shape[:1] == (0,)]:
        raise UsageError(f"The batch is empty: {empty[0].name} is {empty[0].spec}. Give at least one sample.")
    if not any(step.effect.calls for step in tape.steps):
        if tape.failure:
            raise tape.failure
        raise UsageError(f"{tape.name} ran no op on these inputs, so there is nothing to cost. Check its forward.")
    return tape


def _rewritten(tape: Tape, recipe: Recipe) -> fx.GraphModule:
    graph_module = graph_with_shapes(tape)
    changes = []
    for each in recipe.passes:
        before = GraphSummary.of(graph_module)
        graph_module, outcome = run_pass(each, graph_module)
        _refresh(graph_module, tape, each)
        changes.append(before.change_to(GraphSummary.of(graph_module), name_of(each), outcome.replaced))
        if tape.grad:
            shapes(graph_module).departures += outcome.problems
            shapes(graph_module).warnings += outcome.problems
    annotations.put(graph_module, "changes", changes)
    annotations.put(graph_module, "recipe", recipe)
    shapes(graph_module).rewritten = False
    return graph_module


def _refresh(graph_module: fx.GraphModule, first: Tape, last: Pass) -> None:
    """Record the graph again if the pass has changed it, or has left it recorded for another device."""
    tape = shapes(graph_module)
    if tape and tape.backend == first.backend and is_current(tape, graph_module):
        return
    try:
        label_shapes(graph_module, tape_of(graph_module, backend=first.backend))
    except TraceError as error:
        raise TraceError(f"After the pass {name_of(last)}, {error}") from error


def _cost(graph_module: fx.GraphModule, costing: Costing, timed: bool, may_be_edited: bool) -> None:
    """Figures that a user's pass has set on nodes stay, and the later figures follow from them."""
    chain = (
        (CountFlops(rules=costing.rules, discount_masked=costing.discount_masked), ("forward",)),
        (BackwardCost(), ("backward", "recompute")),
        (EstimateMemory(costing.device, optimizer=costing.optimizer), ()),
        (EstimateTime(costing.device, measurements=costing.measurements), ("time",)),
    )
    for each, keys in chain if timed else chain[:-1]:
        edited = {key: annotations.edits(graph_module, key) for key in keys if may_be_edited}
        each.call(graph_module)
        for node in graph_module.graph.nodes if any(edited.values()) else ():
            node.meta.update({key: records[node.name] for key, records in edited.items() if node.name in records})
