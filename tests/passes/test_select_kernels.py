import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcost
from fxcost.errors import FxcostWarning
from fxcost.ir import annotations
from fxcost.kernels import candidates, compiling, fused
from fxcost.kernels.stopwatch import Stopwatch, Times
from fxcost.passes import SelectKernels, ShapeProp
from tests import zoo
from tests.oracle import gradients, real_memory

STEADY = (1.0,) * 7


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32, bias=False), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def gated():
    return nn.Sequential(Gated(), Gated()), (torch.randn(4, 64, 16),)


@pytest.fixture(autouse=True)
def no_chains(monkeypatch):
    monkeypatch.setattr(fused, "_chains", {})


@pytest.fixture
def uncompiled(monkeypatch):
    """Chains run as the graphs that Inductor would be given, which saves its seconds."""
    monkeypatch.setattr(compiling, "inductor_compile", lambda graph, _: graph)


@pytest.fixture
def challenger(monkeypatch):
    """Set `.runs` to the times of every candidate but ATen's, whose runs take a second."""

    def time(self, functions, *_, **__):
        own = 2 if len(functions) > 2 or functions[-1].__name__ == "backward" else 1
        return [Times(STEADY if at < own else time.runs) for at in range(len(functions))]

    time.runs = (0.5,) * 7
    monkeypatch.setattr(Stopwatch, "time", time)
    return time


def select(model, args, kwargs=None, device="cpu", **options):
    graph = ShapeProp()(fxcost.trace(model, args, kwargs)).graph_module
    return SelectKernels(device, **{"measurements": None, "share": 1} | options)(graph)


def targets(graph):
    return [getattr(node.target, "__name__", node.target) for node in graph.graph.nodes]


def assert_trains_alike(graph, model, args, kwargs=None, **tolerance):
    torch.testing.assert_close(
        gradients(graph, model, args, kwargs), gradients(model, model, args, kwargs), **tolerance
    )


def test_inductor_wins_and_the_new_graph_is_costed(challenger, tmp_path):
    model, args = gated()
    graph, modified = select(model, args, measurements=tmp_path / "m.json")
    assert modified
    assert targets(graph).count("fused") == 2
    assert_trains_alike(graph, model, args)
    torch.testing.assert_close(copy.deepcopy(graph)(*args), model(*args))
    old, new = (fxcost.analyze(each, args, device="cpu", measurements=tmp_path / "m.json") for each in (model, graph))
    assert (new.forward.flops, new.backward.flops, new.unknown_ops) == (old.forward.flops, old.backward.flops, {})
    assert new.memory.saved == real_memory(graph, args).saved == old.memory.saved - 2 * 4 * 64 * 32 * 4
    assert (new.forward.time, new.backward.time) == pytest.approx((1, 1), abs=0.01)


@pytest.mark.parametrize(
    "name", [name if name == "llama" else pytest.param(name, marks=pytest.mark.sweep) for name in zoo.MODELS]
)
def test_every_chain_of_a_model_can_be_replaced(name, uncompiled, challenger, monkeypatch):
    monkeypatch.setattr(candidates, "_SMALLEST_SHARE", 0)
    model, args, kwargs = zoo.build(name, dropout=0.1)
    graph, modified = select(model, args, kwargs)
    assert modified
    assert not [
        entry for trial in annotations.peek(graph, "SelectKernels") for entry in trial.entries[1:] if entry.problem
    ]
    assert_trains_alike(graph, model, args, kwargs)


def test_a_stored_race_gives_the_same_graph_until_it_is_run_again(uncompiled, challenger, tmp_path):
    store = tmp_path / "m.json"
    first = select(*gated(), measurements=store).graph_module
    fused._chains.clear()  # as in another process
    challenger.runs = (0.97,) * 7
    model, args = gated()
    second = select(model, args, measurements=store).graph_module
    assert second.code == first.code
    assert_trains_alike(second, model, args)
    assert not select(model, args, measurements=store, again=True).modified
    assert not select(model, args, measurements=store).modified


def test_the_new_graph_can_be_planned_and_split(uncompiled, challenger):
    model, args = gated()
    graph = select(model, args).graph_module
    batch = args[0].repeat(3, 1, 1)  # the graph holds for one micro-batch
    first, second = fxcost.plan(graph, batch, ranks=2, device="cpu", microbatches=3, stages_per_rank=1).split(graph)
    assert (targets(first) + targets(second)).count("Fused") == 2
    assert_trains_alike(lambda x: second(*first(x)), model, args)


