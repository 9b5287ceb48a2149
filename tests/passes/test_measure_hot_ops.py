import itertools
import statistics
import types

import pytest
import torch
from torch import nn

import fxcost
from benchmarks import step_time
from fxcost.api.calibration import calibrate
from fxcost.errors import FxcostWarning
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.store import Store
from fxcost.ir import annotations
from fxcost.kernels import hot_ops
from fxcost.kernels.stopwatch import Stopwatch, Times
from fxcost.passes import EstimateTime, MeasureHotOps


def mlp(width=256):
    with fxcost.MetaTensorMode():
        return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Dropout(), nn.Tanh())))


X = torch.empty(512, 256, device="meta", requires_grad=True)


def report(measurements=None, **options):
    return fxcost.analyze(mlp(), X, device="cpu", measurements=measurements, **options)


@pytest.fixture
def timed(monkeypatch):
    """The calls that were timed. Each takes one second, unless its name is in `timed.failing`."""

    class Calls(list):
        failing = {}  # noqa: RUF012

    def time_call(self, call, seconds):
        if error := calls.failing.get(call.op.overloadpacket.__name__):
            raise error
        calls.append(call)
        return Times((1.0,))

    calls = Calls()
    monkeypatch.setattr(Stopwatch, "time_call", time_call)
    return calls


def test_a_real_measurement_reaches_analyze_and_disturbs_nothing(tmp_path):
    graph, path, state = report().graph_module, tmp_path / "times.json", torch.get_rng_state()
    with torch.no_grad(), fxcost.MetaTensorMode():
        MeasureHotOps("cpu", measurements=path)(graph)
    assert torch.equal(state, torch.get_rng_state())
    assert report().measured_share == 0
    assert report(path).measured_share >= 0.9
    assert sum(node.meta["time"].forward for node in graph.graph.nodes) == pytest.approx(report(path).forward.time)
    assert "aten.addmm.default(f32[256], f32[512,256], f32[256,256]@[1,256])" in Store(path).current(
        resolve_device("cpu")
    )


