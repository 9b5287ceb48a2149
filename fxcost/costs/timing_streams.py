"""The load of ops that stream through memory: everything but contractions."""

import functools
import math
import re

import torch

from fxcost.capture.specs import OpCall, TensorSpec
from fxcost.costs.timing_load import Load, channels_last, stored_bytes
from fxcost.hardware.device import Device

# The first pattern that matches an op's whole name gives its family. What matches none is pointwise.
_FAMILIES = (
    ("free", r"(new_)?empty(_like|_strided|_permuted)?|_unsafe_view|lift_fresh|resize_|set_|sym_\w+|is_same_size"),
    ("fill", r"(new_)?(zeros|ones|full)(_like)?|fill_?|zero_|arange|scalar_tensor"),
    ("batch_norm", r"\w*batch_norm\w*"),
    ("norm", r"\w*(layer|rms|group|weight)_norm\w*"),
    ("softmax", r"\w*softmax\w*"),
    ("pooling", r"\w*(pool|upsample|im2col|col2im|grid_sampler|unfold_backward|reflection_pad|replication_pad)\w*"),
    ("gather", r"embedding|_embedding_bag\w*|_?(unsafe_)?index|index_select|gather|take|nll_loss\w*_forward"),
    ("scatter", r"embedding_dense_backward|_?index_(put|add|copy|fill|reduce)\w*|scatter\w*"),
    ("gradient_fill", r"nll_loss\w*_backward"),
    ("random", r"native_dropout|(bernoulli|uniform|normal|exponential|random)_?|rand\w*|multinomial"),
    ("reduction", r"(nan)?sum|mean|prod|a?(max|min)|arg(max|min)|any|all|(var|std)\w*|\w*norm|logsumexp|cum\w+"),
    ("reduction", r"reduce|sum_of_squares"),
    ("sort", r"sort|topk|kthvalue|\w*median|_?unique\w*|_fft\w*"),
    ("copy", r"cat|stack|constant_pad_nd|roll|flip|repeat|(slice|select)_(backward|scatter)"),
    (
        "transcendental",
        r"(exp|expm1|exp2|log|log1p|log2|erf|erfc|sin|cos|tanh|sigmoid|pow)_?"
        r"|(gelu|silu|mish|elu|softplus|glu|log_sigmoid)(_|_forward|_backward)?",
    ),
)
_TRANSCENDENTAL_FLOPS = 16
_RANDOM_FLOPS = 32
_PLAIN_POWERS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)  # which torch works out without a logarithm


@functools.cache
def family_of(op: torch._ops.OpOverload) -> str:
    name = op.overloadpacket.__name__
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return "free"
    return next((family for family, pattern in _FAMILIES if re.fullmatch(pattern, name)), "pointwise")


def stream_load(call: OpCall, device: Device) -> Load:
    """Bytes read and written, under the factor of the op's family."""
    family, inputs, results = family_of(call.op), call.inputs, call.results
    name = call.op.overloadpacket.__name__
    written = sum(spec.nbytes for spec in results)
    read = sum(map(stored_bytes, inputs[1:] if name == "copy_" else inputs))
    elements = max((spec.numel for spec in inputs + results), default=0)
    largest = max(inputs + results, key=stored_bytes, default=None)
    arithmetic: dict[str, float] = {}
    if family in ("fill", "gradient_fill"):
        family, read = "pointwise", 0
    elif family == "gather":
        family, read = "indexing", written + sum(map(stored_bytes, inputs[1:]))
    elif family == "scatter":
        in_place = call.op._schema.is_mutable
        touched = sum(map(stored_bytes, inputs[1:] if in_place else inputs))
        family, read, written = "indexing", 2 * touched, 0 if in_place else written
    elif family == "sort":
        family, read = "reduction", read * max(largest.shape[-1] if largest and largest.shape else 1, 2).bit_length()
    elif family == "batch_norm":
        if largest and (call.arg("training") or call.arg("train")):  # one pass for the statistics, one to apply them
            read *= 2
        family += "_last" * bool(largest and channels_last(largest))
    elif family == "pooling":
        family += "_last" * bool(largest and channels_last(largest))
        if family == "pooling" and (pool := re.fullmatch(r"(?:max|avg)_pool(\d)d(_with_indices)?", name)):
            window = call.arg("kernel_size")
            taps = math.prod(window) ** (int(pool[1]) // len(window))
            arithmetic["window"] = taps * results[0].numel / device.peak_flops("fp32")
        if device.kind == "cuda" and family == "pooling" and re.fullmatch(r"upsample_\w*(linear|cubic)\dd", name):
            arithmetic["interpolation"] = math.prod(results[0].shape[:2])
    elif family in ("pointwise", "transcendental", "random"):
        if family == "random":
            arithmetic[family] = _RANDOM_FLOPS * elements / device.peak_flops("fp32")
        elif family == "transcendental" and not (name.startswith("pow") and call.args[1] in _PLAIN_POWERS):
            arithmetic[family] = _TRANSCENDENTAL_FLOPS * elements / device.peak_flops("fp32")
        family = _access(inputs, results[0], device) if results else "pointwise"
    traffic = read + written
    return Load(arithmetic, {family: traffic / device.bandwidth}, traffic)


def _access(inputs: tuple[TensorSpec, ...], result: TensorSpec, device: Device) -> str:
    """How a pointwise kernel walks its operands: all in step, by computed offsets, or one against its grain."""
    inner = min((axis for axis, n in enumerate(result.shape) if n > 1), key=result.stride.__getitem__, default=None)
    if inner is None:
        return "pointwise"
    inner -= len(result.shape)
    operands = [spec for spec in inputs if spec.numel > 1]
    if any(spec.numel == result.numel and len(spec.shape) >= -inner and spec.stride[inner] > 1 for spec in operands):
        return "transposed"
    in_step = result.dense and all(spec.numel == result.numel and spec.dense for spec in operands)
    if in_step and all(_order(spec) == _order(result) for spec in operands):
        return "pointwise" if all(spec.dtype == result.dtype for spec in operands) else "cast"
    return "strided"


def _order(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(step for n, step in zip(spec.shape, spec.stride, strict=True) if n > 1)
