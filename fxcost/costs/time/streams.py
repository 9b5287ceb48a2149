"""The load of ops that stream through memory: everything but contractions.

It is the bytes read and written, of which a broadcast operand counts once. On a GPU, some kernels make further passes:

- Softmax reads a row of over 1,024 elements three times, and twice in backward: cheaply up to 64 KiB, which stays in
  the cache. Its backward first multiplies two tensors in a kernel of its own.
- A norm takes one for its statistics. In backward it takes one for the sums along rows, and one for the weight.
- An embedding works element by element. Its backward zeroes the whole table, sorts, and adds up rows in fp32.
- Other lookups do too, unless they take whole rows of a multiple of 16 bytes. Those are plain copies.
- A kernel with strided, broadcast or mixed operands loads no vectors, so it is also held to a rate of elements.
"""

import functools
import math
import re

import torch

from fxcost.costs.counts.rules.collectives import WAITS, WRAPPERS
from fxcost.costs.time.kernel_work import with_kernel_work
from fxcost.costs.time.load import Load, channels_last, stored_bytes
from fxcost.hardware.device import Device
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.records.mesh import EXPERT
from fxcost.torch_compat.internals import OpOverload, op_name, written_arguments

# The first pattern that matches an op's whole name gives its family. What matches none is pointwise.
_FAMILIES = (
    ("free", r"(new_)?empty(_like|_strided|_permuted)?|_unsafe_view|lift_fresh|resize_|set_|sym_\w+|is_same_size"),
    ("free", r"new_sum"),
    ("fill", r"(new_)?(zeros|ones|full)(_like)?|fill_?|zero_|arange|scalar_tensor|nll_loss\w*_backward"),
    ("batch_norm", r"\w*batch_norm\w*"),
    ("norm", r"\w*(layer|rms|group|weight)_norm\w*"),
    ("softmax", r"\w*softmax\w*"),
    ("pooling", r"\w*(pool|upsample|im2col|col2im|grid_sampler|unfold_backward|reflection_pad|replication_pad)\w*"),
    ("gather", r"embedding|_embedding_bag\w*|_?(unsafe_)?index|index_select|gather|take|nll_loss\w*_forward"),
    ("scatter", r"embedding_dense_backward|_?index_(put|add|copy|fill|reduce)\w*|scatter\w*"),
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
_SHARED_FACTORS = {"fill": "pointwise", "gather": "indexing", "scatter": "indexing", "sort": "reduction"}
_TRANSCENDENTAL_FLOPS = 16
_READING_BACK = {"launch": 2}  # the call, and a copy to the host that it waits for
_RANDOM_FLOPS = 32
_VECTOR = 16  # bytes, the most that a thread loads at once
_PLAIN_POWERS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)  # which torch works out without a logarithm


@functools.cache
def family_of(op: OpOverload) -> str:
    name = op.overloadpacket.__name__
    if op.is_view or torch.Tag.inplace_view in op.tags or op_name(op) in WAITS | WRAPPERS:
        return "free"
    return next((family for family, pattern in _FAMILIES if re.fullmatch(pattern, name)), "pointwise")


def synchronises(call: OpCall) -> bool:
    """Whether the host must read a value from the device, and so waits until it has caught up."""
    if call.op.namespace == "fxcost":  # the counts of an expert group, which say how much each device is to receive
        return op_name(call.op) == "fxcost::all_gather" and call.arg("axis") == EXPERT
    if call.op is torch.ops.aten.index.Tensor:
        return any(spec.dtype in (torch.bool, torch.uint8) for spec in call.inputs[1:])
    return torch.Tag.data_dependent_output in call.op.tags or torch.Tag.dynamic_output_shape in call.op.tags


def stream_load(call: OpCall, device: Device) -> Load:
    """Bytes read and written, under the factor of the op's family, and arithmetic where there is much of it."""
    family, inputs, results = family_of(call.op), call.inputs, call.results
    if device.kind == "cuda" and _copies_rows(call):
        traffic = _traffic(call, family)
        return Load({}, {"copy": traffic / device.bandwidth}, traffic)
    host = _READING_BACK if device.kind == "cuda" and synchronises(call) else {"launch": 1}
    if not results:
        return Load({}, {}, 0, host=host)
    last = channels_last(max(inputs + results, key=stored_bytes))
    if family in ("batch_norm", "pooling"):
        factor = f"{family}_last" if last else family
    elif family in ("pointwise", "transcendental", "random"):
        factor = _access(inputs, results[0])
    else:
        factor = _SHARED_FACTORS.get(family, family)
    traffic = _traffic(call, family)
    load = Load(_arithmetic(call, family, last, device), {factor: traffic / device.bandwidth}, traffic, host=host)
    return with_kernel_work(load, call, family, factor, device) if device.kind == "cuda" else load


def _copies_rows(call: OpCall) -> bool:
    """Whether torch takes its `vectorized_gather_kernel`, as it does to sort tokens by expert."""
    if call.op is torch.ops.aten.index_select.default:
        takes_rows = call.arg("dim") == 0
    elif call.op is torch.ops.aten.index.Tensor:
        takes_rows = len(call.arg("indices")) == 1 and not synchronises(call)
    else:
        return False
    table = call.inputs[0]
    row = math.prod(table.shape[1:]) * table.dtype.itemsize
    return takes_rows and table == TensorSpec.contiguous(table.shape, table.dtype) and row % _VECTOR == 0


def _traffic(call: OpCall, family: str) -> int:
    sizes, written = list(map(stored_bytes, call.inputs)), sum(spec.nbytes for spec in call.results)
    if family == "fill":
        return written
    if family == "gather":  # it reads as much of the table as it returns
        return 2 * written + sum(sizes[1:])
    if family == "scatter":  # it reads what it adds, and where it adds it
        return 2 * sum(sizes[1:]) if written_arguments(call.op) else 2 * sum(sizes) + written
    if family == "sort":  # a pass for each halving of the last axis
        return sum(sizes) * max((*call.inputs[0].shape[-1:], 2)).bit_length() + written
    if family == "batch_norm" and (call.arg("training") or call.arg("train")):  # the statistics take a pass
        return 2 * sum(sizes) + written
    return sum(sizes[1:] if call.op.overloadpacket.__name__ == "copy_" else sizes) + written


def _arithmetic(call: OpCall, family: str, last: bool, device: Device) -> dict[str, float]:
    name, result = call.op.overloadpacket.__name__, call.results[0]
    one_each = result.numel / device.peak_flops("fp32")
    if family == "random":
        return {family: _RANDOM_FLOPS * one_each}
    if family == "transcendental" and not (name.startswith("pow") and call.args[1] in _PLAIN_POWERS):
        return {family: _TRANSCENDENTAL_FLOPS * one_each}
    if family != "pooling" or last:
        return {}
    if pool := re.fullmatch(r"(?:max|avg)_pool(\d)d(_with_indices)?", name):
        window = call.arg("kernel_size")
        return {"window": math.prod(window) ** (int(pool[1]) // len(window)) * one_each}
    if device.kind == "cuda" and re.fullmatch(r"upsample_\w*(linear|cubic)\dd", name):
        return {"interpolation": math.prod(result.shape[:2])}
    return {}


def _access(inputs: tuple[TensorSpec, ...], result: TensorSpec) -> str:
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