def test_each_distinct_op_is_timed_once_and_then_comes_from_the_cache(timed, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    MeasureHotOps("cpu", share=1)(report(optimizer=None).graph_module)
    count = len(timed)
    assert count == len(set(timed)) >= 8
    found = report("auto", optimizer=None)
    assert found.modules["0"].forward.time == pytest.approx(1, abs=1e-3)
    assert found.modules["3"].backward.time == pytest.approx(3, abs=1e-3)  # two products and the bias's sum
    assert found.measured_share == pytest.approx(1)
    assert fxcost.analyze(mlp(), X, device="h100").measured_share == 0
    MeasureHotOps("cpu", share=1)(found.graph_module)
    assert len(timed) == count
    MeasureHotOps("cpu", share=1, again=True)(found.graph_module)
    assert len(timed) == 2 * count


def test_ops_stay_in_proportion_on_a_core_whose_pace_changes(monkeypatch):
    """Each job takes a second of the clock, and every op a millisecond at the core's usual pace."""
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(hot_ops, "time", clock)
    paces = itertools.cycle([0.8] * 6 + [1.2] * 6)

    def run(_):
        clock.now += 1
        return 1e-3 * next(paces)

    jobs = [hot_ops.Job(str(at), "op", calls=1, estimate=1e-3, nbytes=8, run=run) for at in range(10)]

    def measured(budget):
        outcomes = hot_ops.measure(jobs, resolve_device("cpu"), {}, share=1, budget=budget)
        return list({outcome.job.signature: outcome.seconds for outcome, _ in outcomes}.values())

    assert measured(budget=120) == pytest.approx([1e-3] * 10, rel=0.01)
    start = clock.now
    measured(budget=25)
    assert clock.now - start <= 25


def test_it_stops_at_the_share_and_keeps_results_on_the_graph(timed):
    graph = MeasureHotOps("cpu", measurements=None)(report(optimizer=None).graph_module).graph_module
    assert len(timed) == 1  # a second dwarfs all the estimates
    EstimateTime("cpu", measurements=None)(graph)
    assert sum(node.meta["time"].measured for node in graph.graph.nodes) >= 3


def test_the_optimizer_takes_its_measured_time(timed, monkeypatch, tmp_path):
    monkeypatch.setattr(Stopwatch, "time_optimizer", lambda *_: Times((7.0,)))
    MeasureHotOps("cpu", share=1, measurements=tmp_path / "m.json")(report().graph_module)
    found = report(tmp_path / "m.json")
    assert found.step_time - found.forward.time - found.backward.time == pytest.approx(7)


def test_an_op_out_of_memory_keeps_its_estimate(timed):
    timed.failing = {"addmm": torch.OutOfMemoryError("CUDA out of memory")}
    graph = report(optimizer=None).graph_module
    before = {node: node.meta["time"] for node in graph.graph.nodes if "linear" in node.name}
    with pytest.warns(FxcostWarning, match="out of memory"):
        MeasureHotOps("cpu", share=1, measurements=None)(graph)
    assert all(node.meta["time"].forward == old.forward for node, old in before.items())
    assert all(node.meta["time"].backward > 1 for node in before)


def test_what_cannot_fit_or_finish_is_not_started(timed):
    for width, reason in ((2**20, "out of memory"), (8192, "time budget")):
        graph = fxcost.analyze(torch.mm, (torch.empty(width, width, device="meta"),) * 2, device="cpu").graph_module
        with pytest.warns(FxcostWarning, match=reason):
            MeasureHotOps("cpu", budget=0.01, measurements=None)(graph)
    assert not timed


def test_an_interruption_keeps_what_was_measured(timed, tmp_path):
    timed.failing = {"tanh_backward": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        MeasureHotOps("cpu", share=1, measurements=tmp_path / "m.json")(report(optimizer=None).graph_module)
    assert len(Store(tmp_path / "m.json").current(resolve_device("cpu"))) == len(timed) > 0


def test_interpreter_times_never_enter_the_store(timed, tmp_path, monkeypatch):
    monkeypatch.setattr(hot_ops, "interpreting", lambda: True)
    graph = fxcost.analyze(lambda x: fxcost.kernels.matmul(x, x.T).relu(), X, device="cpu").graph_module
    with pytest.warns(FxcostWarning, match="interpreter"):
        MeasureHotOps("cpu", share=1, measurements=tmp_path / "m.json")(graph)
    stored = Store(tmp_path / "m.json").current(resolve_device("cpu"))
    assert stored and not any("fxcost" in signature for signature in stored)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "mi300x"}, "needs the device itself"),
        ({"share": 95}, "such as 0.95"),
        ({"budget": float("nan")}, "budget"),
        ({"measurements": "/no/such/folder/m.json"}, "Cannot write"),
        ({"measurements": 3}, "a path"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, words):
    with pytest.raises(fxcost.FxcostError, match=words):
        MeasureHotOps(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["resnet18", "gpt2", "llama", "lstm"])
def test_every_op_can_be_measured_on_a_gpu(name, autocast):
    model, inputs = step_time.MODELS[name](1)
    graph = fxcost.analyze(model, (), inputs, device="cuda", autocast=autocast, measurements=None).graph_module
    MeasureHotOps("cuda", share=1, measurements=None)(graph)
    assert not [each for each in annotations.peek(graph, "MeasureHotOps").outcomes if not each.seconds]


@pytest.mark.gpu
def test_predictions_match_real_steps_on_a_gpu():
    device, _ = calibrate("cuda")
    errors = [step_time.compare(step_time.build(name, "cuda"), device).errors() for name in step_time.MODELS]
    print(dict(zip(step_time.MODELS, errors, strict=True)))
    calibrated, measured = (statistics.median(map(abs, column)) for column in zip(*errors, strict=True))
    assert calibrated <= 0.25
    assert measured <= 0.10
