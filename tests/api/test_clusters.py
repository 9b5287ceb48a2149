"""Planning with sharding and tensor parallelism, and the search of a whole cluster."""

import functools
import itertools
import shlex

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fxcost
from fxcost.errors import FxcostWarning, PlanError, UsageError

MIXED = fxcost.Optimizer(master_weights=True)


class Block(nn.Module):
    def __init__(self, width, ratio):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, ratio * width), nn.Linear(ratio * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def planner(ratios=(4,) * 4, width=1024, batch=16, length=512, dtype=torch.bfloat16):
    with fxcost.MetaTensorMode():
        layers = nn.Sequential(*(Block(width, ratio) for ratio in ratios))
        model = nn.Sequential(nn.Embedding(2048, width), layers, nn.Linear(width, 2048)).to(dtype)
        ids, labels = torch.empty(batch, length, dtype=torch.long), torch.empty(batch, length, dtype=torch.long)

    def loss_fn(logits, target):
        return functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    def plan(**options):
        options = (
            {"optimizer": MIXED, "measurements": None} | ({} if "cluster" in options else {"device": "h100"}) | options
        )
        return fxcost.plan(model, ids, loss_fn=loss_fn, target=labels, **options)

    return plan, sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize("shard", ["state", "full"])
def test_sharded_state_is_sixteen_bytes_a_parameter_over_the_group(shard):
    plan, params = planner()
    for group in (2, 8):
        memory = plan(ranks=1, data_parallel=8, shard=shard, shard_group=group)._record.ranks[0].memory
        assert (memory.params, memory.grads, memory.optimizer) == tuple(n * params // group for n in (4, 4, 8))


def test_a_first_axis_that_does_not_divide_is_padded():
    with fxcost.MetaTensorMode():
        model, x = nn.Linear(64, 10, bias=False), torch.empty(8, 64)
    plan = fxcost.plan(model, x, ranks=1, data_parallel=4, shard="full", device="h100")
    assert plan._record.ranks[0].memory.params == 3 * 64 * 4


def test_a_slow_network_is_waited_for_and_keeps_the_group_in_one_machine():
    plan, params = planner()
    options = {"ranks": 1, "data_parallel": 16, "shard": "full", "microbatches": 1, "network": "8Gb/s"}
    # Two gathers of the blocks' bf16 weights and one reduce-scatter in fp32, 8 bytes a parameter, cross a link
    # that is rated at 1 GB/s and achieves over two thirds of that.
    assert 7 * params / 1e9 < plan(**options, shard_group=16).step_time < 12 * params / 1e9
    assert plan(**options).shard_group == 8


def test_a_plan_that_may_not_shard_says_when_sharding_would_help():
    plan, params = planner(width=4096, length=64)
    with pytest.raises(PlanError, match=r"Sharded, it would fit .* ranks=1, data_parallel=8, shard='full'"):
        plan(ranks=1, data_parallel=8, memory_limit=8 * params)
    assert plan(ranks=1, data_parallel=8, memory_limit=8 * params, shard="full").shard == "full"
    plain, sharded = (plan(ranks=1, data_parallel=8, shard=shard) for shard in ("none", "auto"))
    assert sharded.step_time < plain.step_time and f"shard={sharded.shard!r}" in str(plain)


def test_a_cluster_shows_each_family_and_survives_a_file(tmp_path):
    plan = planner()[0](cluster="4 x H100")
    assert plan.world_size == plan.ranks * plan.data_parallel * plan.tensor_parallel == 4
    assert len(plan.families) == 3
    assert all(bool(best.why) == (best.step_time != plan.step_time) for best in plan.families.values())
    plan.save(tmp_path / "plan.json")
    assert fxcost.load(tmp_path / "plan.json")._record == plan._record


def test_a_cluster_that_is_too_small_says_how_many_gpus_would_do():
    plan, params = planner(width=2048, length=64)
    with pytest.raises(PlanError, match="8 GPUs would do"):
        plan(cluster="2xh100", memory_limit=4 * params, offload="none")
    assert max(plan(cluster="8xh100", memory_limit=4 * params).peak_memory) <= 4 * params


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give `ranks`"),
        ({"cluster": "h100"}, "64xh100"),
        ({"cluster": "0xh100"}, "number of devices"),
        ({"cluster": "8xh100", "device": "a100"}, "only one"),
        ({"cluster": "8xh100", "tensor_parallel": 3}, "cannot form a mesh with tensor_parallel=3"),
        ({"ranks": 1, "data_parallel": 4, "shard": "full", "shard_group": 3}, "does not divide 4"),
        ({"ranks": 1, "data_parallel": 4, "shard": "zero3"}, "full, none, state"),
    ],
)
def test_bad_degrees_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        planner()[0](**options)


