"""Matrix products and convolutions. A bias is one FLOP an output, and no MAC."""

import math

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work, contraction
from fxcost.ir.specs import OpCall, TensorSpec


@rule("mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 _weight_int8pack_mm")
@rule("_weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit")
def product(call: OpCall) -> Work:
    return contraction(call.results[0].numel * call.args[0].shape[-1])


@rule("addmm baddbmm addmv _addmm_activation")
def product_and_add(call: OpCall) -> Work:
    outputs = call.results[0].numel
    return contraction(outputs * call.args[1].shape[-1], outputs if call.arg("beta") else 0)


@rule("addbmm")
def summed_products(call: OpCall) -> Work:
    return contraction(call.args[1].numel * call.args[2].shape[-1], call.results[0].numel)


@rule("addr")
def outer_product_and_add(call: OpCall) -> Work:
    return contraction(call.results[0].numel)


@rule("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def grouped_product(call: OpCall) -> Work:
    """The groups share out one axis, so their sizes do not matter."""
    a, b = call.args[:2]
    rows = a.numel if len(a.shape) == 2 or len(b.shape) == 3 else math.prod(a.shape[1:])
    return contraction(rows * b.shape[-1])


@rule("_trilinear")
def trilinear(call: OpCall) -> Work:
    """Behind `bilinear` and its gradients: the first two operands are contracted, then the third."""
    axes = len(call.args[0].shape) + len(call.args[3])

    def spread(spec: TensorSpec, missing: tuple[int, ...]) -> list[int]:
        sizes = iter(spec.shape)
        return [1 if axis in missing else next(sizes) for axis in range(axes)]

    first, second, third = (spread(call.args[index], call.args[index + 3]) for index in range(3))
    pair = list(map(max, first, second))
    kept = [1 if axis in call.args[6] and axis in call.args[5] else size for axis, size in enumerate(pair)]
    return contraction(math.prod(pair) + math.prod(map(max, kept, third)))


@rule("_euclidean_dist")
def euclidean_distances(call: OpCall) -> Work:
    """One product, of the operands with their squared norms and a one appended."""
    a, b = call.args
    return contraction(call.results[0].numel * (a.shape[-1] + 2), 2 * (a.numel + b.numel + call.results[0].numel))


def _convolution_macs(x: TensorSpec, weight: TensorSpec, output: TensorSpec, transposed: bool) -> int:
    """Each output element meets one filter; when transposed, each input element does."""
    return (x if transposed else output).numel * math.prod(weight.shape[1:])


@rule("convolution _convolution convolution_overrideable cudnn_convolution mkldnn_convolution")
def convolution(call: OpCall) -> Work:
    output = call.results[0]
    macs = _convolution_macs(call.args[0], call.args[1], output, call.arg("transposed", False))
    return contraction(macs, output.numel if call.arg("bias") else 0)


@rule("convolution_backward")
def convolution_backward(call: OpCall) -> Work:
    grad, x, weight = call.args[:3]
    for_input, for_weight, for_bias = call.arg("output_mask")
    macs = _convolution_macs(x, weight, grad, call.arg("transposed"))
    return contraction(macs * (for_input + for_weight), grad.numel * for_bias)


@rule("conv_tbc")
def time_first_convolution(call: OpCall) -> Work:
    return contraction(call.results[0].numel * math.prod(call.args[1].shape[:2]), call.results[0].numel)


@rule("torchvision::deform_conv2d")
def deformable_convolution(call: OpCall) -> Work:
    """Each tap of each input channel is also sampled bilinearly."""
    (x, weight), output = call.args[:2], call.results[0]
    taps = output.numel // output.shape[1] * x.shape[1] * math.prod(weight.shape[2:])
    return contraction(_convolution_macs(x, weight, output, False), 8 * taps + output.numel)


@rule("torchvision::_deform_conv2d_backward")
def deformable_convolution_backward(call: OpCall) -> Work:
    forward = deformable_convolution(OpCall(call.op, call.args[1:], (), call.args[:1]))
    return Work(2 * forward.macs, 2 * forward.flops)


@rule("quantized::linear quantized::linear_relu quantized::linear_dynamic quantized::linear_relu_dynamic")
@rule("quantized::linear_dynamic_fp16")
def quantized_linear(call: OpCall) -> Work:
    return product(call)


@rule("quantized::conv1d quantized::conv2d quantized::conv3d")
@rule("quantized::conv1d_relu quantized::conv2d_relu quantized::conv3d_relu")
def quantized_convolution(call: OpCall) -> Work:
    weight = call.args[1].script_object.weight()
    return contraction(call.results[0].numel * math.prod(weight.shape[1:]))
