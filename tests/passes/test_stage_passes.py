"""PartitionStages, SplitStages and Recompute."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.fx.passes.infra.pass_manager import PassManager

import fxcost
from fxcost import passes
from fxcost.errors import PassOrderError, PlanError
from fxcost.passes.partition_stages import costed_ops
from fxcost.planner.chain import Running
from fxcost.planner.recomputation import Recomputation
from tests import zoo
from tests.oracle import gradients, real_memory


def costed(graph, *args):
    steps = [passes.ShapeProp(*args), passes.CountFlops(), passes.BackwardCost()]
    steps += [passes.EstimateMemory("cpu", optimizer=None), passes.EstimateTime("cpu", measurements=None)]
    return PassManager(steps)(graph).graph_module


def test_a_symbolic_trace_is_cut_and_split():
    model, (x,), _ = zoo.build("resnet")
    graph = costed(torch.fx.symbolic_trace(model), x)
    passes.PartitionStages(3)(graph)
    stages = [node.meta["stage"] for node in graph.graph.nodes if node.op == "call_module"]
    assert stages == sorted(stages) and set(stages) == {0, 1, 2}
    split = PassManager([passes.SplitStages()])(graph).graph_module
    assert [name for name, _ in split.named_children()] == ["stage_0", "stage_1", "stage_2"]
    torch.testing.assert_close(gradients(split, model, (x,)), gradients(model, model, (x,)))
    flops = [fxcost.flop_count(each, x) for each in (split, model)]
    assert flops[0] == pytest.approx(flops[1], rel=1e-3)


@pytest.mark.parametrize("each", [passes.PartitionStages(2), passes.SplitStages(), passes.Recompute(1)])
def test_a_pass_run_too_early_names_those_that_it_needs(each):
    with pytest.raises(PassOrderError, match="ShapeProp"):
        each(fxcost.trace(nn.Linear(2, 2), torch.ones(1, 2)))


@pytest.mark.parametrize(("name", "batch", "share"), [("gpt2", 32, 0.5), ("llama", 32, 0.75), ("resnet", 64, 0.9)])
def test_a_recomputed_graph_fits_as_predicted_with_the_same_gradients_and_buffers(name, batch, share):
    model, args, kwargs = zoo.build(name, batch, dropout=0.2)
    reference = copy.deepcopy(model)
    graph = costed(fxcost.trace(model, args, kwargs))
    limit = int(graph.meta["memory"].peak * share)
    assert not passes.Recompute(graph.meta["memory"].peak)(graph).modified
    result = passes.Recompute(limit)(graph)
    lean = costed(result.graph_module)
    assert result.modified and lean.meta["memory"].peak <= limit
    torch.testing.assert_close(gradients(lean, model, args, kwargs), gradients(reference, reference, args, kwargs))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert real_memory(lean, args, kwargs).peak == pytest.approx(lean.meta["memory"].peak, rel=0.03)


def all_regions(start, stop):
    if start >= stop:
        yield ()
        return
    yield from all_regions(start + 1, stop)
    for end in range(start + 2, stop + 1):
        yield from (((start, end), *rest) for rest in all_regions(end, stop))


@pytest.mark.parametrize("widths", [[64, 256, 64, 256, 64, 256], [512, 128, 64, 64, 32, 128]])
def test_recomputation_adds_about_the_least_time_of_any_regions(widths):
    layers = [(nn.Linear(a, b), nn.GELU()) for a, b in itertools.pairwise(widths)]
    model = nn.Sequential(*itertools.chain(*layers), nn.Linear(widths[-1], 1))
    graph = costed(fxcost.trace(model, torch.ones(4096, widths[0])))
    chain = costed_ops(graph, "test", whole=True).chain
    timer, plain = Recomputation(chain), chain.measure(0, len(chain), Running()).first_backward
    every = [
        (plain - chain.measure(0, len(chain), Running(regions)).first_backward, timer.time(regions, 0))
        for regions in all_regions(0, len(chain))
    ]
    peak, most = graph.meta["memory"].peak, max(relief for relief, _ in every)
    step = sum(node.meta["time"].forward + node.meta["time"].backward for node in graph.graph.nodes)
    for share in (0.2, 0.5, 0.8, 0.99):
        lean = costed(passes.Recompute(peak - share * most)(graph).graph_module)
        assert lean.meta["memory"].peak <= peak - share * most
        added = sum(node.meta["time"].recompute for node in lean.graph.nodes)
        assert added <= min(time for relief, time in every if relief >= share * most) + 0.01 * step, share
    with pytest.raises(PlanError, match="over the limit"):
        passes.Recompute(peak - 1.01 * most)(graph)
