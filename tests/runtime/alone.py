"""One gloo rank in this process, and a comparison of its pipeline with an eager run."""

import contextlib
import copy
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

import fxcost
from fxcost.errors import FxcostWarning

X = torch.randn(8, 6, generator=torch.Generator().manual_seed(1))
LABELS = torch.tensor([-100, -100, 0, 1, 2, -100, 3, 4])


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))


class Around(nn.Module):
    """`function(self, *inputs)`, with an MLP as `self.net`."""

    def __init__(self, function):
        super().__init__()
        self.net, self.function = mlp(), function

    def forward(self, *inputs):
        return self.function(self, *inputs)


def plan_for(model, args=(X,), target=LABELS, loss_fn=cross_entropy, **options):
    options = {"ranks": 1, "microbatches": 4, "device": "a100", "measurements": None} | options
    return fxcost.plan(model, args, loss_fn=loss_fn, target=target, **options)


@contextlib.contextmanager
def our_warnings():
    """Yields a list, which holds their texts afterwards."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is FxcostWarning]


def flat_gradient(model):
    grads = (torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters())
    return torch.cat([grad.flatten() for grad in grads])


def error_of(pipe, model, args=(X,), target=LABELS, loss_fn=cross_entropy):
    """The relative error of one step's loss or gradient, whichever is larger."""
    model.zero_grad()
    reference = copy.deepcopy(model)
    found = pipe.step(args, target=target)
    expected = loss_fn(reference(*args), target) if loss_fn else reference(*args)
    expected = expected[0] / expected[1] if isinstance(expected, tuple) else expected
    expected.backward()
    pairs = (found, expected.detach()), (flat_gradient(model), flat_gradient(reference))
    errors = [(ours - theirs).norm() / theirs.norm().clamp(min=1e-2) for ours, theirs in pairs]
    return max(float(error.nan_to_num(torch.inf)) for error in errors)


class Trial(NamedTuple):
    error: float
    when_planning: list[str]
    when_training: list[str]


def trial(model, args=(X,), target=LABELS, loss_fn=cross_entropy, **options):
    with our_warnings() as when_planning:
        plan = plan_for(model, args, target, loss_fn, **options)
    with our_warnings() as when_training:
        error = error_of(plan.pipeline(model), model, args, target, loss_fn)
    return Trial(error, when_planning, when_training)
