"""Analysis changes nothing of the user's, and nothing of torch's."""

import contextlib
import copy
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import fxcost
from fxcost.errors import FxcostWarning, TraceError
from fxcost.records import limits
from fxcost.torch_compat import internals
from tests import zoo

PATCHED = [
    internals.MODULE_CALL,
    internals.MODULE_BACKWARD_HOOKS,
    internals.MODULE_BACKWARD_PRE_HOOKS,
    internals.FUNCTION_LOOKUP,
    *internals.SCRIPT_CALLS,
    internals.CHECKPOINT_GENERATOR,
]


def global_state():
    return (
        [vars(owner).get(name) for owner, name in PATCHED],
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.is_grad_enabled(),
        gc.isenabled(),
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        torch.is_autocast_cache_enabled(),
        torch.get_rng_state().tolist(),
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
    )


class Busy(nn.Module):
    def __init__(self, failure=None):
        super().__init__()
        self.linear, self.norm, self.failure = nn.Linear(8, 8), nn.BatchNorm1d(8), failure
        self.cache, self.history, self.calls = {}, [[0]], 0

    def forward(self, x, notes):
        x.mul_(2)
        y = nn.functional.dropout(self.norm(self.linear(x)))
        self.cache["y"], self.last = y, y
        self.history[0].append(y.sum().item() + random.random() + numpy.random.rand())
        self.calls += 1
        notes["seen"] = y
        self.register_buffer("made", y)
        self.linear.register_forward_hook(print)
        self.linear.weight.requires_grad_(False)
        if self.failure:
            raise self.failure
        return y


@pytest.mark.filterwarnings("ignore::fxcost.errors.FxcostWarning")
@pytest.mark.parametrize(
    ("failure", "seen"), [(None, None), (KeyError("x"), TraceError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_everything_is_left_as_it_was(failure, seen):
    model, x, notes = Busy(failure), torch.ones(4, 8), {}
    model.linear.bias.grad = torch.ones(8)
    before, state, attributes = global_state(), copy.deepcopy(model.state_dict()), set(vars(model))
    with pytest.raises(seen) if seen else contextlib.nullcontext():
        fxcost.analyze(model, (x, notes), device="h100", autocast=torch.bfloat16)
    assert global_state() == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.cache, model.history, model.calls, notes, set(vars(model))) == ({}, [[0]], 0, {}, attributes)
    assert not model.linear._forward_hooks and model.linear.weight.requires_grad and model.training
    assert model.linear.weight.grad is None and model.linear.bias.grad.tolist() == [1] * 8
    assert x.tolist() == [[1] * 8] * 4


def test_a_draw_from_python_is_warned_of():
    with pytest.warns(FxcostWarning, match="random numbers"):
        fxcost.trace(lambda x: x * random.random(), torch.ones(2))


def test_levit_is_not_left_with_a_traced_tensor_in_its_cache():
    import timm

    model, x = timm.create_model("levit_128s").eval(), torch.randn(1, 3, 224, 224)
    fxcost.analyze(model, x, backward=False)
    assert model(x).isfinite().all()


def test_two_threads_analyse_while_a_third_trains():
    model, args, kwargs = zoo.build("llama")
    expected = fxcost.analyze(model, args, kwargs, device="h100")._record
    other, done = nn.Linear(4, 4), threading.Event()

    def train():
        while not done.wait(0.001):
            other(torch.ones(4)).sum().backward()
        return other.bias.grad.tolist()

    with ThreadPoolExecutor(3) as pool:
        training = pool.submit(train)
        records = list(pool.map(lambda _: fxcost.analyze(model, args, kwargs, device="h100")._record, range(4)))
        done.set()
    assert records == [expected] * 4
    assert training.result()[0] >= 1


def test_repeated_analysis_keeps_nothing():
    def analyse():
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        fxcost.analyze(model, torch.ones(2, 8), device="h100")
        return weakref.ref(model[0].weight)

    def objects():
        gc.collect()
        return len(gc.get_objects())

    for _ in range(20):
        analyse()
    before, weights = objects(), [analyse() for _ in range(200)]
    assert objects() - before < 500
    assert all(weight() is None for weight in weights)


def test_a_forward_that_never_ends_meets_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 1_000)

    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(TraceError, match="more than 1,000 calls"):
        fxcost.trace(endless, torch.ones(1))


def test_nesting_has_a_limit():
    nested, model = torch.ones(1), nn.ReLU()
    for _ in range(2_000):
        nested, model = [nested], nn.Sequential(model)
    with pytest.raises(fxcost.FxcostError, match="nested more than"):
        fxcost.trace(lambda x: x, (nested,))
    with pytest.raises(fxcost.FxcostError, match="nested more than"):
        fxcost.trace(model, torch.ones(1))


def test_a_tensor_kept_from_a_trace_says_so():
    kept = []
    fxcost.trace(lambda x: kept.append(x + 1), torch.ones(2))
    with pytest.raises(TraceError, match="from a trace"):
        kept[0] * 2
