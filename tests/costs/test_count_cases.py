"""Counts that other tools got wrong. Each value is worked out from a formula."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fxcost
from tests import oracle


def macs(model, *args, device="cpu", kwargs=None, **options):
    report = fxcost.analyze(model, args, kwargs, device=device, **options)
    assert not report.unknown_ops
    return report.forward.macs, report.backward.macs


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def test_a_grouped_convolutions_weight_gradient_is_not_multiplied_by_the_groups():
    assert macs(nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False), leaf(2, 32, 16, 16)) == (147_456, 294_912)


def test_a_transposed_convolution_counts_by_its_input():
    layer = nn.ConvTranspose2d(8, 4, 2, stride=2, bias=False)
    assert macs(layer, torch.randn(1, 8, 5, 5)) == (3_200, 3_200)
    assert macs(layer, leaf(1, 8, 5, 5)) == (3_200, 6_400)


@pytest.mark.parametrize("device", ["cpu", "h100", "a100-80gb", "t4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.5}])
def test_attention_is_dense_on_every_kernel(device, dtype, options):
    q, k, v = (leaf(2, 4, 32, 16, dtype=dtype) for _ in range(3))
    assert macs(F.scaled_dot_product_attention, q, k, v, kwargs=options, device=device) == (262_144, 524_288)


@pytest.mark.parametrize("device", ["cpu", "h100", "a100-80gb"])
@pytest.mark.parametrize(("needs", "products"), [("v", 1), ("q", 2), ("k", 2), ("qv", 3)])
def test_attention_counts_only_the_gradients_that_are_needed(device, needs, products):
    operands = [torch.randn(2, 4, 32, 16, dtype=torch.bfloat16, requires_grad=name in needs) for name in "qkv"]
    assert macs(F.scaled_dot_product_attention, *operands, device=device)[1] == products * 131_072
    assert oracle.real_macs(F.scaled_dot_product_attention, operands)[1] == products * 131_072


@pytest.mark.parametrize("device", ["cpu", "h100"])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"is_causal": True, "dropout_p": 0.1},
        {"attn_mask": torch.ones(32, 32, dtype=torch.bool).tril()},
        {"attn_mask": torch.full((32, 32), -torch.inf).triu(1)},
    ],
)
def test_masked_pairs_can_be_discounted(device, options):
    q, k, v = (leaf(2, 4, 32, 16) for _ in range(3))
    found = macs(F.scaled_dot_product_attention, q, k, v, kwargs=options, device=device, discount_masked=True)
    assert found == (135_168, 270_336)


@pytest.mark.parametrize("device", ["cpu", "h100"])
def test_grouped_query_attention_counts_by_the_query_heads(device):
    operands = leaf(1, 8, 32, 16), leaf(1, 2, 32, 16), leaf(1, 2, 32, 16)
    assert macs(F.scaled_dot_product_attention, *operands, kwargs={"enable_gqa": True}, device=device)[0] == 262_144


def test_padding_a_head_for_the_kernel_adds_no_macs():
    q = leaf(2, 4, 32, 12, dtype=torch.bfloat16)
    assert macs(F.scaled_dot_product_attention, q, q, q, device="a100-80gb") == (196_608, 393_216)


def test_attention_follows_a_kernel_that_the_model_forces():
    def forced(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    q = leaf(2, 4, 32, 16)
    assert macs(forced, q) == (262_144, 524_288)
    holder = nn.Module()
    holder.forward = forced
    assert fxcost.analyze(forced, q, device="cpu").memory.saved == oracle.real_memory(holder, (q,)).saved


def test_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 32, 32, device="cpu")

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j), block_mask=mask)

    operands = tuple(torch.randn(2, 4, 32, 16) for _ in range(3))
    assert macs(attend, *operands) == (262_144, 0)
    assert macs(attend, *operands, discount_masked=True)[0] == 135_168
    assert macs(attend, *(leaf(2, 4, 32, 16) for _ in range(3)), device="h100") == (262_144, 524_288)
    torch.testing.assert_close(fxcost.trace(attend, operands)(*operands), attend(*operands))


@pytest.mark.parametrize("state", ["training", "eval", "frozen", "inference"])
def test_an_encoder_layer_counts_the_same_on_its_fast_path(state):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).train(state == "training")
    layer.requires_grad_(state != "frozen")
    assert macs(layer, torch.randn(1, 10, 64), backward=state != "inference")[0] == 340_480


def test_the_fused_encoder_and_attention_kernels_have_rules():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, attention = torch.randn(1, 10, 64), nn.MultiheadAttention(64, 4, batch_first=True).requires_grad_(False)
    weights = attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.weight, attention.out_proj.bias
    graph = make_fx(lambda x: torch._native_multi_head_attention(x, x, x, 64, 4, *weights)[0])(x)
    assert macs(graph, x)[0] == oracle.real_macs(attention, (x, x, x))[0]
    norm, wide, narrow = torch.ones(64), nn.Linear(64, 128), nn.Linear(128, 64)
    rest = (False, False, 1e-5, norm, norm, norm, norm, *wide.parameters(), *narrow.parameters())
    assert (
        macs(lambda x: torch._transformer_encoder_layer_fwd(x, 64, 4, *weights, *rest), x, backward=False)[0] == 340_480
    )


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.LSTM(8, 16, bias=False), 18_432),
        (nn.GRU(8, 16, bias=False), 13_824),
        (nn.LSTM(8, 16, bias=False, proj_size=4), 9_984),
    ],
)
def test_recurrent_layers(layer, expected):
    assert macs(layer, torch.randn(6, 2, 8))[0] == expected


@pytest.mark.parametrize(("kind", "gates", "arithmetic"), [("RNN", 1, 1), ("GRU", 3, 7), ("LSTM", 4, 10)])
@pytest.mark.parametrize("bias", [False, True])
def test_recurrent_flops_are_products_biases_and_gates(kind, gates, arithmetic, bias):
    step = 2 * gates * 16 * (8 + 16) + bias * 2 * gates * 16 + arithmetic * 16
    assert fxcost.flop_count(getattr(nn, kind)(8, 16, bias=bias), torch.randn(6, 2, 8))[0] == 12 * step
    assert fxcost.flop_count(getattr(nn, kind + "Cell")(8, 16, bias=bias), torch.randn(2, 8))[0] == 2 * step


def test_a_long_sequence_makes_no_more_nodes():
    short, long = (fxcost.analyze(nn.GRU(8, 16), torch.empty(n, 2, 8, device="meta")) for n in (10, 10_000_000))
    assert len(short.ops) == len(long.ops)
    assert long.forward.macs == 1_000_000 * short.forward.macs


class Packed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = nn.LSTM(8, 16, bias=False, **options)

    def forward(self, x, lengths):
        return pad_packed_sequence(self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])


def test_a_packed_batch_counts_its_real_steps():
    x, lengths = leaf(5, 3, 8), torch.tensor([2, 5, 1])
    assert macs(Packed(), x, lengths)[0] == 12_288
    assert macs(nn.LSTM(8, 16, bias=False), pack_padded_sequence(x, [5, 2, 1]))[0] == 12_288
    model = Packed(bidirectional=True, num_layers=2)
    assert macs(model, x, lengths) == oracle.real_macs(model, (x, lengths))
    graph = fxcost.trace(model, (x, lengths))
    torch.testing.assert_close(
        oracle.gradients(graph, model, (x, lengths)), oracle.gradients(model, model, (x, lengths))
    )
    with pytest.raises(fxcost.FxcostError, match="holds only for data"):
        graph(x, torch.tensor([3, 5, 1]))


def test_einsum():
    product = lambda a, b: torch.einsum("bhid,bhjd->bhij", a, b)  # noqa: E731
    assert macs(product, torch.randn(2, 4, 8, 16), torch.randn(2, 4, 12, 16)) == (12_288, 0)


def test_bilinear_is_two_contractions():
    assert macs(nn.Bilinear(5, 7, 3, bias=False), torch.randn(4, 5), torch.randn(4, 7))[0] == 4 * 3 * (5 * 7 + 7)


def test_a_shared_layer_counts_each_call_and_its_parameters_once():
    shared = nn.Linear(32, 32, bias=False)
    report = fxcost.analyze(nn.Sequential(*(nn.Sequential(shared) for _ in range(3))), torch.randn(1, 32))
    assert (report.forward.macs, report.params) == (3_072, 1_024)
    assert [report.modules[name].forward.macs for name in "012"] == [1_024] * 3


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 16, bias=False)) for _ in range(4)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slot = torch.where(chosen == index)
            out.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, slot, None])
        return out


@pytest.mark.parametrize("seed", range(3))
def test_experts_count_the_same_whatever_the_routing(seed):
    torch.manual_seed(seed)
    model, x = Experts(), torch.randn(10, 16)
    assert macs(model, x)[0] == 21_120
    assert macs(model, x) == oracle.real_macs(model, (x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_int8_linear():
    class Int8(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(32, 64, dtype=torch.int8), requires_grad=False)

        def forward(self, x):
            return torch._int_mm(x, self.weight.t())

    report = fxcost.analyze(Int8(), torch.ones(4, 64, dtype=torch.int8))
    assert (report.forward.macs, report.params, report.memory.params) == (8_192, 2_048, 2_048)
    packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 32, bias=False)))
    for x in (torch.randn(4, 64), torch.empty(4, 64, device="meta")):
        report = fxcost.analyze(packed, x)
        assert (report.forward.macs, report.params, report.unknown_ops) == (8_192, 2_048, {})
    static = torch.ao.nn.quantized.Linear(64, 32, bias_=False)
    report = fxcost.analyze(static, torch.quantize_per_tensor(torch.randn(4, 64), 0.1, 0, torch.quint8))
    assert (report.forward.macs, report.params) == (8_192, 2_048)


def test_integer_fp8_and_grouped_products():
    assert macs(torch.matmul, torch.ones(4, 64, dtype=torch.int32), torch.ones(64, 32, dtype=torch.int32))[0] == 8_192
    a, b = (torch.empty(size, 64, dtype=torch.float8_e4m3fn, device="meta") for size in (16, 32))
    one = torch.ones(())
    assert macs(lambda a, b: torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16), a, b)[0] == 32_768
    operands = leaf(16, 8), leaf(4, 8, 32), torch.tensor([4, 4, 12, 16], dtype=torch.int32)
    assert macs(torch._grouped_mm, *operands) == oracle.real_macs(torch._grouped_mm, operands) == (4_096, 8_192)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad @ b.T, a.T @ grad


def test_a_custom_function_counts_its_own_backward():
    assert macs(Product.apply, torch.randn(8, 16), leaf(16, 32)) == (4_096, 8_192)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_its_recomputation_apart(reentrant):
    body = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False), nn.ReLU())
    report = fxcost.analyze(lambda x: checkpoint(body, x, use_reentrant=reentrant), leaf(8, 64))
    assert (report.forward.macs, report.backward.macs, report.recompute.macs) == (65_536, 131_072, 65_536)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints_recompute_what_a_real_run_does(outer, inner):
    first, second, third = (nn.Linear(16, 16) for _ in range(3))

    def body(x):
        return third(checkpoint(lambda y: second(y).tanh(), first(x), use_reentrant=inner))

    def model(x):
        return checkpoint(body, x, use_reentrant=outer)

    x = leaf(4, 16)
    report = fxcost.analyze(model, x)
    assert report.backward.macs + report.recompute.macs == oracle.real_macs(model, (x,))[1]


def test_a_frozen_layer_needs_no_weight_gradient():
    frozen = nn.Linear(64, 64, bias=False).requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False))
    assert macs(lambda x: frozen(x) + adapter(x), torch.randn(8, 64)) == (36_864, 6_144)
    assert macs(lambda x: frozen(x) + adapter(x), leaf(8, 64)) == (36_864, 40_960)


@dataclasses.dataclass
class Answer:
    value: torch.Tensor
    note: str = "hello"


LINEAR, X = nn.Linear(16, 32, bias=False), torch.randn(4, 16)


def _asserting(x):
    assert x.shape == (4, 16) and x.dim() == 2
    return LINEAR(x)


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (_asserting, (X,), {}),
        (lambda x: LINEAR(x.view(len(x), -1)), (X,), {}),
        (lambda *, x, scale=1: LINEAR(x) * scale, (), {"x": X, "scale": 2}),
        (lambda nothing, batch: LINEAR(batch["x"]), (None, {"x": X, "name": "a"}), {}),
        (lambda x: Answer(LINEAR(x)), (X,), {}),
        (torch.inference_mode()(LINEAR), (X,), {}),
    ],
)
def test_python_around_a_layer_does_not_hide_it(function, args, kwargs):
    assert macs(function, *args, kwargs=kwargs)[0] == 2_048
    found, expected = fxcost.trace(function, args, kwargs)(*args, **kwargs), function(*args, **kwargs)
    assert type(found) is type(expected)
    torch.testing.assert_close(oracle.tensors_in(found), oracle.tensors_in(expected))


def test_analysis_inside_inference_mode_still_counts_backward():
    with torch.inference_mode():
        assert macs(LINEAR, torch.randn(4, 16)) == (2_048, 2_048)


def test_a_real_fft():
    assert fxcost.flop_count(torch.fft.rfft, torch.randn(8, 256)) == (40_960, 0)


def test_analysing_twice_gives_the_same_figures():
    model, x = Experts(), torch.randn(10, 16)
    assert fxcost.analyze(model, x)._record == fxcost.analyze(model, x)._record


@pytest.mark.parametrize(
    ("function", "flops"),
    [
        (torch.sum, 600),
        (torch.mean, 600),
        (lambda x: (x * x).sum(), 1_200),
        (lambda x: x.amax(0), 600),
        (lambda x: x.max(1).values * 2, 620),
        (lambda x: x.softmax(1), 3_000),
        (lambda x: F.layer_norm(x, [30]), 3_000),
        (lambda x: F.avg_pool2d(x[None], 2), 600),
        (lambda x: F.interpolate(x[None, None], scale_factor=2, mode="bilinear"), 8 * 2_400),
        (lambda x: F.relu(x, inplace=True), 600),
        (lambda x: F.max_pool2d(x[None], 3, stride=2, padding=1, dilation=2), 9 * 9 * 14),
        (lambda x: torch.where(x > 0, x, 0.0), 1_200),
    ],
)
def test_flops_follow_the_documented_rules(function, flops):
    forward, backward = fxcost.flop_count(function, leaf(20, 30))
    assert forward == flops
    assert backward > 0 or function is torch.sum


def test_gpt_equals_megatrons_formula():
    from transformers import GPT2Config, GPT2LMHeadModel

    batch, s, layers, h, vocabulary = 2, 1024, 12, 768, 50_257
    with fxcost.MetaTensorMode():
        model = GPT2LMHeadModel(GPT2Config())
    ids = torch.zeros(batch, s, dtype=torch.long)
    counted = macs(model, kwargs={"input_ids": ids, "labels": ids})
    assert (
        2 * sum(counted)
        == 72 * batch * s * layers * h**2 + 12 * batch * s**2 * layers * h + 6 * batch * s * h * vocabulary
    )
