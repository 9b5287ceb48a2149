"""`SplitStages`: one submodule for each stage."""

import itertools
import operator

from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.ir import annotations
from fxcost.stages.dataflow import Dataflow
from fxcost.stages.modules import chained_modules
from fxcost.stages.placement import place


class SplitStages(PassBase):
    """Returns a graph that calls `stage_0`, `stage_1` and so on, as `PartitionStages` cut and recomputed them.

    Each takes the flat tuple of tensors that the one before returns, and shares the model's parameters.
    """

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp", "PartitionStages")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        costed, layout = annotations.peek(graph_module, "PartitionStages")
        tape, stages = costed.tape, costed.sketches(layout)
        flow = Dataflow(tape, tape.outputs)
        found = place([(step.module, step.op) for step in tape.steps], stages, flow)
        modules = chained_modules(flow, found.cuts, found.regions, [stage.state for stage in stages])

        root, graph = nn.Module(), fx.Graph()
        passed = tuple(graph.placeholder(argument.name) for argument in tape.arguments)
        for index, (module, following) in enumerate(itertools.zip_longest(modules, modules[1:])):
            root.add_module(f"stage_{index}", module)
            node = graph.call_module(f"stage_{index}", passed)
            node.meta["stage"] = index
            count = len(following.graph.find_nodes(op="placeholder")) if following else 0
            passed = tuple(graph.call_function(operator.getitem, (node, at)) for at in range(count))
        graph.output(node)
        return PassResult(fx.GraphModule(root, graph, "Stages"), True)
