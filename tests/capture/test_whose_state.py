"""Modules and weights that are reached in unusual ways are still charged, or refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import fxcost
from tests import oracle

CPU = {"device": "cpu", "measurements": None}


def test_a_module_called_through_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 7), Doubled(7, 3)

        def forward(self, x):
            return self.second.forward(self.first.forward(x))

    model = Model()
    modules = fxcost.analyze(model, torch.randn(4, 6), **CPU).modules
    assert (modules["first"].forward.macs, modules["second"].forward.macs) == (4 * 6 * 7, 4 * 7 * 3)
    assert "forward" not in vars(model.first)


def test_a_compiled_graph_has_the_models_weights():
    model, x, found = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 8)), torch.randn(8, 64), []

    def backend(graph, examples):
        found.append(fxcost.analyze(graph, tuple(examples), **CPU))
        return graph.forward

    torch.compile(model, backend=backend)(x)
    expected = fxcost.analyze(model, x, **CPU)
    assert found[0].params == sum(param.numel() for param in model.parameters())
    for part in ("params", "buffers", "grads", "optimizer", "saved"):
        assert getattr(found[0].memory, part) == getattr(expected.memory, part)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "hook", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_weight_that_a_hook_stores_is_in_the_peak(hook):
    model, x = nn.Sequential(*(hook(nn.Linear(128, 128, bias=False)) for _ in range(8))), torch.randn(2, 128)
    peak = fxcost.analyze(model, x, optimizer=None, **CPU).memory.peak
    assert peak == pytest.approx(oracle.real_memory(model, (x,)).peak, rel=0.03)


@pytest.mark.parametrize("how", ["fully_shard", "DTensor"])
def test_a_sharded_model_is_refused_and_still_runs(how, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model, x, mesh = nn.Sequential(nn.Linear(8, 6)), torch.randn(4, 8), init_device_mesh("cpu", (1,))
        if how == "fully_shard":
            fully_shard(model, mesh=mesh)
        else:
            parallelize_module(model, mesh, {"0": ColwiseParallel()})
        before = model(x)
        for given in (model, lambda x: model(x)):
            with pytest.raises(fxcost.FxcostError, match=how):
                fxcost.analyze(given, x, **CPU)
        before.sum().backward()
        torch.testing.assert_close(model(x), before)
    finally:
        dist.destroy_process_group()
