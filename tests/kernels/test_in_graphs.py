"""Our kernels trace, cost and split like any other op."""

import pytest
import torch
from torch import nn

import fxcost
from fxcost.kernels import matmul, reduce
from tests.oracle import gradients, real_memory


class Layers(nn.Module):
    def __init__(self, product=matmul):
        super().__init__()
        self.weights, self.product = nn.ParameterList(torch.randn(16, 16) / 4 for _ in range(4)), product

    def forward(self, x):
        for weight in self.weights:
            x = self.product(x, weight.T).tanh()
        return reduce(x, "max", -1) + reduce(x, "sumsq", -1)


@pytest.mark.parametrize(("device", "autocast"), [("cpu", None), ("cpu", torch.bfloat16), ("h100", torch.bfloat16)])
def test_matmul_costs_what_torchs_does(device, autocast):
    x = torch.randn(4, 8, 16)
    ours, theirs = (
        fxcost.analyze(Layers(each), x, device=device, autocast=autocast) for each in (matmul, torch.matmul)
    )
    assert (ours.forward.macs, ours.backward.macs, ours.unknown_ops) == (4 * 32 * 256, 7 * 32 * 256, {})
    assert ours.memory.saved == theirs.memory.saved
    assert ours.step_time == pytest.approx(theirs.step_time, rel=0.05)


def test_traced_and_split_graphs_give_the_gradients():
    model, x = Layers(), torch.randn(4, 8, 16)
    stages = fxcost.plan(model, x, ranks=2, device="h100", microbatches=1, stages_per_rank=1).split(model)
    for function in (fxcost.trace(model, x), torch.fx.symbolic_trace(model), lambda x: stages[1](*stages[0](x))):
        torch.testing.assert_close(gradients(function, model, (x,)), gradients(model, model, (x,)))
    assert fxcost.analyze(model, x, device="cpu").memory.saved == real_memory(model, (x,)).saved