def test_sharding_one_replica_is_warned_of():
    with pytest.warns(FxcostWarning, match="does nothing with one replica"):
        assert planner()[0](ranks=2, shard="full").shard == "none"


def test_a_degree_that_splits_nothing_is_warned_of():
    with pytest.warns(FxcostWarning, match="No weight can be split 3 ways"):
        assert planner()[0](tensor_parallel=3).world_size == 3


def test_the_degrees_are_exported_with_the_cuts():
    options = {"ranks": 2, "data_parallel": 4, "tensor_parallel": 2, "shard": "state", "shard_group": 2}
    plan = planner()[0](**options, microbatches=2, schedule="1f1b", split="blocks")
    flags = shlex.split(plan.export("megatron-settings"))
    values = dict(itertools.pairwise(flags))
    assert values["--tensor-model-parallel-size"] == values["--num-distributed-optimizer-instances"] == "2"
    assert (values["--global-batch-size"], values["--pipeline-model-parallel-layout"]) == ("16", "Et*2|t*2L")
    settings = plan.export("torchtitan-settings")
    degrees = [value for name, value in settings["parallelism"].items() if name.endswith("_degree")]
    assert degrees == [2, 2, 2, 2]
    training, count = settings["training"], settings["parallelism"]["num_pp_microbatches"]
    assert training["num_tokens_per_train_step"] == 16 * training["max_context_length"]
    assert training["num_tokens_per_train_step"] == 4 * count * training["num_tokens_per_microbatch_per_dp_rank"]


PINS = {
    "ranks": [1, 2, 4],
    "tensor_parallel": [1, 2, 4],
    "shard": ["none", "state", "full"],
    "microbatches": [1, 2, 4],
    "schedule": ["1f1b", "zb-h1", "interleaved", "zbv"],
}
CASES = (
    st.lists(st.sampled_from([1, 2, 4, 8]), min_size=2, max_size=5),
    st.sampled_from([512, 2048]),
    st.sampled_from([128, 2048]),
    st.sampled_from([None, 0.9, 0.7]),
    st.sampled_from([(name, value) for name, values in PINS.items() for value in values]),
)


def pinned_is_no_faster(ratios, width, length, tightness, pin):
    plan, limit = planner(ratios, width, length=length)[0], None
    if tightness:
        limit = int(tightness * max(plan(cluster="4xh100").peak_memory))
    try:
        pinned = plan(cluster="4xh100", memory_limit=limit, **dict([pin]))
    except PlanError as refusal:
        assert limit and "No plan fits in memory" in str(refusal)
        assert max(plan(cluster="4xh100", **dict([pin])).peak_memory) > limit
        return
    free = plan(cluster="4xh100", memory_limit=limit)
    assert min(each.step_time for each in free.families.values() if each.fits) <= 1.01 * pinned.step_time


@pytest.mark.parametrize("pin", [("ranks", 2), ("tensor_parallel", 2), ("shard", "full")])
def test_a_pinned_option_does_not_beat_the_free_search(pin):
    pinned_is_no_faster([1, 8], 2048, 2048, None, pin)


