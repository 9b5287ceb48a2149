"""`BackwardCost`: the MACs and FLOPs of what autograd would run."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.costs.counts.backward import Action, BackwardStep, backward_pass, seeds_of
from fxcost.costs.counts.counting import Calls, Counter, restated, unknown_ops, warn_of_unknown
from fxcost.ir import annotations
from fxcost.ir.edits import with_edits
from fxcost.ir.tape import Tape
from fxcost.passes.shape_prop import shapes
from fxcost.records.report import Cost


class BackwardCounts(NamedTuple):
    """The calls and the costs have an entry for each step of the tape."""

    calls: tuple[Calls, ...]
    costs: tuple[Cost, ...]
    recompute_calls: tuple[Calls, ...]
    recompute_costs: tuple[Cost, ...]
    actions: Sequence[Action] = ()  # of the backward pass that was counted


class BackwardCost(PassBase):
    """Sets `node.meta["backward"]` and `node.meta["recompute"]` to an `fxcost.Cost` each.

    Backward starts from the output's `loss`, or else from every output that needs a gradient.
    """

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp", "CountFlops")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        forward = annotations.peek(graph_module, "CountFlops")
        counts, steps = count_backward(forward.tape, forward.counter), forward.tape.steps
        annotations.put(graph_module, "BackwardCost", counts)
        annotations.label_nodes(graph_module, "backward", zip(steps, counts.costs, strict=True), Cost())
        annotations.label_nodes(graph_module, "recompute", zip(steps, counts.recompute_costs, strict=True), Cost())
        warn_of_unknown(unknown_ops(counts.calls))
        return PassResult(graph_module, False)


def backward_counts(graph_module: fx.GraphModule, tape: Tape) -> BackwardCounts:
    """This pass's result, as `forward_counts` gives that of `CountFlops`. Nothing at all if it has not run."""
    counts: BackwardCounts | None = annotations.peek(graph_module, "BackwardCost")
    if counts is None:
        no_calls, no_costs = ((),) * len(tape.steps), (Cost(),) * len(tape.steps)
        counts = BackwardCounts(calls=no_calls, costs=no_costs, recompute_calls=no_calls, recompute_costs=no_costs)
    elif tape is not shapes(graph_module):
        counts = count_backward(tape, annotations.peek(graph_module, "CountFlops").counter)
    costs = with_edits(graph_module, "backward", tape, counts.costs)
    again = with_edits(graph_module, "recompute", tape, counts.recompute_costs)
    return BackwardCounts(
        calls=restated(tape, counts.calls, counts.costs, costs),
        costs=tuple(costs),
        recompute_calls=restated(tape, counts.recompute_calls, counts.recompute_costs, again),
        recompute_costs=tuple(again),
    )


def count_backward(tape: Tape, counter: Counter) -> BackwardCounts:
    calls: list[Calls] = [()] * len(tape.steps)
    again: list[Calls] = [()] * len(tape.steps)
    actions = backward_pass(tape.steps, seeds_of(tape))
    for action in actions:
        if isinstance(action, BackwardStep):
            calls[action.step.index] = counter.backward(action)
        else:
            for step, count in action.calls():
                again[step.index] += counter.recompute(step, count)

    def costs(lists: list[Calls]) -> tuple[Cost, ...]:
        return tuple(counter.cost(tape, step, each) for step, each in zip(tape.steps, lists, strict=True))

    return BackwardCounts(tuple(calls), costs(calls), tuple(again), costs(again), actions)
