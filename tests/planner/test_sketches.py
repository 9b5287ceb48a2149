"""A model costed from a few of its equal blocks, against the same model costed whole."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
import torch
import transformers

import fxcost
from fxcost.capture.inputs import Inputs
from fxcost.hardware.catalogue import resolve_device
from fxcost.models.loading import load_model
from fxcost.models.request import Request
from fxcost.planner import fitting, trials
from fxcost.planner.costs import Costs
from fxcost.planner.forms import Form, Forms
from fxcost.planner.tiling import tiled
from fxcost.recipe.options import Recipe
from fxcost.search import sketches
from fxcost.search.tracings import Tracings
from tests.api.test_clusters import planner


@pytest.fixture(autouse=True)
def every_model_counts_as_large(monkeypatch):
    monkeypatch.setattr(sketches, "LARGE", 0)


def tracings_of(model, inputs, fuse=False, passes=()):
    device = resolve_device("h100")
    options = {"autocast": None, "loss_fn": None, "target": None, "measurements": None, "rules": None, "opaque": ()}
    recipe = Recipe.checked(
        device=device, optimizer="adamw", discount_masked=False, passes=passes, fuse=fuse, **options
    )
    return Tracings(model, Inputs.given((), inputs, None, 0), [device], recipe)


def language_model(kind, layers):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, use_cache=False)
    with fxcost.MetaTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().train()
        ids = torch.zeros(1, 512, dtype=torch.long)
    return model, {"input_ids": ids, "labels": ids}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("kind", "layers", "degree", "fuse", "checkpointed"),
    [
        ("gpt2", 12, 1, False, True),  # tied, and so small that the device waits for the host
        ("llama", 12, 2, True, False),
        pytest.param("gemma2", 20, 2, False, False, marks=pytest.mark.sweep),  # two kinds of block take turns
        pytest.param("qwen3_moe", 12, 2, False, False, marks=pytest.mark.sweep),
    ],
)
def test_a_sketch_has_the_whole_models_costs(kind, layers, degree, fuse, checkpointed):
    model, inputs = language_model(kind, layers)
    if checkpointed:
        model.gradient_checkpointing_enable()
    tracings = tracings_of(model, inputs, fuse)
    sketch, whole = tracings.sketch(form := Form(1, (("tensor", degree),))), tracings.costed(form).chain
    assert np.allclose(sketch.ranges.prefix.table, whole.ranges.prefix.table, rtol=1e-6, atol=0)
    assert np.allclose(sketch.totals.table, whole.totals.table, rtol=1e-6, atol=0)
    assert sorted(sketch.activations) == sorted(whole.activations) and sorted(sketch.units) == sorted(whole.units)
    for name in ("crossing", "returning", "roughness", "opens", "blocks", "layers"):
        assert np.array_equal(getattr(sketch, name), getattr(whole, name)), name


def test_other_sizes_follow_from_two_traces():
    model, inputs = language_model("llama", 12)
    tracings = tracings_of(model, {name: ids.expand(8, -1).contiguous() for name, ids in inputs.items()})
    sketch = [tracings.sketch(Form(size)) for size in (2, 8, 4)][-1]
    assert tracings.tapes.accepted == {2, 8}
    assert np.allclose(
        sketch.ranges.prefix.table, tracings.costed(Form(4)).chain.ranges.prefix.table, rtol=1e-6, atol=0
    )


def test_blocks_of_one_class_and_unequal_sizes_are_costed_whole():
    with fxcost.MetaTensorMode():
        model = torch.nn.Sequential(*(torch.nn.Linear(8 + at, 9 + at) for at in range(24)))
    assert tracings_of(model, {"input": torch.zeros(2, 8)}).sketch(Form(1)) is None


def without_biases(modules):
    def rewrite(graph_module):
        for node in graph_module.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
            if int(node.args[1].target.partition(".")[0]) in modules:
                node.args = node.args[:2]

    return rewrite


def test_blocks_stay_equal_under_a_pass_that_treats_them_alike():
    with fxcost.MetaTensorMode():
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(24)))
    inputs = {"input": torch.zeros(2, 8)}
    alike = tracings_of(model, inputs, passes=without_biases(range(24)))
    sketch, whole = alike.sketch(Form(1)), alike.costed(Form(1)).chain
    assert np.allclose(sketch.totals.time, whole.totals.time, rtol=1e-6, atol=0)
    assert whole.totals.time < tracings_of(model, inputs).costed(Form(1)).chain.totals.time
    assert tracings_of(model, inputs, passes=without_biases({5, 11, 12, 20})).sketch(Form(1)) is None


def plan_without_sketches(monkeypatch, plan, **options):
    with monkeypatch.context() as patch:
        patch.setattr(sketches, "abridged", lambda tape: None)
        return plan(**options)


@pytest.mark.parametrize("tightness", [1.0, pytest.param(0.7, marks=pytest.mark.sweep)])
def test_the_search_on_sketches_finds_as_fast_a_plan(monkeypatch, tightness):
    plan = planner([4] * 14, width=2048, batch=4, length=4096)[0]
    limit = int(tightness * max(plan(cluster="2xh100").peak_memory))
    sketched = plan(cluster="2xh100", memory_limit=limit)
    whole = plan_without_sketches(monkeypatch, plan, cluster="2xh100", memory_limit=limit)
    assert max(sketched.peak_memory) <= limit
    ours, truth = ({name: each.step_time for name, each in p.families.items() if each.fits} for p in (sketched, whole))
    assert min(ours.values()) <= 1.01 * min(truth.values())
    assert all(ours[family] <= 1.05 * time for family, time in truth.items())  # those that lost are only listed


def test_a_false_sketch_is_found_out(monkeypatch):
    def too_quick(chain, *tiles):
        true = tiled(chain, *tiles)
        return dataclasses.replace(true, costs=Costs(true.costs.table / 2))

    plan, options = planner([4] * 14, batch=4)[0], {"ranks": 2, "schedule": "1f1b"}
    monkeypatch.setattr(sketches, "tiled", too_quick)
    assert plan(**options)._record == plan_without_sketches(monkeypatch, plan, **options)._record


@pytest.mark.parametrize(
    ("kind", "degrees"),
    [
        ("llama", {"tensor": (1, 4)}),
        pytest.param("qwen3_moe", {"tensor": (1, 2, 4), "expert": (1, 2, 16)}, marks=pytest.mark.sweep),
    ],
)
def test_a_form_takes_no_less_than_the_others_prove(kind, degrees):
    model, inputs = language_model(kind, 12)
    tracings = tracings_of(model, {name: ids.expand(4, -1).contiguous() for name, ids in inputs.items()})
    splits = itertools.product(*([(axis, degree) for degree in own] for axis, own in degrees.items()))
    every = [Form(size, tuple(pair for pair in each if pair[1] > 1)) for each in splits for size in (1, 2, 4)]
    chains = {form: tracings.sketch(form) for form in every}
    excess = {}
    for form in every[1:]:
        forms = Forms(tracings.costed, chains.get, tracings.dispatching)
        for other in set(every) - {form}:
            forms.model(other)
        excess[form] = float(forms.least(form).totals.time[0] / chains[form].totals.time[0])
    assert max(excess.values()) <= 1.01, {form[:2]: ratio for form, ratio in excess.items() if ratio > 1.01}


def planner_of(name, devices, batch):
    work = load_model(name, Request(batch=batch, seq=8192))
    options = {"cluster": f"{devices}xh100", "optimizer": fxcost.Optimizer(master_weights=True), "measurements": None}
    return functools.partial(fxcost.plan, work.model.bfloat16(), kwargs=work.kwargs, **options)


@pytest.mark.sweep
def test_no_pinned_pipeline_of_a_large_model_beats_the_free_search():
    plan = planner_of("llama-3-70b", 64, 256)
    best = min(each.step_time for each in plan().families.values() if each.fits)
    pins = [{"ranks": 8}, {"ranks": 16}, {"ranks": 8, "tensor_parallel": 4}, {"schedule": "interleaved"}]
    for pin in (*pins, {"ranks": 8, "tensor_parallel": 4, "schedule": "dualpipev"}, {"microbatches": 64}):
        assert best <= 1.01 * plan(**pin).step_time, pin


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "mesh"),
    [(("llama-3-70b", 64, 256), {"ranks": 1}), (("llama-3-405b", 512, 512), {"ranks": 8, "tensor_parallel": 8})],
)
def test_nor_does_one_that_offloads(model, mesh):
    plan = planner_of(*model)
    best = min(each.step_time for each in plan().families.values() if each.fits)
    assert best == pytest.approx(plan(offload="activations", **mesh).step_time, rel=0.04)  # it is only estimated
    assert best <= 1.01 * plan(offload="activations").step_time


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "stages_per_rank"), [(16, 2), (32, 4)])
def test_short_stages_are_estimated_to_hide_as_few_copies_as_their_exact_memory_shows(
    monkeypatch, ranks, stages_per_rank
):
    ratios = []

    def settled(*partition):
        exact = fitting.settle(*partition)
        ratios.append(fitting.estimated(*partition).step_time / exact.step_time)
        return exact

    monkeypatch.setattr(trials, "settle", settled)
    options = {"ranks": ranks, "stages_per_rank": stages_per_rank, "tensor_parallel": 4, "schedule": "interleaved"}
    planner_of("llama-3-405b", 512, 512)(offload="activations", shard="state", **options)
    assert ratios[0] == pytest.approx(1, abs=0.05)
