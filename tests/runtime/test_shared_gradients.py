"""Models in which autograd lets gradients share memory, or forms them late, against one eager backward."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxcost.errors import UsageError
from fxcost.torch_compat.leaves import shares_memory
from tests.runtime.alone import one_rank
from tests.runtime.ranks import assert_same_gradients, make_plan, on_ranks, unsplit


class Negating(torch.autograd.Function):
    """Its backward writes to its gradient without torch knowing, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        return -x

    @staticmethod
    def backward(ctx, grad):
        grad.data.neg_()
        return grad


def hooked(self, h):
    (other := h * 2).register_hook(torch.Tensor.neg_)
    return other + self.layer(h)


MIDDLES = {
    "positions": lambda self, h: self.layer(h) + self.positions[None],
    "two views": lambda self, h: h @ (self.flat.view(8, 8) + self.other.view(8, 8)),
    "a weight and a change to it": lambda self, h: h @ self.weight + h @ (self.weight + self.flat.view(8, 8)),
    "a backward that writes": lambda self, h: Negating.apply(h) + self.layer(h),
    "reentrant": lambda self, h: checkpoint(lambda h: self.layer(h) @ self.weight, h, use_reentrant=True),
    "a parameter as input": lambda self, h: h + self.layer(self.positions),
}


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.first, self.layer, self.last = (nn.Linear(8, 8) for _ in range(3))
        for name, shape in {"positions": (3, 8), "weight": (8, 8), "other": (8, 8), "flat": (64,)}.items():
            self.register_parameter(name, nn.Parameter(0.3 * torch.randn(shape)))

    def forward(self, x):
        return self.last(self.middle(self, self.first(x).tanh()).tanh()).square().mean()


def _check(names, samples=4, **options):
    for name in names:
        model, x = Net(MIDDLES[name]), torch.randn(samples, 3, 8)
        reference, _ = unsplit(model, x)
        pipe = make_plan(model, x, **options).pipeline(model)
        for times in (1, 2):
            pipe.step(x)
            try:
                assert_same_gradients(pipe, reference, times)
            except AssertionError as error:
                error.add_note(f"with {name} and {options}")
                raise


@pytest.mark.parametrize(("name", "schedule"), [*((name, "zb-h1") for name in MIDDLES), ("two views", "1f1b")])
def test_on_one_rank(name, schedule):
    with one_rank():
        _check([name], microbatches=4, schedule=schedule)


def _on_two():
    _check(["positions"], microbatches=4, schedule="zb-h1", split=["layer"])
    _check(["positions", "two views"], samples=2, microbatches=1, data_parallel=2)
    sharded = {"data_parallel": 2, "microbatches": 2, "schedule": "zb-h1"}
    _check(["a parameter as input", "a weight and a change to it", "reentrant"], **sharded, shard="full")
    _check(["two views"], **sharded, shard="state")


def test_in_a_pipeline_and_over_replicas():
    on_ranks(2, _on_two)


def test_a_hook_that_writes_to_a_gradient_that_is_still_needed_is_refused():
    model, x = Net(hooked), torch.randn(4, 3, 8)
    with one_rank(), pytest.raises(UsageError, match="wrote to a gradient in place"):
        make_plan(model, x, microbatches=4, schedule="zb-h1").pipeline(model).step(x)


def test_only_memory_that_another_tensor_uses_counts_as_shared():
    assert not shares_memory(torch.ones(4))
    view = torch.ones(4).view(2, 2)
    assert not shares_memory(view)
    whole = torch.ones(4)
    assert shares_memory(whole.view(2, 2)) and shares_memory(whole.detach())
    halves = torch.ones(4).chunk(2)
    assert shares_memory(halves[0])
