"""`plan`, and what a `Plan` offers in one process."""

import functools
import json
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxcost
from fxcost.errors import FormatError, FxcostError, FxcostWarning, PlanError
from tests import zoo
from tests.oracle import gradients

plan = functools.partial(fxcost.plan, device="h100", measurements=None)
pytestmark = pytest.mark.filterwarnings("ignore:.*normalises over the batch")


class Block(nn.Sequential):
    pass


def blocks(count=8, width=1024, classes=1024):
    def block():
        return Block(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    with fxcost.MetaTensorMode():
        model = nn.Sequential()
        model.embed, model.layers = nn.Linear(8, width), nn.Sequential()
        model.head = nn.Linear(width, classes)
        for _ in range(count):
            model.layers.append(block())
        return model, torch.empty(8, 2048, 8)


PINNED = {"microbatches": 8, "schedule": "1f1b"}


@pytest.mark.parametrize("name", zoo.MODELS)
def test_chained_stages_of_a_saved_plan_are_the_model_and_beat_the_baselines(name, tmp_path):
    model, args, kwargs = zoo.build(name, dropout=0.1)
    made = plan(model, args, kwargs, ranks=3, microbatches=2, schedule="1f1b")
    assert made.baselines and all(made.step_time <= each.step_time for each in made.baselines.values())
    made.save(tmp_path / "plan.json")
    stages = fxcost.load(tmp_path / "plan.json").split(model)

    def chained(*args, **kwargs):
        out = stages[0](*args, **kwargs)
        for stage in stages[1:]:
            assert all(tensor.is_contiguous() for tensor in out)
            out = stage(*out)
        return out

    part = fxcost.get_micro_batch((args, kwargs), 0, 2)
    torch.testing.assert_close(gradients(chained, model, *part), gradients(model, model, *part))
    assert {id(p) for stage in stages for p in stage.parameters()} == set(map(id, model.parameters()))


def test_equal_stages_follow_the_closed_form():
    with fxcost.MetaTensorMode():
        model, x = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))), torch.empty(8, 4096, 4096)
    made = plan(model, x.requires_grad_(), ranks=4, **PINNED, optimizer=None)
    assert [stage.modules for stage in made.stages] == [("0",), ("1",), ("2",), ("3",)]
    time, transfer = made.stages[0].time, made.stages[0].transfer
    assert 11 * time + 6 * transfer <= made.step_time <= 11 * (time + 2 * transfer)
    assert made.bubble == pytest.approx(1 - 8 * time / made.step_time) and made.limited_by == "bubble"
    assert made.actions(0)[-1].end == pytest.approx(made.step_time)
    assert made.throughput == pytest.approx(8 / made.step_time)
    assert made.mfu == pytest.approx(8 * 4 * 6 * 4096**3 / (made.step_time * 4 * 67e12), rel=0.01)


def test_splits_and_baselines():
    model, x = blocks(classes=16384)
    made = plan(model, x, ranks=2, **PINNED)
    equal = plan(model, x, ranks=2, **PINNED, split="blocks")
    assert equal.stages[1].modules == ("layers.4", "layers.5", "layers.6", "layers.7", "head")
    assert made.stages[1].cut == plan(model, x, ranks=2, **PINNED, split="params").stages[1].cut == "layers.5"
    assert made.baselines["blocks"].step_time == equal.step_time > 1.1 * made.step_time
    for split in (["layers.4"], ["embed", "layers.4"]):
        assert plan(model, x, ranks=2, **PINNED, split=split).stages == equal.stages
    assert len(plan(model, x, ranks=2, microbatches=8, split=["layers.2", "layers.4", "layers.6"]).stages) == 4


def test_the_same_inputs_give_the_same_plan_with_its_runners_up():
    first, second = (plan(*blocks(4), ranks=2) for _ in range(2))
    assert first._record == second._record
    assert first.runners_up and all(each.step_time >= 0.995 * first.step_time for each in first.runners_up)


@pytest.mark.sweep
def test_memory_limits():
    model, x = blocks()
    free = plan(model, x, ranks=2, **PINNED)
    limit = int(0.8 * max(free.peak_memory))
    tight = plan(model, x, ranks=2, **PINNED, memory_limit=limit)
    assert max(tight.peak_memory) <= limit and tight.step_time > free.step_time
    assert not any(stage.recompute for stage in free.stages) and tight.stages[0].recompute > 0
    with pytest.raises(PlanError, match=r"iB short\. The fewest that would fit is \d") as caught:
        plan(model, x, ranks=2, **PINNED, memory_limit="450MB")
    fewest = int(re.search(r"fit is (\d+)", str(caught.value))[1])
    assert max(plan(model, x, ranks=fewest, **PINNED, memory_limit="450MB").peak_memory) <= 450e6
    with pytest.raises(PlanError):
        plan(model, x, ranks=fewest - 1, **PINNED, memory_limit="450MB")


def test_a_faster_rank_gets_more():
    made = plan(*blocks(), ranks=2, **PINNED, device=["h100", "v100"])
    assert made.stages[0].params > 2 * made.stages[1].params


