"""What CUDA's memory-bound kernels do beyond reading each operand and writing each result once."""

import math

from fxcost.costs.time.load import Load, stored_bytes
from fxcost.hardware.device import Device, fp32_lanes
from fxcost.ir.specs import OpCall, TensorSpec

_WARP_ROW = 1024  # elements, up to which one warp keeps a row of a softmax in registers
_CACHED_ROW = 2**16  # bytes, up to which the rows that all blocks work on stay in the L2 cache
_NEAR_ROW = 2**13  # the same for a norm, whose blocks are smaller and so more
_CACHED_PASS = 0.25  # the cost of a pass over such a row, beside one from memory
_SORT_KERNELS = 12  # with which an embedding's backward groups equal indices
_READS_MASKS = ("where", "masked_fill", "native_dropout")


def with_kernel_work(load: Load, call: OpCall, family: str, factor: str, device: Device) -> Load:
    """`load` is the single pass of `call`, whose bytes are under `factor`."""
    name, result = call.op.overloadpacket.__name__, call.results[0]
    cycles = result.numel * 2 * fp32_lanes(device.capability) / device.peak_flops("fp32")  # one for each element
    if family == "softmax":
        return _with_passes(load, "softmax_passes", _softmax_passes(call, name), device)
    if family == "norm":
        load = load._replace(arithmetic={"statistics": cycles * (2 if "backward" in name else 1)})
        return _with_passes(load, "norm_passes", _norm_passes(call, name), device)
    if name.startswith("nll_loss_forward") and call.arg("reduction"):
        return load._replace(serial={"loss_rows": call.arg("target").numel})
    if name == "embedding_dense_backward":
        return _embedding_backward(call, device)
    if family == "gather":
        return load._replace(arithmetic={"lookup": cycles})
    if factor in ("strided", "transposed"):
        return load._replace(arithmetic={**load.arithmetic, "offsets": cycles})
    if factor == "cast" and not name.startswith(_READS_MASKS):
        return load._replace(arithmetic={**load.arithmetic, "conversion": cycles})
    if family == "copy":  # it places, one by one, as many elements as it is given
        placed = min(sum(spec.numel for spec in call.inputs) / max(result.numel, 1), 1)
        return load._replace(arithmetic={"offsets": cycles * (placed if name.endswith("backward") else 1)})
    return load


def _with_passes(load: Load, factor: str, nbytes: float, device: Device) -> Load:
    return load._replace(serial={factor: nbytes / device.bandwidth}, traffic=load.traffic + int(nbytes))


def _softmax_passes(call: OpCall, name: str) -> float:
    """Forward reads a row for its maximum, its sum and its result; backward, for its sum and its result."""
    source, axis = call.inputs[0], call.arg("dim") or 0
    if not source.shape:
        return 0.0
    length, on_last_axis = source.shape[axis], math.prod(source.shape[axis:][1:]) == 1
    if on_last_axis and length <= _WARP_ROW:
        each = 0.0
    else:
        each = _CACHED_PASS if on_last_axis and length * source.dtype.itemsize <= _CACHED_ROW else 1.0
    passes = each if "backward" in name else 2 * each
    if name == "_softmax_backward_data":
        passes += 3  # it first multiplies the gradient by the output, in a kernel of its own
    return passes * source.nbytes + _made_contiguous(source)


def _norm_passes(call: OpCall, name: str) -> float:
    """Statistics take a pass. In backward so do the sums along each row, and those down each column for the weight."""
    source, row = call.inputs[0], call.arg("normalized_shape")
    each = _CACHED_PASS if row and math.prod(row) * source.dtype.itemsize <= _NEAR_ROW else 1.0
    passes = 2 * each if "backward" in name else each
    if row and any((call.arg("output_mask") or ())[1:]):
        passes += 2
    return passes * source.nbytes + _made_contiguous(source)


def _made_contiguous(spec: TensorSpec) -> int:
    return 0 if spec.dense else stored_bytes(spec) + spec.nbytes


def _embedding_backward(call: OpCall, device: Device) -> Load:
    """It zeroes the table, sorts the indices, and sums the rows of each index by way of fp32 partial sums."""
    gradient, table = call.inputs[0], call.results[0]
    touched = min(gradient.numel, table.numel)
    rows = gradient.nbytes + touched * (2 * 4 + table.dtype.itemsize)
    memory = {"pointwise": table.nbytes / device.bandwidth, "indexing": rows / device.bandwidth}
    return Load({}, memory, table.nbytes + rows, _SORT_KERNELS)