@pytest.mark.sweep
def test_nor_where_only_a_split_backward_fits_one_sharded_stage():
    pinned_is_no_faster([1, 8, 8, 4, 4], 512, 128, 0.7, ("schedule", "zb-h1"))


@pytest.mark.sweep
def test_nor_one_that_offloads_on_another_mesh():
    pinned_is_no_faster([4, 2, 8, 4, 1], 512, 128, 0.7, ("shard", "state"))


@pytest.mark.sweep
@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore::fxcost.errors.FxcostWarning")
@settings(max_examples=30, phases=[Phase.generate])
@given(*CASES)
def test_nor_does_any_in_random_cases(ratios, width, length, tightness, pin):
    pinned_is_no_faster(ratios, width, length, tightness, pin)


def test_a_refusal_does_not_speak_of_clusters_that_it_could_not_try():
    with pytest.raises(PlanError, match="allow no mesh of more GPUs"):
        planner()[0](cluster="2xh100", ranks=1, data_parallel=2, tensor_parallel=1, memory_limit="1MB")


@pytest.mark.parametrize(("error", "degree"), [(0.05, 2), (0.5, 1)])
def test_more_moving_parts_must_win_by_more_than_the_error(monkeypatch, error, degree):
    plan = planner(width=4096, batch=8, length=256)[0]
    monkeypatch.setattr("fxcost.search.picking.comparison_error", lambda *_: error)
    free, split = plan(cluster="2xh100"), plan(cluster="2xh100", ranks=1, tensor_parallel=2)
    assert (free.ranks, free.tensor_parallel) == (1, degree)
    assert free.families["tensor-parallel"].step_time == split.step_time
    gain = f"gain of {free.step_time / split.step_time - 1:.1%} is inside the 50% error"
    assert (gain if degree == 1 else "no simpler one that fits comes within") in free._record.explanation


def test_a_batch_that_rules_out_replicas_is_named():
    plan = planner(batch=13)[0]
    assert "13 cannot be shared by 2 or 4 replicas" in plan(cluster="4xh100")._record.explanation
    with pytest.raises(UsageError, match="Every mesh of them has at least 8 replicas"):
        plan(cluster="65536xh100")


def test_each_group_of_processes_takes_memory():
    plan = planner()[0]
    meshes = {"data_parallel": 4}, {"data_parallel": 2, "tensor_parallel": 2}
    one, two = (plan(ranks=1, **mesh)._record.ranks[0] for mesh in meshes)
    assert 1.0e9 <= two.memory.overhead - one.memory.overhead <= 1.4e9 and two.limit < one.limit - 0.9e9


def test_a_refusal_says_when_the_models_own_checkpoints_are_in_the_way():
    with fxcost.MetaTensorMode():
        layers, x = nn.Sequential(*(Block(256, 8) for _ in range(4))), torch.empty(1, 8192, 256)
    options = {"ranks": 1, "device": "h100", "measurements": None, "loss_fn": lambda output, _: output.sum()}
    limit = max(fxcost.plan(layers, x, recompute="full", **options).peak_memory)
    layers.forward = functools.partial(checkpoint, layers.forward, use_reentrant=False)
    with pytest.raises(PlanError, match="would fit without the model's own checkpointing"):
        fxcost.plan(layers, x, memory_limit=limit, **options)


def test_a_tensor_group_that_repeats_all_the_work_loses_by_that():
    with fxcost.MetaTensorMode():
        model, x = nn.Conv2d(512, 512, 3), torch.empty(64, 512, 64, 64)
    lost = fxcost.plan(model, x, cluster="2xh100", measurements=None).families["tensor-parallel"]
    cause, share = lost.why.rsplit(" ", 1)
    assert cause == "longer kernels" and 45 <= int(share.rstrip("%")) <= 50  # half, less what no mesh shares out