def test_a_long_op_is_not_blamed_where_its_rank_has_time_to_spare():
    """The head is longer than a stage's fair share, and its rank's other stages make up for that."""
    made = plan(*blocks(8, classes=12288), ranks=2, microbatches=8, schedule="interleaved", stages_per_rank=4)
    head, work = made.report.modules["head"], sum(stage.time for stage in made.stages)
    assert head.forward.time + head.backward.time > work / len(made.stages)
    assert made.limited_by != "op" and "head" not in made._record.explanation


def test_what_limits_a_plan():
    assert plan(*blocks(2, classes=2**17), ranks=4, **PINNED).limited_by == "op"
    slow = fxcost.Device(
        "slow", memory="80GB", bandwidth=2e12, flops={"fp32": 6e13}, per_machine=2, network_bandwidth=1e8
    )
    made = plan(*blocks(), ranks=4, **PINNED, device=slow)
    assert made.limited_by == "link"
    assert made.stages[1].transfer == pytest.approx(made.stages[1].sent / 1e8, rel=0.01)
    assert made.stages[0].transfer < made.stages[1].transfer / 50


def test_replicas_share_the_batch_and_pay_for_the_sum():
    model, x = blocks()
    alone = plan(model, x[:4], ranks=2, microbatches=4, schedule="1f1b", split="blocks")
    both = plan(model, x, ranks=2, microbatches=4, schedule="1f1b", split="blocks", data_parallel=2)
    assert both.stages == alone.stages
    # Only the sum for the first layers cannot hide behind the last backward.
    last, whole = (4 * sum(each.numel() for each in part.parameters()) for part in (model[0], model))
    assert last / 450e9 < both.step_time - alone.step_time < whole / 2 / 100e9


def test_a_tied_weight_is_held_once_by_each_rank_that_reads_it():
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Tanh(), nn.Tanh(), nn.Linear(64, 1000, bias=False))
    model[3].weight = model[0].weight
    for schedule, expected in [("1f1b", [256_000, 256_000]), ("zbv", [256_000, 0])]:
        made = plan(model, torch.zeros(4, 8, dtype=torch.long), ranks=2, schedule=schedule)
        assert [rank.memory.params for rank in made._record.ranks] == expected
        assert (made._record.ranks[0].reduce_time > 0) == (schedule == "1f1b")


def test_masks_and_rotary_tables_are_made_again_and_not_sent():
    model, _, kwargs = zoo.build("llama")
    made = plan(model, (), kwargs | {"attention_mask": torch.ones(4, 16)}, ranks=2, microbatches=4, split="blocks")
    assert {stage.sent for stage in made.stages[:-1]} == {16 * 32 * 4}


def test_a_size_that_the_model_refuses_is_passed_over():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    assert plan(model, torch.ones(4, 4), ranks=2).microbatches < 4
    with pytest.warns(FxcostWarning, match="normalises over the batch"):
        plan(model, torch.ones(4, 4), ranks=2, microbatches=2)


def test_exports():
    model, x = blocks(classes=16384)
    made = plan(model, x, ranks=2, **PINNED, split="whole-blocks")
    assert made.export("megatron") == "Et*5|t*3L"
    assert made.export("torchtitan")[1] == ["layers.5", "layers.6", "layers.7", "head"]
    assert {name: point.name for name, point in made.export("split_spec").items()} == {"layers.5": "BEGINNING"}
    with pytest.raises(PlanError, match="whole-blocks"):
        plan(model, x, ranks=2, **PINNED, split=["layers.4.2"]).export("megatron")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 0}, "at least 1"),
        ({"ranks": 10**6}, "limit"),
        ({"ranks": 40}, "at most 10 stages"),
        ({"schedule": "zb-h2"}, "zb-h1"),
        ({"schedule": "zbv", "stages_per_rank": 3}, "two stages"),
        ({"memory_limit": float("nan")}, "finite"),
        ({"memory_limit": 100}, "No number of ranks"),
        ({"device": ["h100"]}, "one for each rank"),
        ({"data_parallel": 3}, "multiple of 3"),
        ({"split": "layer"}, "whole-blocks"),
        ({"split": ["layer.1"]}, "layers.1"),
        ({"split": ["head", "layers.1"], "ranks": 3}, "order"),
        ({"split": ["layers.1", "head"]}, "makes 3 stages"),
        ({"split": "blocks", "ranks": 3}, "2 repeated blocks"),
        ({"recompute": "some"}, "full"),
        ({"batch_dims": (0, 1, 2)}, "does not match"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(FxcostError, match=words):
        plan(*blocks(2), **{"ranks": 2} | options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    plan(*blocks(2), ranks=2, microbatches=4, schedule="zbv", recompute="full").save(path)
    return path


def test_reading_a_plan_needs_no_torch(saved):
    code = "import sys, fxcost; p = fxcost.load(sys.argv[1]); str(p); print(p.schedule, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, saved], text=True).split() == ["zbv", "False"]


@settings(max_examples=120)
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 0, 7, 10**9, "x", [], 0.5]))
def test_a_damaged_plan_is_refused_or_still_works(saved, random, junk):
    holder = body = json.loads(saved.read_text())
    key = random.choice([key for key in body if key != "report"])
    while isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.9:
        holder = holder[key]
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    holder[key] = junk
    damaged = saved.with_name("damaged.json")
    damaged.write_text(json.dumps(body))
    try:
        loaded = fxcost.load(damaged)
    except FormatError:
        return
    assert str(loaded) and len(loaded.actions(1)) == 24
