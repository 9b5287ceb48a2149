"""The load of matmul, convolution, attention and recurrent layers."""

import functools
import math

import torch

from fxcost.costs.time.load import LIBRARY_CALL, Load, channels_last, round_up, stored_bytes
from fxcost.hardware.device import Device, fp32_lanes
from fxcost.ir.specs import OpCall, TensorSpec

_TILES = ((128, 256), (256, 128), (128, 128), (64, 128), (128, 64), (64, 64), (32, 64), (64, 32), (32, 32))
_FULL_SPEED_TILE = 1 / 64 + 1 / 128  # operand loads for each product, above which a tile starves the unit
_START_DEPTH, _SPLIT_DEPTH = 96, 512  # starting a tile, and adding up a split one, cost as much as this much more k
_USUAL_UNITS = 108
_SCORE_FLOPS = 16  # to scale, exponentiate and add up one score
# The peak of Ampere's tensor instructions on a later GPU, over its fp32 peak. With it, FlashAttention 2 reaches the 35%
# of an H100's peak that Shah et al. measured (FlashAttention-3, arXiv 2407.08608).
_AMPERE_INSTRUCTIONS = 8.5


def matmul_precision(dtype: torch.dtype, device: Device) -> object:
    """The unit that a matmul runs on. For fp32 on a GPU that follows torch's own setting."""
    on_tensor_cores = device.kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if dtype == torch.float32 and on_tensor_cores else dtype


