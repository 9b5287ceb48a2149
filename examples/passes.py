"""The passes in torch's PassManager, on a graph from `torch.fx.symbolic_trace`."""

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_manager import PassManager

from fxcost.passes import (
    BackwardCost,
    CountFlops,
    EstimateMemory,
    EstimateTime,
    PartitionStages,
    ShapeProp,
    SplitStages,
)

model = nn.Sequential(
    nn.Conv2d(3, 64, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(64, 128, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Conv2d(128, 128, 3, padding=1),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(128, 10),
)
x = torch.randn(8, 3, 32, 32)

costing = [ShapeProp(x), CountFlops(), BackwardCost(), EstimateMemory("a100-80gb"), EstimateTime("a100-80gb")]
graph = PassManager([*costing, PartitionStages(2)])(fx.symbolic_trace(model)).graph_module

for node in graph.graph.find_nodes(op="call_module"):
    forward, time = node.meta["forward"], node.meta["time"]
    print(
        f"stage {node.meta['stage']}  {type(graph.get_submodule(node.target)).__name__:<18}"
        f"{tuple(node.meta['val'].shape)!s:<18}{forward.macs:>13,} MACs {time.forward * 1e6:6.1f} µs, {time.bound}"
    )
print(f"peak memory: {graph.meta['memory'].peak:,} bytes")

staged = SplitStages()(graph).graph_module
torch.testing.assert_close(staged(x), model(x))
print("the chained stages give the model's output")
