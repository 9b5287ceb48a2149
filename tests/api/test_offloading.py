"""Planning with the host: what is chosen, what it is said to cost, and what is refused."""

import pickle
import re

import pytest
import torch
import transformers

import fxcost
from fxcost.api.remedies import Question
from fxcost.errors import PlanError, UsageError
from fxcost.models.loading import load_model
from fxcost.models.request import Request
from fxcost.planner.meshes import Degrees
from fxcost.records.mesh import Mesh
from fxcost.records.units import format_seconds
from tests.api.test_clusters import planner

FUSED = fxcost.Optimizer(form="fused", master_weights=True)


def test_the_host_holds_sixteen_bytes_a_parameter_for_each_copy_of_the_state(tmp_path):
    plan, params = planner()
    options = {"ranks": 1, "data_parallel": 16, "microbatches": 1, "offload": "weights", "optimizer": FUSED}
    shared, own = plan(**options, shard_group=16), plan(**options, shard="none")
    assert shared.host_memory == pytest.approx(16 * params * 8 / 16, rel=1e-3)  # a machine has 8 of the 16 processes
    assert own.host_memory == pytest.approx(16 * params * 8, rel=1e-3)
    assert (own.offload, own.shard, shared.shard) == (("optimizer", "weights"), "none", "full")
    assert "Host memory" in str(own)
    for each in (shared, own):
        each.save(tmp_path / "plan.json")
        assert fxcost.load(tmp_path / "plan.json")._record == each._record
    with pytest.raises(PlanError, match="offload='none'"):
        own.export("accelerate")


def test_machines_hold_the_ranks_of_their_processes():
    assert Mesh(4, pipeline=3, shard=3).machines() == [(3, 1, 0), (0, 2, 2), (0, 0, 1)]


def test_a_slow_host_is_waited_for():
    plan, params = planner()

    def seconds(settings, offload):
        return plan(ranks=1, microbatches=1, offload=offload, optimizer=FUSED, device=f"h100:{settings}").step_time

    # fp32 masters come in, and fp32 gradients go out. Weights that come in again for backward pass those on the way.
    assert seconds("host_link_bandwidth=10MB/s", "optimizer") == pytest.approx(8 * params / 1e7, rel=0.01)
    assert 8 * params / 1e7 < seconds("host_link_bandwidth=10MB/s", "weights") < 12 * params / 1e7
    assert 28 * params / 1e7 < seconds("host_optimizer_bandwidth=10MB/s", "optimizer") < 42 * params / 1e7


def test_activations_are_sent_where_the_link_hides_them_and_else_recomputed():
    plan, _ = planner(ratios=(4,) * 8, length=2048)
    options = {"ranks": 1, "microbatches": 1, "offload": "activations"}
    roomy = plan(**options)
    assert (roomy.offload, roomy.host_memory) == ((), 0)
    options["memory_limit"] = 0.5 * roomy.peak_memory[0]
    fast, slow = (plan(**options, device=f"h100:host_link_bandwidth={rate}") for rate in ("2TB/s", "10MB/s"))
    recomputed = plan(**options | {"offload": "none"})
    assert fast.offload == ("activations",) and fast.step_time < recomputed.step_time
    assert fast.stages[0].recompute < 0.5 * recomputed.stages[0].recompute
    assert slow.stages[0].regions and slow.step_time <= 1.001 * recomputed.step_time
    small = plan(**options, device="h100:host_link_bandwidth=2TB/s:host_memory=100MB")
    assert small.host_memory <= 100e6 < fast.host_memory and small.stages[0].regions


def test_a_cluster_offloads_only_where_nothing_else_fits(monkeypatch):
    plan, params = planner(width=2048, length=64, batch=2)
    tight = plan(cluster="1xh100", memory_limit=8 * params)
    assert "optimizer" in tight.offload and tight.peak_memory[0] <= 8 * params
    monkeypatch.delattr(Degrees, "offloading")
    assert plan(cluster="1xh100").offload == ()


@pytest.mark.sweep
def test_a_cluster_offloads_where_that_is_clearly_faster():
    plan, _ = planner(ratios=(4,) * 16, length=8192, batch=1)
    options = {"cluster": "1xh100:host_link_bandwidth=2TB/s:bandwidth=30TB/s", "optimizer": None}
    options["memory_limit"] = 0.32 * plan(**options).peak_memory[0]
    free, kept = plan(**options), plan(**options, offload="none")
    assert free.offload == ("activations",) and free.step_time < 0.9 * kept.step_time


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "h100:host_memory=100MB"}, PlanError, r"takes \d+ MiB of a host that has 95.4 MiB"),
        ({"device": "cpu"}, UsageError, "nowhere to offload"),
        ({"shard": "state", "data_parallel": 2}, UsageError, "'weights' with 'full'"),
        ({"offload": "gradients"}, UsageError, "Choose from activations, none, optimizer, weights"),
        ({"offload": ("none", "weights")}, UsageError, "'none' alone"),
        ({"offload": True}, UsageError, "Give 'auto', 'none'"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        planner(batch=2)[0](**{"ranks": 1, "offload": "weights"} | options)


@pytest.mark.sweep
def test_each_remedy_that_is_listed_fits_at_its_step_time():
    peft = pytest.importorskip("peft")

    def plan(seq=2048, lora=False, **options):
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3, "vocab_size": 1024}
        with fxcost.MetaTensorMode():
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model
        ids = torch.zeros(2, seq, dtype=torch.int64)
        where = {} if "cluster" in options else {"ranks": 1, "device": "h100"}
        options |= {"recompute": "none", "optimizer": options.get("optimizer", fxcost.Optimizer(form="fused"))}
        return fxcost.plan(model, kwargs={"input_ids": ids, "labels": ids}, measurements=None, **where, **options)

    limit = 0.95 * plan(microbatches=2).peak_memory[0]
    with pytest.raises(PlanError) as caught:
        plan(memory_limit=limit)
    listed = re.findall(r"\n  (.*): (.*) a step", str(caught.value))
    offload = re.search(r"offload='(.*)'", listed[0][0])[1]
    changes = {"offload": offload}, {"optimizer": "adamw-8bit"}, {"lora": True}, {"seq": 1024}, {"cluster": "2xh100"}
    assert [time for _, time in listed] == [format_seconds(plan(memory_limit=limit, **c).step_time) for c in changes]


def test_remedies_are_planned_once_and_only_when_they_are_read(monkeypatch):
    asked, answer = [], Question.answer
    monkeypatch.setattr(Question, "answer", lambda question: asked.append(question) or answer(question))
    plan = planner(ratios=(1,), batch=1)[0]
    with pytest.raises(PlanError) as caught:
        plan(ranks=1, memory_limit=0.9 * plan(ranks=1, recompute="full").peak_memory[0])
    assert not asked
    message, searches = str(caught.value), len(asked)
    assert "\nEach of these would fit:\n  offloading" in message
    assert str(pickle.loads(pickle.dumps(caught.value))) == message and len(asked) == searches


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "cluster", "tuning"),
    [("llama-3-8b", "1xrtx4090", {}), ("llama-3-70b", "2xrtx4090", {"quantize": "nf4", "lora": 16})],
)
def test_large_models_fit_on_small_gpus(name, cluster, tuning):
    work = load_model(name, Request(batch=2, seq=2048, **tuning))
    record = fxcost.plan(work.model, kwargs=work.kwargs, cluster=cluster, measurements=None)._record
    assert all(rank.memory.peak <= rank.limit < 24 * 2**30 for rank in record.ranks)
    assert record.host_memory <= 128 * 2**30
