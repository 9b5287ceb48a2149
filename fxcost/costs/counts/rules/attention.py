"""Fused attention. It counts as dense, whatever the mask, and as the unfused products would."""

import math

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work, contraction
from fxcost.ir.specs import OpCall, TensorSpec

_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_FORWARD = [f"_scaled_dot_product_{kernel}" for kernel in (*_KERNELS, "fused_attention_overrideable")]
_SCORE_FLOPS = 6  # scaling, and softmax's five
_SCORE_GRADIENT_FLOPS = 5
_SEQUENCE_FIRST = ("_flash_attention_", "_efficient_attention_")  # (batch, sequence, heads, width)


def _operands(call: OpCall) -> tuple[int, int, int]:
    """How many scores there are, and the widths of a key and of a value."""
    q, k, v = (call.arg(name) for name in ("query", "key", "value"))
    keys = k.shape[-3] if call.op.__name__.startswith(_SEQUENCE_FIRST) else k.shape[-2]
    if len(q.shape) == 3 and call.op.__name__.startswith(_SEQUENCE_FIRST):  # packed: the longest is the bound
        keys = call.arg("max_k", keys)
    return math.prod(q.shape[:-1]) * keys, q.shape[-1], v.shape[-1]


@rule(*_FORWARD, "_flash_attention_forward _efficient_attention_forward fxcost::flex_attention")
def attention(call: OpCall) -> Work:
    scores, key_width, value_width = _operands(call)
    return contraction(scores * (key_width + value_width), _SCORE_FLOPS * scores)


@rule(*(f"{name}_backward" for name in _FORWARD))
@rule("_flash_attention_backward _efficient_attention_backward fxcost::flex_attention_backward")
def attention_backward(call: OpCall) -> Work:
    """Those of the four products that are needed. A kernel's own recomputation of the scores is left out."""
    scores, key_width, value_width = _operands(call)
    _, query, key, value, *rest = call.needs if any(call.needs) else (True,) * 4
    bias = bool(rest and rest[0]) and call.op.__name__.startswith("_scaled_dot_product_efficient")
    through_softmax = query or key or bias
    widths = key_width * (query + key) + value_width * (value + through_softmax)
    return contraction(scores * widths, _SCORE_GRADIENT_FLOPS * scores * through_softmax)


def _projected_attention(query: TensorSpec, key: TensorSpec, heads: int) -> Work:
    width = query.shape[-1]
    pairs = query.numel // width * key.shape[-2]
    projected = 2 * query.numel + 2 * key.numel
    return contraction(projected * width + 2 * pairs * width, projected + _SCORE_FLOPS * pairs * heads)


@rule("_native_multi_head_attention")
def multi_head_attention(call: OpCall) -> Work:
    return _projected_attention(call.args[0], call.args[1], call.arg("num_head"))


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(call: OpCall) -> Work:
    x = call.args[0]
    hidden = x.numel // x.shape[-1] * call.arg("ffn_weight_1").shape[0]
    inner = _projected_attention(x, x, call.arg("num_heads"))
    # Two biases and an activation, two residual adds, and two layer norms.
    feed_forward = contraction(2 * hidden * x.shape[-1], 2 * hidden + (1 + 2 + 14) * x.numel)
    return Work(inner.macs + feed_forward.macs, inner.flops + feed_forward.flops)
