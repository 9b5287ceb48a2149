"""Batches of many lengths: each is exact, is traced once, and keeps little."""

import gc
import itertools

import pytest
import torch
from torch import fx
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fxcost.ir.tape import Step
from fxcost.runtime.tracing import programs
from tests.runtime.alone import Around, error_of, one_rank, our_warnings, plan_for
from tests.runtime.ranks import assert_same_gradients, example, make_plan, on_ranks, unsplit


def forward(self, x):
    """Its ints, its floats and, from a length of 30 on, its ops depend on the length."""
    length = x.shape[1]
    y = self.net(x.view(-1, 6)).view(len(x), length, 5) / length**0.5 + torch.tensor(float(length % 3))
    return (y.tanh() if length >= 30 else y)[:, length // 2 :].sum(1)


def batch(length, size=4):
    return (torch.randn(size, length, 6),), torch.randint(5, (size,))


def alive(kind):
    gc.collect()
    return sum(issubclass(type(each), kind) for each in gc.get_objects())


@pytest.fixture
def counted():
    """A model, and a function that says how often it has been traced since the last time."""
    model, calls, last = Around(forward), itertools.count(), itertools.count()

    def count(*_):
        next(calls)

    model.register_forward_pre_hook(count)
    with one_rank():
        yield model, lambda: sum(1 for _ in iter(last.__next__, next(calls)))


@pytest.mark.sweep
def test_a_second_epoch_traces_nothing_and_the_traces_keep_little(counted):
    model, traces = counted
    pipe, lengths = plan_for(model, *batch(50), microbatches=2).pipeline(model), range(1, 51)
    steps, modules = alive(Step), alive(fx.GraphModule)
    for length in lengths:
        assert error_of(pipe, model, *batch(length)) < 1e-5
    assert alive(Step) - steps < 2 * len(lengths) and alive(fx.GraphModule) - modules < 2 * len(lengths)
    traces()
    for length in lengths:
        assert error_of(pipe, model, *batch(length)) < 1e-5
    assert traces() == len(lengths)  # the eager runs


def test_a_new_length_runs_the_models_python_once(counted):
    model, traces = counted
    pipe = plan_for(model, *batch(40), microbatches=2).pipeline(model)
    for length, expected in [(20, None), (7, 1), (8, 1), (31, 2), (32, 1), (4, 1)]:  # from 30 on it has another op
        assert error_of(pipe, model, *batch(length)) < 1e-5
        assert expected in (traces() - 1, None)


def _other_axis(self, x):
    y = self.net(x)
    return y.softmax(0 if x.shape[1] == 8 else 1).sum(1)


def _by_the_size_of_the_batch(self, x):
    y = self.net(x).sum(1)
    return y * (3.0 if x.shape[1] == 8 and len(x) == 4 else 1.0) / len(x)


def _half_where_it_can(self, x):
    """At a length of 8 a size of the batch has become a width, which must not be divided."""
    y = self.net(x).sum(1)
    return y + y.new_ones(4 if x.shape[1] == 8 else len(x), 1).sum(0 if x.shape[1] == 8 else 1, keepdim=True)


def _through_a_view(self, x):
    y = self.net(x).clone()
    y.view(len(x), -1)[:, 0] *= 2
    return checkpoint(lambda each: each.view(len(x), -1, 5).tanh(), y, use_reentrant=False).sum(1)


@pytest.mark.parametrize("function", [_other_axis, _by_the_size_of_the_batch, _half_where_it_can, _through_a_view])
def test_what_one_length_showed_is_not_trusted_at_another(function):
    model = Around(function)
    with one_rank():
        pipe = plan_for(model, *batch(9), microbatches=2).pipeline(model)
        for length in (9, 7, 8, 6):
            with our_warnings() as warned:
                error = error_of(pipe, model, *batch(length))
            assert error < 1e-5 and not warned, length


def test_the_traces_that_are_kept_are_bounded(counted, monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 3)
    model, traces = counted
    pipe = plan_for(model, *batch(9), microbatches=1).pipeline(model)
    for length, expected in [(2, None), (3, 1), (4, 1), (2, 0), (5, 1), (2, 0), (3, 1)]:
        args, target = batch(length)
        pipe.step(args, target=target)
        assert expected in (traces(), None)


def test_a_change_to_the_model_reaches_every_length(counted):
    model, _ = counted
    pipe = plan_for(model, *batch(9), microbatches=2).pipeline(model)
    for activation in (torch.nn.Tanh(), torch.nn.LeakyReLU(0.1), torch.nn.LeakyReLU(0.5)):
        model.net[1] = activation
        assert max(error_of(pipe, model, *batch(length)) for length in (3, 6, 9)) < 1e-5


@pytest.mark.parametrize(("schedule", "by_count"), [("gpipe", True), ("1f1b", False)])
def test_a_batch_that_needs_more_memory_than_planned_is_warned_of(schedule, by_count, counted):
    model, _ = counted
    pipe = plan_for(model, *batch(10), loss_fn=cross_entropy, microbatches=2, schedule=schedule).pipeline(model)

    def warnings_of(length, size):
        args, target = batch(length, size)
        with our_warnings() as warned:
            pipe.step(args, target=target)
        return " ".join(warned)

    assert not any(warnings_of(*shape) for shape in [(10, 4), (3, 4), (10, 2)])
    assert "shape (2, 11, 6), where (2, 10, 6) was planned" in warnings_of(11, 4)
    assert not warnings_of(12, 4)
    assert ("8 micro-batches, where 2 were planned" in warnings_of(10, 16)) == by_count


def _on_meshes():
    for options in [
        {"schedule": "zbv", "recompute": "full"},
        {"data_parallel": 2, "shard": "full"},
        {"tensor_parallel": 2},
    ]:
        model, _, kwargs, _ = example("llama")
        batches = [{key: each[:, :length].contiguous() for key, each in kwargs.items()} for length in (6, 10, 12, 10)]
        references = [unsplit(model, (), each) for each in batches]
        pipe = make_plan(model, (), kwargs, microbatches=2, **options).pipeline(model)
        for each, (reference, expected) in zip(batches, references, strict=True):
            model.zero_grad()
            torch.testing.assert_close(pipe.step((), each), expected)
            assert_same_gradients(pipe, reference)


@pytest.mark.sweep
def test_shared_stages_recompute_defer_and_gather_at_each_length():
    on_ranks(2, _on_meshes)
