"""`BackwardCost`: the MACs and FLOPs of what autograd would run."""

from typing import NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.costs.counts.backward import BackwardStep, backward_pass, seeds_of
from fxcost.costs.counts.counting import Calls, Counter, unknown_ops, warn_of_unknown
from fxcost.ir import annotations
from fxcost.ir.tape import Tape
from fxcost.records.report import Cost


class BackwardCounts(NamedTuple):
    """Each tuple has an entry for each step of the tape."""

    calls: tuple[Calls, ...]
    costs: tuple[Cost, ...]
    recompute_calls: tuple[Calls, ...]
    recompute_costs: tuple[Cost, ...]


class BackwardCost(PassBase):
    """Sets `node.meta["backward"]` and `node.meta["recompute"]` to records with `macs` and `flops`.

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


def count_backward(tape: Tape, counter: Counter) -> BackwardCounts:
    calls: list[Calls] = [()] * len(tape.steps)
    again: list[Calls] = [()] * len(tape.steps)
    for action in backward_pass(tape.steps, seeds_of(tape)):
        if isinstance(action, BackwardStep):
            calls[action.step.index] = counter.backward(action)
        else:
            for step, count in action.calls():
                again[step.index] += counter.recompute(step, count)

    def costs(lists: list[Calls]) -> tuple[Cost, ...]:
        return tuple(counter.cost(tape, step, each) for step, each in zip(tape.steps, lists, strict=True))

    return BackwardCounts(tuple(calls), costs(calls), tuple(again), costs(again))
