"""Pointwise ops: one FLOP an output element, whatever the function, and the same for its backward kernel."""

import functools
from typing import Any

import torch

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work
from fxcost.ir.specs import OpCall

_ACTIVATIONS = """elu celu selu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish silu softplus softshrink
    threshold glu _prelu_kernel rrelu_with_noise log_sigmoid"""


@functools.cache
def is_tagged(op: Any) -> bool:
    """torch tags most pointwise ops, though not always their in-place forms."""
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    forms = [op, *(getattr(packet, name) for name in packet.overloads())] if op.namespace == "aten" and packet else [op]
    return any(torch.Tag.pointwise in form.tags for form in forms)


@rule(_ACTIVATIONS, *(f"{name}_backward" for name in _ACTIVATIONS.split()))
@rule("log_sigmoid_forward floor_divide complex polar masked_fill where rsub isin native_dropout_backward")
@rule("__and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__ __ilshift__ __irshift__")
@rule("quantize_per_tensor quantize_per_channel dequantize quantized::add quantized::add_relu quantized::mul")
@rule("fxcost::dequantize")
@rule("fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask")
@rule("fake_quantize_per_tensor_affine_cachemask_backward _fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def one_each(call: OpCall) -> Work:
    return Work(0, call.results[0].numel)


@rule("addcmul addcdiv native_dropout")
def two_each(call: OpCall) -> Work:
    return Work(0, 2 * call.results[0].numel)


@rule("lerp linalg_cross")
def three_each(call: OpCall) -> Work:
    return Work(0, 3 * call.results[0].numel)
