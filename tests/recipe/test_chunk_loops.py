"""Loops over chunks of tokens, which cut across samples, beside an eager run."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcost
from fxcost.records import limits
from tests.runtime.alone import one_rank

LOOPS = {
    "plain": lambda f, chunks: torch.cat([f(each) for each in chunks]),
    "counting its turns": lambda f, chunks: torch.cat([f(each) / len(chunks) for each in chunks]),
    "counting them afterwards": lambda f, chunks: torch.cat([f(each) for each in chunks]) * len(chunks),
    "numbering them": lambda f, chunks: torch.cat([f(each) * (at + 1) for at, each in enumerate(chunks)]),
    "mixing rows": lambda f, chunks: torch.cat([f(each).softmax(0) for each in chunks]),
    "recomputed": lambda f, chunks: torch.cat([checkpoint(f, each, use_reentrant=False) for each in chunks]),
}


class Chunked(nn.Module):
    def __init__(self, loop, length):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner, self.loop, self.length = nn.Linear(4, 4), nn.Linear(4, 4), LOOPS[loop], length

    def forward(self, x):
        rows = self.first(x).flatten(0, 1)
        if len(rows) < self.length:  # as transformers has it
            return self.inner(rows).tanh().square().mean()
        chunks = rows.split(self.length)
        return self.loop(lambda rows: self.inner(rows).tanh(), chunks).square().mean()


def ops_of_an_exact_plan(model, x, microbatches):
    reference = copy.deepcopy(model)
    plan = fxcost.plan(model, x, ranks=1, device="cpu", microbatches=microbatches, measurements=None)
    with one_rank():
        loss = plan.pipeline(model).step(x)
    (expected := reference(x)).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        [each.grad for each in model.parameters()], [each.grad for each in reference.parameters()]
    )
    return [op.op for op in plan.report.ops]


@pytest.mark.parametrize("length", [2, 7, 20, 25])  # a micro-batch has many turns, a few, one, and no loop
def test_chunks_across_samples_train_exactly(length):
    ops = ops_of_an_exact_plan(Chunked("plain", length), torch.randn(8, 10, 4), microbatches=4)
    assert ops.count("linear") == 2 and "split" not in ops


def test_a_batch_may_have_more_turns_than_can_be_traced(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 100)
    model = Written(lambda _, rows: torch.cat([each.tanh() for each in rows.split(3)]))
    assert ops_of_an_exact_plan(model, torch.randn(64, 10, 4), microbatches=2).count("tanh") == 1


@pytest.mark.parametrize("loop", list(LOOPS)[1:])
@pytest.mark.parametrize("turns", [4, 20])
def test_any_other_loop_stays_as_it_is_written(loop, turns):
    ops = ops_of_an_exact_plan(Chunked(loop, 3), torch.randn(2, 3 * turns // 2, 4), microbatches=1)
    assert ops.count("linear") == 1 + turns


class Written(nn.Linear):
    """The loop is `function(self, rows)`, on 40 rows."""

    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.calls = function, 0

    def forward(self, x):
        return self.function(self, super().forward(x).flatten(0, 1)).square().mean()

    def counted(self, rows):
        self.calls += 1
        return rows.tanh()


def scaled_if_many(model, rows):
    chunks = rows.split(3)
    return torch.cat([each.tanh() for each in chunks]) * (2 if len(chunks) > 10 else 1)


def cut_off(model, rows):
    with torch.no_grad():
        chunks = rows.split(3)
    return torch.cat([each * model.bias for each in chunks])


UNLIKE_ONE_TURN = {
    "a late turn": lambda _, rows: torch.cat([each * (1 + (at > 9)) for at, each in enumerate(rows.split(3))]),
    "the first ten": lambda _, rows: torch.cat([each.tanh() for each in rows.split(3)[:10]]),
    "a short chunk": lambda _, rows: torch.cat([each * (1 + (len(each) < 3)) for each in rows.split(3)]),
    "a counter": lambda model, rows: torch.cat([model.counted(each) for each in rows.split(3)]),
    "many turns": scaled_if_many,
    "no gradient": cut_off,
}


@pytest.mark.parametrize("loop", UNLIKE_ONE_TURN)
def test_what_a_few_turns_do_not_show_is_kept(loop):
    model = Written(UNLIKE_ONE_TURN[loop])
    ops_of_an_exact_plan(model, torch.randn(4, 10, 4), microbatches=1)
    assert model.calls == (14 if loop == "a counter" else 0)


def test_a_loop_may_be_spelled_otherwise():
    def loop(model, rows):
        return torch.concat(tensors=[each @ model.weight.T for each in torch.split(rows, 3, dim=-2)], dim=-2)

    assert ops_of_an_exact_plan(Written(loop), torch.randn(4, 10, 4), microbatches=2).count("matmul") == 1


def test_a_branch_on_the_size_follows_the_whole_batch():
    class Branching(nn.Linear):
        def forward(self, x):
            if len(x) < 4:
                return super().forward(x * 2).mean()
            return super().forward(x * 3).mean()

    x, model = torch.randn(8, 4), Branching(4, 4)
    plan = fxcost.plan(model, x, ranks=1, device="cpu", microbatches=4, measurements=None)
    with one_rank():
        torch.testing.assert_close(plan.pipeline(model).step(x), model(x))


def test_analysis_costs_the_loop_as_it_is_written():
    report = fxcost.analyze(Chunked("plain", 5), torch.randn(2, 10, 4), device="cpu", measurements=None)
    assert [op.op for op in report.ops].count("linear") == 5