@functools.lru_cache(maxsize=4096)
def _gpu_macs(batch: int, m: int, n: int, k: int, units: int) -> float:
    """The MACs that the best tiling keeps the whole GPU busy for: tiles are padded, and run in waves."""
    best = math.inf
    for rows, columns in _TILES:
        tiles = batch * -(-m // rows) * -(-n // columns)
        starved = max(1.0, (1 / rows + 1 / columns) / _FULL_SPEED_TILE)
        for split in (1, max(1, min(units // tiles, k // 512))):
            filled = tiles * split / units
            waves = max(1.0, (filled + math.ceil(filled)) / 2)  # a real library's many tilings win back half
            depth = k / split + (_START_DEPTH if split == 1 else _SPLIT_DEPTH)
            best = min(best, waves * units * rows * columns * depth * starved)
    return best


def _tiled_seconds(batch: int, m: int, n: int, k: int, precision: object, device: Device) -> float:
    if not batch * m * n * k:
        return 0.0
    if device.kind == "cpu":
        return 2 * batch * m * n * k / device.peak_flops(precision)
    return 2 * _gpu_macs(batch, m, n, k, device.units or _USUAL_UNITS) / device.peak_flops(precision)


def _traffic(call: OpCall) -> int:
    return sum(map(stored_bytes, call.inputs + call.results))


def matmul_load(call: OpCall, macs: int, device: Device) -> Load:
    """Any contraction, seen as a batch of (m, k) by (k, n) products that form its first result."""
    traffic = _traffic(call)
    result = call.results[0].shape if call.results else ()
    *batch, m, n = (1, 1, *result)
    k = -(-macs // max(math.prod(result), 1))
    operands = [spec for spec in call.inputs if len(spec.shape) > 1] or call.inputs
    if call.op is torch.ops.aten._grouped_mm.default and not batch[2:]:  # each group's rows are tiled apart
        batch = [max(spec.shape[0] if len(spec.shape) == 3 else 1 for spec in operands)]
        m, n = (-(-m // batch[0]), n) if len(operands[0].shape) == 2 else (m, -(-n // batch[0]))
    dtype = max(operands, key=stored_bytes).dtype if operands else torch.float32
    precision = matmul_precision(dtype, device)
    seconds = _tiled_seconds(math.prod(batch), m, n, k, precision, device)
    arithmetic = {"matmul": seconds}
    if device.kind == "cuda" and precision == torch.float32:
        arithmetic = {"matmul_fp32": seconds, "shared_lanes": seconds if fp32_lanes(device.capability) > 64 else 0.0}
    matrices = [spec for spec in (*operands, *call.results) if len(spec.shape) > 1 and min(spec.shape[-2:]) > 1]
    pitches = [max(spec.stride[-2:]) for spec in matrices]
    if dtype.itemsize < 4 and any(pitch * dtype.itemsize % 16 for pitch in pitches if pitch > 1):
        arithmetic["unaligned"] = seconds
    return Load(arithmetic, {"matmul_memory": traffic / device.bandwidth}, traffic, host=LIBRARY_CALL)


def added_product_load(call: OpCall, device: Device) -> Load:
    """`total += a @ b`. For a wider total, the product is formed in its factors' dtype, and another kernel adds it."""
    total, a, b = call.inputs[:3]
    macs = total.numel * a.shape[1]
    if total.dtype == a.dtype:
        return matmul_load(call._replace(args=(total, a, b), outputs=(total,)), macs, device)
    product = total._replace(dtype=a.dtype)
    load = matmul_load(call._replace(args=(a, b), outputs=(product,)), macs, device)
    adding = 2 * total.nbytes + product.nbytes
    serial = {"pointwise": adding / device.bandwidth}
    return load._replace(serial=serial, traffic=load.traffic + adding, kernels=load.kernels + 1)


def convolution_load(call: OpCall, device: Device) -> Load:
    """Each of the output and the two gradients is an implicit matmul over the same three tensors."""
    image, weight, groups = call.arg("input"), call.arg("weight"), call.arg("groups")
    mask = call.arg("output_mask")
    output = call.results[0] if mask is None else call.arg("grad_output")
    forward, input_gradient, weight_gradient = (True, False, False) if mask is None else (False, *mask[:2])
    passes = [forward, input_gradient, weight_gradient].count(True)
    if call.arg("transposed"):
        image, output, forward, input_gradient = output, image, input_gradient, forward
    outer, inner, taps = weight.shape[0] // groups, weight.shape[1], math.prod(weight.shape[2:])
    positions = output.numel // max(weight.shape[0], 1)
    last = channels_last(image) or (taps > 1 and channels_last(weight))
    traffic = passes * (image.nbytes + weight.nbytes + output.nbytes)
    streaming = traffic / device.bandwidth
    serial = {"reduction": output.nbytes / device.bandwidth} if mask and mask[2] else {}
    if call.arg("bias") is not None and device.kind == "cuda":  # cuDNN's result takes its bias in a second kernel
        serial["strided"] = 2 * call.results[0].nbytes / device.bandwidth
    if inner == 1 and groups > 1:
        layout = "_last" if last else ""
        factor = f"depthwise{layout}" if mask is None else f"depthwise_backward{layout}"
        memory = {f"depthwise_memory{layout}": streaming}
        arithmetic = {factor: passes * 2 * output.numel * taps / device.peak_flops("fp32")}
        return Load(arithmetic, memory, traffic, passes + len(serial), serial, LIBRARY_CALL)
    precision = "tf32" if weight.dtype == torch.float32 else weight.dtype  # cuDNN's default
    if groups == 1 and any(n > 4 and n * weight.dtype.itemsize % 16 for n in (outer, inner)):
        serial["padding"] = 2 * streaming
    if device.kind == "cuda":
        outer, inner = round_up(outer, 8), round_up(inner, 8 if inner > 4 else 4)
    for_output = _tiled_seconds(groups, positions, outer, inner * taps, precision, device) if forward else 0.0
    for_input = _tiled_seconds(groups, positions, inner, outer * taps, precision, device) if input_gradient else 0.0
    for_weight = _tiled_seconds(groups, outer, inner * taps, positions, precision, device) if weight_gradient else 0.0
    factor = "convolution" if groups == 1 else "grouped"
    arithmetic = {factor: for_output + for_input + for_weight, "weight_gradient": for_weight}
    if not last:
        serial["layout" if taps > 1 else "layout_1x1"] = 2 * streaming
    if device.kind == "cpu":
        serial["filter_layout"] = passes * weight.nbytes / device.bandwidth
    memory = {"convolution_memory": streaming}
    return Load(arithmetic, memory, traffic, passes + len(serial), serial, LIBRARY_CALL)


def attention_load(call: OpCall, device: Device) -> Load:
    """A fused kernel works on blocks of the scores, and skips those that a causal mask hides whole."""
    query, key, value = (call.arg(role) for role in ("query", "key", "value"))
    *heads, rows, width = query.shape
    columns, backward = key.shape[-2], "backward" in call.op.name()
    traffic = _traffic(call)
    block = 64 if device.kind == "cuda" else 512
    if device.kind == "cuda":
        rows, columns, width = round_up(rows, 2 * block), round_up(columns, block), round_up(width, 32)
    scores = rows * columns
    if (kept := call.arg("kept_pairs")) is not None:  # flex attention's block mask
        scores = min(scores, kept / max(math.prod(heads), 1))
    elif call.arg("is_causal"):
        hidden = max(min(rows, columns) - block, 0)
        scores -= hidden * min(rows, columns) // 2 + rows * max(columns - rows, 0)
    scores *= math.prod(heads)
    if device.kind == "cuda" and scores:  # too few blocks of rows leave multiprocessors idle
        scores = max(scores, (device.units or _USUAL_UNITS) * 2 * block * columns)
    macs = scores * (width + max(value.shape[-1], width)) * (2.5 if backward else 1)
    seconds = 2 * macs / _attention_peak(call, query.dtype, device)
    arithmetic = {
        "attention": seconds,
        "attention_backward": seconds if backward else 0.0,
        "scores": _SCORE_FLOPS * scores / device.peak_flops("fp32"),
    }
    memory = {"attention_memory": traffic / device.bandwidth}
    return Load(arithmetic, memory, traffic, kernels=3 if backward else 1, host=LIBRARY_CALL)


def _attention_peak(call: OpCall, dtype: torch.dtype, device: Device) -> float:
    """torch's flash and memory-efficient kernels are written for Ampere, and cannot fill later tensor cores."""
    peak, is_later = device.peak_flops(dtype), device.capability is not None and device.capability >= (9, 0)
    if is_later and ("flash" in call.op.name() or "efficient" in call.op.name()):
        return min(peak, _AMPERE_INSTRUCTIONS * device.peak_flops("fp32"))
    return peak


def recurrent_load(call: OpCall, macs: int, device: Device) -> Load:
    """One thin matmul and one gate kernel for each time step and weight matrix, one after another."""
    sequence, state = call.inputs[0], call.arg("hx")
    state = state if isinstance(state, TensorSpec) else state[0]
    weights = [spec for spec in call.arg("params") or (call.arg("w_ih"), call.arg("w_hh")) if len(spec.shape) == 2]
    tokens = math.prod(sequence.shape[:-1])
    steps = -(-tokens // max(state.shape[-2], 1))
    rounds = 2 if "backward" in call.op.name() else 1
    gates = rounds * tokens * sum(spec.shape[0] for spec in weights) * sequence.dtype.itemsize
    reread = rounds * steps * sum(spec.nbytes for spec in weights) // 2
    traffic = _traffic(call) + gates
    arithmetic = {"recurrent": 2 * macs / device.peak_flops(matmul_precision(sequence.dtype, device))}
    memory = {"recurrent_memory": (traffic + reread) / device.bandwidth}
    return Load(arithmetic, memory, traffic, max(steps * len(weights), 1))