def test_autocast_checkpoints_and_writes_survive(uncompiled, challenger):
    class Mixed(Gated):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                x = torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False).float()
            before = x.detach().cos() * 2
            x[:, 0] = 1
            view = (x.sin() + before).transpose(0, 1)
            view.mul_(2)
            return view.exp().sum() + x.detach().tanh().argmax()

    model, args = Mixed(), gated()[1]
    graph, modified = select(model, args)
    assert modified
    assert_trains_alike(graph, model, args)


@pytest.mark.parametrize(
    "runs", [(0.97,) * 7, (1.2,) * 7, (0.1, 0.2, 0.3, 0.8, 1.3, 1.4, 1.5)], ids=["near", "slower", "noisy"]
)
def test_no_clear_win_changes_nothing(runs, uncompiled, challenger):
    challenger.runs = runs
    assert not select(*gated()).modified


def test_a_candidate_that_fails_to_compile_is_reported_and_skipped(challenger, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(compiling, "inductor_compile", fail)
    with pytest.warns(FxcostWarning, match=r"silu, mul.*inductor is skipped.*no C"):
        assert not select(*gated()).modified


def test_a_candidate_with_a_wrong_gradient_is_reported_and_skipped(challenger, monkeypatch):
    def skewed(graph, _):
        return lambda *tensors: [out * (1.01 if len(tensors) > 2 else 1) for out in graph(*tensors)]

    monkeypatch.setattr(compiling, "inductor_compile", skewed)
    with pytest.warns(FxcostWarning, match="differ from ATen"):
        assert not select(*gated()).modified


def test_a_chain_refuses_what_it_was_not_compiled_for(uncompiled, challenger):
    model, args = gated()
    graph = select(model.requires_grad_(False), args).graph_module
    model.requires_grad_()
    with pytest.raises(fxcost.FxcostError, match="now needs a gradient"):
        graph(*args)
    model.requires_grad_(False)
    with pytest.raises(fxcost.FxcostError, match="compiled for f32"):
        graph.double()(args[0].double())
    fused._chains.clear()
    with pytest.raises(fxcost.FxcostError, match="another process"):
        graph(args[0].double())


def test_triton_takes_the_place_of_products_and_reductions(uncompiled, challenger, monkeypatch):
    """It is offered as on a GPU, and its ops then fall back to ATen."""
    monkeypatch.setattr(candidates, "backend", lambda kind: "triton")
    layers, args = gated()

    def model(x):
        y = layers(x)
        return torch.addmm(y[0, 0], y[0], y[1, :16]) @ y.mT[2] @ y[3].amax(1, keepdim=True)

    graph = select(model, args).graph_module
    assert targets(graph).count("matmul.default") == 9
    torch.testing.assert_close(gradients(graph, layers, args), gradients(model, layers, args))
    assert fxcost.flop_count(graph, *args)[0] == fxcost.flop_count(model, *args)[0]
    monkeypatch.setattr(compiling, "inductor_compile", None)
    with pytest.warns(FxcostWarning, match="inductor is skipped"):
        graph = select(lambda x: x.amax(1, keepdim=True), args).graph_module
    assert "reduce.default" in targets(graph)
    assert torch.equal(graph(*args), args[0].amax(1, keepdim=True))


def test_the_interpreter_is_no_candidate(uncompiled, challenger, monkeypatch):
    monkeypatch.setattr(candidates, "backend", lambda kind: "interpreter")
    trials = annotations.peek(select(*gated()).graph_module, "SelectKernels")
    assert {entry.candidate.name for trial in trials for entry in trial.entries} == {"aten", "inductor"}


@pytest.mark.gpu
def test_real_races_on_a_gpu():
    model, x = nn.Sequential(Gated(), Gated()).cuda(), torch.randn(64, 4096, 16, device="cuda")
    graph = select(model, (x,), device="cuda").graph_module
    entries = [entry for trial in annotations.peek(graph, "SelectKernels") for entry in trial.entries]
    assert {entry.candidate.name for entry in entries if not entry.problem} == {"aten", "triton", "inductor"}
    assert_trains_alike(graph, model, (x,), rtol=1e-3, atol=1e-2)
