"""Plans that earlier releases saved still train. The fixtures are never regenerated."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fxcost
from tests.runtime.ranks import assert_same_gradients, mse, on_ranks, unsplit

FIXTURES = Path(__file__).parent.parent / "fixtures"


def layers():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))
    return model, torch.randn(4, 8), torch.randn(4, 4)


def mlps():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2)))
    return model, torch.randn(8, 4, 8), torch.randn(8, 4, 8)


def _trains(name, build):
    model, x, y = build()
    reference, loss = unsplit(model, x, loss_fn=mse, target=y)
    pipe = fxcost.load(FIXTURES / name).pipeline(model, loss_fn=mse)
    torch.testing.assert_close(pipe.step(x, target=y), loss)
    assert_same_gradients(pipe, reference)


@pytest.mark.parametrize(("name", "build", "processes"), [("plan-v1.json", layers, 2), ("plan-v1-mesh.json", mlps, 4)])
def test_a_released_plan_gives_the_model_s_gradients(name, build, processes):
    on_ranks(processes, _trains, name, build)
