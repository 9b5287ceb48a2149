"""Random shapes, each compared with a real run in both directions."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxcost
from tests import oracle

sizes, flags = st.integers(1, 5), st.booleans()


def check(model, *args, **kwargs):
    report = fxcost.analyze(model, args, kwargs, device="cpu")
    assert not report.unknown_ops
    assert (report.forward.macs, report.backward.macs) == oracle.real_macs(model, args, kwargs)


@given(st.data())
def test_matmul(data):
    batch, inner = data.draw(st.lists(sizes, max_size=3)), data.draw(sizes)

    def operand(left):
        if data.draw(st.integers(0, 3)) == 0:
            return torch.randn(inner, requires_grad=data.draw(flags))
        own = [size if data.draw(flags) else 1 for size in batch[data.draw(st.integers(0, len(batch))) :]]
        matrix = [data.draw(sizes), inner][:: 1 if left else -1]
        tensor = torch.randn(*own, *matrix) if data.draw(flags) else torch.randn(*own, *matrix[::-1]).mT
        return tensor.requires_grad_(data.draw(flags))

    check(torch.matmul, operand(True), operand(False))


def test_broadcast_matmul_and_a_linear_layer_on_a_vector():
    check(torch.matmul, torch.randn(8, 1, 3, 4, requires_grad=True), torch.randn(10, 4, 5, requires_grad=True))
    check(nn.Linear(4, 6), torch.randn(4, requires_grad=True))


@given(st.integers(1, 3), flags, st.integers(1, 3), sizes, sizes, st.tuples(*[st.integers(1, 3)] * 4), flags, flags)
def test_convolution(axes, transposed, groups, inputs, outputs, geometry, batched, needs_grad):
    kernel, stride, dilation, padding = geometry
    cls = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    layer = cls(inputs * groups, outputs * groups, kernel, stride, padding - 1, groups=groups, dilation=dilation)
    check(layer, torch.randn(*[2] * batched, inputs * groups, *[8] * axes, requires_grad=needs_grad))


@given(
    sizes,
    st.sampled_from([(1, 1), (4, 4), (4, 2), (4, 1)]),
    sizes,
    sizes,
    sizes,
    flags,
    st.tuples(flags, flags, flags),
    flags,
)
def test_attention(batch, heads, queries, keys, width, same_width, needs, causal):
    shapes = [(heads[0], queries, width), (heads[1], keys, width), (heads[1], keys, width if same_width else 3)]
    operands = [torch.randn(batch, *shape, requires_grad=need) for shape, need in zip(shapes, needs, strict=True)]
    check(F.scaled_dot_product_attention, *operands, is_causal=causal, enable_gqa=heads[0] != heads[1])


@given(sizes, sizes, flags, flags, flags)
def test_multi_head_attention(queries, keys, cross, weights, training):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).train(training)
    x = torch.randn(2, queries, 8)
    memory = torch.randn(2, keys, 8) if cross else x
    check(layer, x, memory, memory, need_weights=weights)


@given(
    st.sampled_from(["RNN", "GRU", "LSTM", "projected"]), st.integers(1, 3), sizes, st.tuples(*[flags] * 7), st.data()
)
def test_recurrent_layer(kind, layers, steps, options, data):
    both, bias, batch_first, batched, input_grad, with_state, frozen = options
    extra = {"proj_size": 3} if kind == "projected" else {}
    layer = getattr(nn, "LSTM" if extra else kind)(
        4, 6, layers, bias=bias, batch_first=batch_first, bidirectional=both, **extra
    )
    if frozen:
        for name, param in layer.named_parameters():
            param.requires_grad_("l0" not in name)
    shape = (steps,) if not batched else (2, steps) if batch_first else (steps, 2)
    args = [torch.randn(*shape, 4, requires_grad=input_grad)]
    if with_state:
        h, c = (torch.randn(layers * (1 + both), *[2] * batched, n) for n in (3 if extra else 6, 6))
        h.requires_grad_(data.draw(flags))
        args.append((h, c) if isinstance(layer, nn.LSTM) else h)
    check(layer, *args)


@given(st.sampled_from([nn.RNNCell, nn.GRUCell, nn.LSTMCell]), flags, flags, flags)
def test_recurrent_cell(cls, bias, batched, needs_grad):
    cell = cls(4, 6, bias=bias)
    check(lambda x: cell(x, cell(x)), torch.randn(*[2] * batched, 4, requires_grad=needs_grad))
