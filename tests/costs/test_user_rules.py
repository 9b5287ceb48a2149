import pytest
import torch
from torch import nn

import fxcost
from fxcost.costs.counts import registry
from fxcost.errors import FxcostWarning
from tests import oracle
from tests.costs.test_count_cases import Experts


@torch.library.custom_op("fxcost_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, grad: grad * 3)


@torch.library.custom_op("fxcost_tests::no_shape_function", mutates_args=())
def no_shape_function(x: torch.Tensor) -> torch.Tensor:
    return x[:2].clone()


def test_an_unknown_op_is_listed_and_warned_of():
    with pytest.warns(FxcostWarning, match="fxcost_tests::triple"):
        report = fxcost.analyze(lambda x: triple(triple(x)), torch.randn(5))
    assert report.unknown_ops == {"fxcost_tests::triple": 2}


def test_an_op_without_a_shape_function_runs_on_the_real_example():
    with pytest.warns(FxcostWarning):
        assert fxcost.flop_count(lambda x: no_shape_function(x).exp(), torch.randn(5))[0] == 2


@pytest.mark.parametrize(
    "key", [triple, torch.ops.fxcost_tests.triple, torch.ops.fxcost_tests.triple.default, "fxcost_tests::triple"]
)
def test_a_rule_for_one_call(key):
    report = fxcost.analyze(triple, torch.randn(5, requires_grad=True), rules={key: lambda x: 7 * x.numel()})
    assert (report.forward.flops, report.backward.flops, report.unknown_ops) == (35, 5, {})
    with pytest.warns(FxcostWarning):
        assert fxcost.analyze(triple, torch.randn(5)).unknown_ops


def test_a_registered_rule_holds_for_later_calls_and_yields_to_a_calls_own(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    fxcost.register_rule(triple)(lambda x: {"macs": x.numel()})
    assert fxcost.flop_count(triple, torch.randn(5)) == (10, 0)
    assert fxcost.analyze(triple, torch.randn(5), rules={triple: lambda x: 1}).forward.flops == 1


def test_a_rule_can_replace_ours():
    layer, x = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GELU()), torch.randn(2, 4)
    for key in (torch.ops.aten.gelu, nn.functional.gelu):
        assert fxcost.analyze(layer, x, rules={key: lambda x, **_: 8 * x.numel()}).forward.flops == 64 + 64


@pytest.mark.parametrize("formula", [lambda x: -1, lambda x: "many", lambda x: {"flop": 1}, lambda: 1, 5])
def test_a_bad_rule_is_named(formula):
    with pytest.raises(fxcost.FxcostError, match=r"rule for .*triple"):
        fxcost.analyze(triple, torch.randn(5), rules={triple: formula})


def routed():
    return nn.Sequential(nn.Linear(16, 16, bias=False), Experts())


@pytest.mark.parametrize("mark", [Experts, "1"])
def test_an_opaque_module_lets_a_meta_model_through(mark):
    with fxcost.MetaTensorMode():
        model = routed()
    x, rules = torch.randn(10, 16), {Experts: lambda x: {"macs": 2_112 * len(x)}}
    with pytest.raises(fxcost.FxcostError, match=r"(?s)module '1' \(Experts\) at .*test_count_cases.py:\d+.*opaque="):
        fxcost.analyze(model, x)
    report = fxcost.analyze(model, x, opaque=[mark], rules=rules)
    assert (report.modules["1"].forward.macs, report.modules["1"].backward.macs) == (21_120, 42_240)
    assert report.memory.grads == report.memory.params
    with pytest.warns(FxcostWarning, match="Experts"):
        assert "Experts" in fxcost.analyze(model, x, opaque=[mark]).unknown_ops


def test_a_rule_for_a_module_class_is_never_ignored():
    assert fxcost.analyze(routed(), torch.randn(10, 16), rules={nn.Sequential: lambda x: 7}).forward.flops == 7


def test_an_opaque_module_runs_on_any_data():
    model, other = routed(), (torch.randn(10, 16),)
    graph = fxcost.analyze(model, torch.randn(10, 16), opaque=[Experts], rules={Experts: lambda x: 1}).graph_module
    torch.testing.assert_close(oracle.gradients(graph, model, other), oracle.gradients(model, model, other))


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * 2)


def test_a_function_that_leaves_torch_is_unknown_until_it_has_a_rule():
    x = torch.randn(5, requires_grad=True)
    with pytest.warns(FxcostWarning):
        report = fxcost.analyze(ThroughNumpy.apply, x)
    assert set(report.unknown_ops) == {"ThroughNumpy", "ThroughNumpy (backward)"}
    torch.testing.assert_close(torch.autograd.grad(report.graph_module(x).sum(), x)[0], torch.full((5,), 2.0))
    report = fxcost.analyze(ThroughNumpy.apply, x, rules={ThroughNumpy: lambda x: {"flops": 5, "backward_flops": 6}})
    assert (report.forward.flops, report.backward.flops, report.unknown_ops) == (5, 6, {})
