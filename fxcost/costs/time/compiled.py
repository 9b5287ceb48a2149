"""The load of a kernel that Inductor generates for a chain of memory-bound ops."""

from fxcost.costs.time.load import Load, stored_bytes
from fxcost.hardware.device import Device
from fxcost.ir.specs import OpCall, TensorSpec

COMPILED = frozenset({"fxcost::fused", "fxcost::fused_backward", "fxcost::loss_rows", "fxcost::log_total"})
COMPILED |= {"fxcost::float8_cast", "fxcost::float8_rescale"}
_CACHED_ROW = 2**16  # bytes, up to which a row is still in cache when a kernel passes over it again
# How much longer a cast to fp8 with a scale for each row takes than its bytes would. `benchmarks.fp8` fits it.
ROWWISE_SLOWDOWN = 2.14
_HOST_CALLS = 4  # the autograd function, the op, Inductor's wrapper and the launch


def compiled_load(call: OpCall, flops: int, device: Device) -> Load:
    """It reads each operand and writes each result once, at the rate of a pointwise op, but for some sums.

    The gradient of a weight, which is a sum over all rows, is a second kernel that reads the operands again.
    A softmax passes over a row of logits three times: for its maximum, its sum and its result.
    """
    read, kernels = sum(map(stored_bytes, call.inputs)), 1
    largest = call.arg("logits") or max(call.inputs, key=stored_bytes)
    if call.arg("grads") and any(spec.numel * 16 <= largest.numel for spec in call.results):
        read, kernels = 2 * read, 2
    elif call.arg("logits") and largest.shape[-1] * largest.dtype.itemsize > _CACHED_ROW:
        read *= 1 if call.arg("log_total") else 3 if call.arg("target") else 2  # a split one has two kernels
    elif axes := call.arg("axes"):
        kernels = _cast_passes(largest, axes, call.arg("rowwise"))
        read *= kernels
    overwritten = largest.nbytes if call.arg("grad") and not call.results[-1].numel else 0  # by their gradient
    traffic = read + overwritten + sum(spec.nbytes for spec in call.results)
    arithmetic = {"transcendental": flops / device.peak_flops("fp32")}
    seconds = traffic / device.bandwidth * (ROWWISE_SLOWDOWN if call.arg("rowwise") else 1)
    return Load(arithmetic, {"pointwise": seconds}, traffic, kernels, host={"launch": _HOST_CALLS})


def _cast_passes(matrix: TensorSpec, axes: tuple[int, ...], rowwise: bool) -> int:
    """A cast to fp8 reads a matrix for its scales, and again for its result, unless a row has stayed in cache."""
    is_cached = matrix.shape[1] * matrix.dtype.itemsize <= _CACHED_ROW
    return sum(1 if axis and is_cached else 2 for axis in axes) if rowwise else 2
