"""Training with a pipeline: other shapes, evaluation, dropout, clipping, and what it refuses."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxcost
from tests.runtime.ranks import assert_same_gradients, example, make_plan, mse, on_ranks, unsplit


def mlp(width=8, dropout=0.0):
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )


def _other_shapes(folder, replicas):
    model, _, kwargs, _ = example("gpt2")
    path = folder / f"plan{dist.get_rank()}.json"
    make_plan(model, (), kwargs, microbatches=2, schedule="zbv", data_parallel=replicas).save(path)
    untrained = copy.deepcopy(model)
    pipe = fxcost.load(path).pipeline(model)
    for samples, length in [(8, 16), (5, 16), (1, 9)]:
        batch = {key: tensor[-samples:, :length] for key, tensor in kwargs.items()}
        model.zero_grad()
        reference, expected = unsplit(untrained, (), batch)
        torch.testing.assert_close(pipe.step((), batch), expected)
        assert_same_gradients(pipe, reference)

    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert expected > 0.1
    torch.testing.assert_close(pipe.clip_grad_norm_(0.1), expected)
    assert_same_gradients(pipe, reference)

    model.eval()
    untrained.eval()
    torch.testing.assert_close(pipe.evaluate((), kwargs), untrained(**kwargs).loss)
    output = pipe.evaluate(kwargs["input_ids"])
    assert_same_gradients(pipe, reference)
    torch.testing.assert_close(output.logits, untrained(kwargs["input_ids"]).logits)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_a_saved_plan_trains_other_shapes_clips_and_evaluates(tmp_path, replicas):
    on_ranks(2 * replicas, _other_shapes, tmp_path, replicas)


def _dropout():
    x, y, grads = torch.randn(8, 4), torch.randn(8, 1), []
    model = mlp(64, dropout=0.5)
    untrained = copy.deepcopy(model).eval()
    for recompute, seed in [("none", 1), ("full", 1), ("none", 2)]:
        plan = make_plan(model, x, loss_fn=mse, target=y, microbatches=2, split=["5"], recompute=recompute)
        assert bool(plan.stages[0].regions) == (recompute == "full")
        pipe = plan.pipeline(model)
        model.zero_grad()
        torch.manual_seed(seed)
        pipe.step(x, target=y)
        grads.append(next(pipe.parameters(local=True)).grad)
    torch.testing.assert_close(grads[0], grads[1])
    assert not torch.allclose(grads[0], grads[2])
    after = torch.rand(1).item()
    model.eval()
    torch.testing.assert_close(pipe.evaluate(x, target=y), mse(untrained(x), y))
    return after


def test_dropout_repeats_under_recomputation_and_leaves_the_ranks_generators_in_step():
    first, second = on_ranks(2, _dropout)
    assert first == second


def _autocast():
    for name, schedule in [("llama", "zb-h1"), ("unet", "dualpipev")]:
        model, args, kwargs, loss = example(name)
        reference, expected = unsplit(model, args, kwargs, **loss, autocast=torch.bfloat16)
        pipe = make_plan(model, args, kwargs, **loss, microbatches=1, schedule=schedule, autocast="bf16").pipeline(
            model
        )
        torch.testing.assert_close(pipe.step(args, kwargs, target=loss.get("target")), expected)
        assert_same_gradients(pipe, reference, tolerance=2e-2)


def test_autocast():
    on_ranks(2, _autocast)


def _refusals(folder):
    rank, model, x, y = dist.get_rank(), mlp(), torch.randn(8, 4), torch.randn(8, 1)
    options = {"loss_fn": mse, "target": y, "microbatches": 2, "schedule": "1f1b"}
    plan = make_plan(model, x, **options)
    plan.save(folder / f"{rank}.json")
    pipe, stray = plan.pipeline(model), nn.Parameter(torch.ones(1))
    for call, words in [
        (lambda: plan.pipeline(mlp(16)), "another model"),
        (lambda: plan.pipeline(mlp(16) if rank else model), "another model"),
        (lambda: make_plan(model, x, **options, ranks=3).pipeline(model), "world size is 2"),
        (lambda: make_plan(model, x, **options, split=["3" if rank else "5"]).pipeline(model), "different plans"),
        (lambda: fxcost.load(folder / f"{rank}.json").pipeline(model), "loss_fn"),
        (lambda: plan.pipeline(copy.deepcopy(model).to("meta")), "meta device"),
        (lambda: make_plan(model, x, microbatches=2).pipeline(model).step(x), "no loss"),
        (lambda: plan.pipeline(model, loss_fn=lambda o, t: o - t).step(x, target=y), "not a scalar"),
        (lambda: plan.pipeline(model, loss_fn=lambda o, t: mse(o * stray, t)).step(x, target=y), "not the model's"),
        (lambda: pipe.step(x), "target"),
        (lambda: pipe.step(x[:0], target=y[:0]), "empty"),
        (lambda: pipe.step(x, target=y[:6]), "batch_dims"),
        (lambda: pipe.step(x[:, :3], target=y), "linear"),
        (lambda: pipe.step(x[:, : 3 + rank], target=y), "linear"),
        (lambda: pipe.step(x[: 4 + 4 * rank], target=y[: 4 + 4 * rank]), "different shapes"),
        (lambda: pipe.step(x + rank, target=y), "different data"),
        (lambda: pipe.clip_grad_norm_(float("nan")), "finite"),
    ]:
        with pytest.raises(fxcost.FxcostError, match=words):
            call()
    reference, expected = unsplit(model, x, loss_fn=mse, target=y)
    torch.testing.assert_close(pipe.step(x, target=y), expected)
    assert_same_gradients(pipe, reference)


def test_what_cannot_work_raises_on_every_rank_and_loses_nothing(tmp_path):
    on_ranks(2, _refusals, tmp_path)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if self.bias.sum() > 0 else 3)


def _stale_branch():
    model, (x, y) = Branching(8, 8), torch.randn(2, 4, 8)
    nn.init.ones_(model.bias)
    pipe = make_plan(model, x, loss_fn=mse, target=y, microbatches=2).pipeline(model)
    torch.testing.assert_close(pipe.step(x, target=y), mse(model(x), y))
    nn.init.constant_(model.bias, -1)
    with pytest.raises(fxcost.FxcostError, match=r"Branching at .*test_pipeline.py"):
        pipe.step(x, target=y)


def test_a_branch_on_weights_that_have_changed_raises_with_its_line():
    on_ranks(1, _stale_branch)


def test_without_a_process_group():
    model = mlp()
    with pytest.raises(fxcost.FxcostError, match="init_process_group"):
        make_plan(model, torch.randn(4, 4), ranks=2).pipeline(model)


def _regression(steps):
    model, truth = mlp(), torch.randn(4, 1)
    reference = copy.deepcopy(model)
    example = torch.randn(8, 4)
    pipe = make_plan(model, example, loss_fn=mse, target=example @ truth, microbatches=2, schedule="zb-h1").pipeline(
        model
    )
    optimizers = [torch.optim.SGD(each.parameters(), 0.03, foreach=True) for each in (pipe, reference)]
    losses, live = [], []
    for step in range(steps):
        x = torch.randn(8, 4)
        losses.append((float(pipe.step(x, target=x @ truth)), (plain := mse(reference(x), x @ truth)).item()))
        plain.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step in (10, steps - 1):
            gc.collect()
            live.append(sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))
    return torch.tensor(losses), live


@pytest.mark.parametrize("steps", [300, pytest.param(1000, marks=pytest.mark.sweep)])
def test_many_steps_converge_as_in_one_process_and_hold_no_more_tensors(steps):
    for losses, (early, late) in on_ranks(2, _regression, steps):
        torch.testing.assert_close(losses[:, 0], losses[:, 1], rtol=1e-2, atol=1e-5)
        assert losses[-50:, 0].mean() < losses[:10, 0].mean() / 20 and late <= early


def _permutation():
    model, x = Shuffled(), torch.randn(4, 8)
    split = ["last"] if dist.get_world_size() > 1 else "auto"
    output = make_plan(model, x, microbatches=2, schedule="1f1b", split=split).pipeline(model).evaluate(x)
    assert torch.equal(output.cpu(), x)


class Shuffled(nn.Module):
    """`order` is on the CPU, and is read on both sides of a cut before `last`."""

    def __init__(self):
        super().__init__()
        self.last = nn.ReLU()

    def forward(self, x):
        order = torch.randperm(8)
        mixed = x[:, order]
        return (self.last(mixed) - self.last(-mixed))[:, order.argsort()]


def test_a_permutation_crosses_a_cut():
    on_ranks(2, _permutation)
