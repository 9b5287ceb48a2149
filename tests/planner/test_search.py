"""The search against exhaustive search, on random graphs."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import fxcost
from fxcost.errors import PlanError
from fxcost.hardware.catalogue import resolve_device
from fxcost.passes.estimate_time import time_estimate
from fxcost.passes.partition_stages import costed_ops
from fxcost.planner import partition
from fxcost.planner.fitting import settle
from fxcost.planner.patterns import pattern_of
from fxcost.planner.pricing import Pricing
from fxcost.planner.recomputation import Recomputation
from fxcost.stages.cluster import cluster_of
from tests.schedules import LOOPED, SCHEDULES, V_SHAPED


class Graph(nn.Module):
    """Layers of random widths. Each may add an earlier result of its width, or reuse an earlier layer."""

    def __init__(self, layers):
        super().__init__()
        self.layers, self.extras, width = nn.ModuleList(), [], 512
        for out, extra in layers:
            twin = next((each for each in self.layers if each.weight.shape == (out, width)), None)
            self.layers.append(twin if twin and extra == "tie" else nn.Linear(width, out, device="meta"))
            self.extras.append(extra)
            width = out

    def forward(self, x):
        earlier = {}
        for layer, extra in zip(self.layers, self.extras, strict=True):
            x = layer(x)
            if extra == "skip" and x.shape in earlier:
                x = x + earlier[x.shape]
            elif extra in ("gelu", "relu"):
                x = getattr(nn.functional, extra)(x)
            earlier.setdefault(x.shape, x)
        return x.mean()


layer = st.tuples(st.sampled_from([256, 512, 1024, 3072]), st.sampled_from(["gelu", "relu", "skip", "tie"]))


@st.composite
def problems(draw, most=7):
    schedule = draw(st.sampled_from(SCHEDULES))
    per_rank = 2 if schedule in LOOPED + V_SHAPED else 1
    devices = draw(st.lists(st.sampled_from(["a100-80gb", "h100"]), min_size=2, max_size=4 if per_rank == 1 else 2))
    model = Graph(draw(st.lists(layer, min_size=4, max_size=most)))
    return model, devices, schedule, per_rank, draw(st.sampled_from([2, 4, 8])), draw(st.sampled_from([9, 0.95, 0.8]))


def against_exhaustive(model, devices, schedule, per_rank, count, tightness):
    x = torch.empty(count * 4096, 512, device="meta")
    options = {"ranks": len(devices), "device": devices, "schedule": schedule, "stages_per_rank": per_rank}
    options |= {"microbatches": count, "measurements": None}
    limit = int(max(fxcost.plan(model, x, **options).peak_memory) * tightness)

    graphs = [
        fxcost.analyze(model, x[:4096], device=name, measurements=None).graph_module for name in dict.fromkeys(devices)
    ]
    chain = costed_ops(graphs[0], "test", [time_estimate(graph, "test") for graph in graphs]).chain
    cluster = cluster_of([resolve_device(name) for name in devices], x.nbytes, limit)
    pricing = Pricing(Recomputation(chain), cluster, pattern_of(schedule).events(len(devices), per_rank, count), "auto")
    every = itertools.combinations(chain.valid, len(devices) * per_rank - 1)
    layouts = [settle(pricing, partition.edges(chain, cuts), "given") for cuts in every]
    best = min((layout.step_time for layout in layouts if layout.shortfall <= 0), default=None)
    if best is None:
        with pytest.raises(PlanError, match="No plan fits"):
            fxcost.plan(model, x, **options, memory_limit=limit)
        return
    plan = fxcost.plan(model, x, **options, memory_limit=limit)
    assert max(plan.peak_memory) <= limit
    assert best * 0.999 <= plan.step_time <= best * 1.01


@settings(max_examples=10)
@given(problems(most=5))
def test_no_partition_is_better_and_no_limit_is_broken(problem):
    against_exhaustive(*problem)


def test_nor_where_no_plan_was_expected_to_fit():
    layers = zip((1024, 256, 256, 256, 512, 1024), ("skip", "tie", "gelu", "tie", "skip", "relu"), strict=True)
    against_exhaustive(Graph(layers), ["a100-80gb"] * 2, "gpipe", per_rank=1, count=8, tightness=0.8)


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@settings(max_examples=150, phases=[Phase.generate])
@given(problems(most=9))
def test_sweep(problem):
    against_exhaustive(*problem)


@settings(max_examples=8)
@given(problems())
def test_the_search_for_large_graphs_finds_the_same_on_small_ones(problem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition, "MOST_ENUMERATED", 0)
        against_exhaustive(*problem[:-1], 9)


@given(st.lists(st.integers(1, 50), min_size=4, max_size=9), st.integers(2, 4))
def test_the_lightest_path_is_the_exact_contiguous_partition(weights, stages):
    before = np.cumsum([0, *weights])
    windows = partition._windows(partition._quantiles(np.array(weights), np.ones(stages)), len(before), 99)
    tables = [
        np.where(stop > start[:, None], before[stop] - before[start, None], np.inf)
        for start, stop in itertools.pairwise(windows)
    ]
    every = itertools.combinations(range(1, len(weights)), stages - 1)
    best = min(np.diff(before[[0, *cuts, -1]]).max() for cuts in every)
    assert np.diff(before[partition._lightest_path(windows, tables)]).max() == best


@pytest.mark.parametrize("widths", [(512, 3072, 512, 1024), (3072, 256, 3072, 3072)])
def test_each_open_choice_is_as_good_as_the_best_pinned_one(widths):
    model, x = Graph([(width, "gelu") for width in widths]), torch.empty(8, 1024, 512, device="meta")
    options = {"ranks": 2, "device": "a100-80gb", "measurements": None}
    pinned = [fxcost.plan(model, x, **options, microbatches=count) for count in (1, 2, 4, 8)]
    pinned += [fxcost.plan(model, x, **options, schedule=name) for name in SCHEDULES]
    assert fxcost.plan(model, x, **options).step_time <= 1.005 * min(plan.step_time for plan in pinned)
