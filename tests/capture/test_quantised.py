"""Models that hold quantised weights, against the libraries' own tensors and real steps."""

import copy

import pytest
import torch
from torch import nn

import fxcost
from tests import oracle
from tests.runtime.alone import one_rank

CPU = {"device": "cpu", "measurements": None}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")


def nbytes(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def adapted(layers):
    """A layer that trains, and frozen ones through which its gradient must come."""
    return nn.Sequential(nn.Linear(256, 256, bias=False), *layers)


class Int8(torch.Tensor):
    """A float wrapper around integers and scales, which dequantises inside each op."""

    def __new__(cls, ints, scale):
        return cls._make_wrapper_subclass(cls, ints.shape, ints.stride(), dtype=scale.dtype, device=ints.device)

    def __init__(self, ints, scale):
        self.ints, self.scale = ints, scale

    def __tensor_flatten__(self):
        return ["ints", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Int8(inner["ints"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return Int8(func(args[0].ints), func(args[0].scale))
        return func(*(a.ints * a.scale if isinstance(a, Int8) else a for a in args), **kwargs or {})


@pytest.mark.parametrize("options", [CPU, {"device": "h100", "autocast": "bf16"}])
def test_a_wrapper_is_dequantised_in_each_direction_and_no_copy_is_saved(options):
    layer, x = nn.Linear(256, 512, bias=False), torch.randn(4, 256)
    layer.weight = nn.Parameter(Int8(torch.ones(512, 256, dtype=torch.int8), torch.ones(512, 1)), requires_grad=False)
    report = fxcost.analyze(adapted([layer]), x, **options)
    own, elements = report.modules["1"], 512 * 256
    assert (own.params, own.memory.params, own.memory.saved, own.memory.grads) == (elements, elements + 512 * 4, 0, 0)
    assert own.forward.macs == own.backward.macs == 4 * elements
    assert own.forward.flops == own.backward.flops == 2 * 4 * elements + elements
    assert report.ops[1].memory.temporary >= elements * (2 if "autocast" in options else 4)
    assert not report.unknown_ops


def torchao_layers(kind):
    quantization = pytest.importorskip("torchao.quantization")
    layers = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))).requires_grad_(False)
    if kind == "nf4":
        for layer in layers:
            layer.weight = nn.Parameter(quantization.to_nf4(layer.weight), requires_grad=False)
    else:
        quantization.quantize_(layers, getattr(quantization, kind)())
    return list(layers)


@pytest.mark.parametrize("kind", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "nf4"])
def test_torchao(kind):
    model, x = adapted(torchao_layers(kind)), torch.randn(8, 256)
    report = fxcost.analyze(model, x, **CPU)
    parts = [getattr(layer.weight, name) for layer in model[1:] for name in layer.weight.__tensor_flatten__()[0]]
    assert report.memory.params == nbytes(model[0].weight, *parts)
    assert (report.params, report.forward.macs) == (5 * 256**2, 5 * 8 * 256**2)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
        model(x)
    dense = [each for each in saved if type(each) is torch.Tensor and each.numel() == 256**2]
    assert report.memory.saved == pytest.approx(nbytes(x, *dense), rel=0.01)
    torch.testing.assert_close(*(oracle.gradients(each, model, (x,), {}) for each in (report.graph_module, model)))


def bitsandbytes_layer(kind):
    bnb = pytest.importorskip("bitsandbytes")
    if kind == "int8":
        return bnb.nn.Linear8bitLt(256, 256, has_fp16_weights=False)
    return bnb.nn.Linear4bit(256, 256, compute_dtype=torch.float32, quant_type=kind, compress_statistics=kind == "nf4")


def held_by(weight):
    if (state := getattr(weight, "quant_state", None)) is None:
        return weight, weight.SCB
    nested = (state.offset, state.state2.absmax, state.state2.code) if state.nested else ()
    return weight, state.absmax, state.code, *nested


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_bitsandbytes(kind):
    model, x = adapted([bitsandbytes_layer(kind), bitsandbytes_layer(kind)]), torch.randn(8, 256)
    before_quantising = fxcost.analyze(model, x, device="h100")
    twin = copy.deepcopy(model).to("cpu")
    report = fxcost.analyze(model.to("cpu"), x, device="h100")
    assert report.modules["1"].memory.params == nbytes(*held_by(model[1].weight), model[1].bias)
    assert (report.params, report.forward.macs, report.unknown_ops) == (3 * 256**2 + 512, 3 * 8 * 256**2, {})
    assert report.backward.macs == 3 * 8 * 256**2
    assert report.memory == before_quantising.memory
    expected = oracle.gradients(twin, twin, (x,), {})
    for runner in (report.graph_module, model):
        torch.testing.assert_close(oracle.gradients(runner, model, (x,), {}), expected)


@pytest.mark.parametrize("kind", ["nf4", "int8", "Int8WeightOnlyConfig"])
def test_a_pipeline_trains_through_quantised_layers(kind):
    model = adapted(torchao_layers(kind) if "Config" in kind else [bitsandbytes_layer(kind).to("cpu")])
    x, y, loss_fn = torch.randn(8, 256), torch.randn(8, 256), nn.functional.mse_loss
    (expected,) = torch.autograd.grad(loss_fn(model(x), y), model[0].weight)
    plan = fxcost.plan(model, x, ranks=1, microbatches=2, loss_fn=loss_fn, target=y, **CPU)
    with one_rank():
        plan.pipeline(model).step(x, target=y)
    torch.testing.assert_close(model[0].weight.grad, expected)


def test_a_weight_that_has_lost_its_scales_is_refused():
    layer = bitsandbytes_layer("nf4").to("cpu")
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
    with pytest.raises(fxcost.FxcostError, match="without its scales"):
        fxcost.analyze(layer, torch.randn(2, 256), **CPU)


@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
def test_packed_linear_weights(dtype, width):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 8)), dtype=dtype)
    x = torch.randn(2, 256)
    report = fxcost.analyze(model, x, backward=False, **CPU)
    weights, biases = 256 * 128 + 128 * 8, 128 + 8
    assert (report.params, report.memory.params) == (weights + biases, width * weights + 4 * biases)
    assert report.memory.peak > report.memory.params
    assert torch.equal(report.graph_module(x), model(x))
    assert fxcost.analyze(report.graph_module, x, backward=False, **CPU).memory.params == report.memory.params
    plan = fxcost.plan(nn.Sequential(model, nn.Linear(8, 8)), x, ranks=2, microbatches=1, **CPU)
    assert plan.peak_memory[0] > width * 256 * 128


@pytest.mark.parametrize(
    ("dense", "shape"),
    [(nn.LSTM(8, 16, 2, bidirectional=True), (6, 2, 8)), (nn.GRU(8, 16), (6, 2, 8)), (nn.LSTMCell(8, 16), (12, 8))],
)
def test_quantised_recurrent_layers(dense, shape):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(dense))
    report = fxcost.analyze(model, torch.randn(shape), backward=False, **CPU)
    weights, biases = (sum(param.numel() for param in dense.parameters() if param.dim() == dim) for dim in (2, 1))
    assert (report.forward.macs, report.unknown_ops) == (12 * weights, {})
    assert (report.params, report.memory.params) == (weights + biases, weights + 4 * biases)
