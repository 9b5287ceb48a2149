"""The analytic time of one ATen call: its load on the device, scaled by the device's factors."""

import functools
from typing import NamedTuple

from fxcost.costs.counts.work import Work
from fxcost.costs.time.contractions import attention_load, convolution_load, matmul_load, recurrent_load
from fxcost.costs.time.load import Load, combine
from fxcost.costs.time.streams import family_of, stream_load
from fxcost.hardware.device import Device
from fxcost.hardware.factors import fitted
from fxcost.ir.specs import OpCall
from fxcost.torch_compat.internals import written_arguments

_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "recurrent_backward")
_ATTENTION = ("_scaled_dot_product", "flex_attention")
_MAPPED_BYTES = 32 * 2**20  # glibc maps each block of this size or more afresh


class OpTime(NamedTuple):
    seconds: float
    bound: str  # "compute", "memory" or "launch"; empty where no kernel runs
    traffic: int  # bytes read and written


def op_time(call: OpCall, work: Work | None, device: Device) -> OpTime:
    """How long `call` takes on `device`. An unknown op, whose `work` is None, is charged for its bytes."""
    load = op_load(call, work, device)
    return OpTime(0.0, "", 0) if load is None else load_time(load, device)


def optimizer_time(nbytes_moved: int, kernels: int, device: Device) -> float:
    """The seconds of an optimizer step that reads and writes `nbytes_moved` in `kernels` kernels."""
    return load_time(optimizer_load(nbytes_moved, kernels, device), device).seconds


def optimizer_load(nbytes_moved: int, kernels: int, device: Device) -> Load:
    return Load(
        {},
        {"optimizer": nbytes_moved / device.bandwidth},
        nbytes_moved,
        kernels,
        launches=kernels * (device.kind == "cuda"),
    )


def op_load(call: OpCall, work: Work | None, device: Device) -> Load | None:
    """What `call` asks of `device`, or None if it runs no kernel."""
    if family_of(call.op) == "free":
        return None
    name = call.op.overloadpacket.__name__
    if name in _CONVOLUTIONS:
        load = convolution_load(call, device)
    elif name.startswith(_ATTENTION) and call.arg("query"):
        load = attention_load(call, device)
    elif work and work.macs:
        load = (recurrent_load if name.removesuffix("_cell") in _RECURRENT else matmul_load)(call, work.macs, device)
    else:
        load = stream_load(call, device)
        if work and call.op.namespace != "aten" and call.inputs:  # all that is known of a user's op is its FLOPs
            load = load._replace(arithmetic={"matmul": work.flops / device.peak_flops(call.inputs[0].dtype)})
    if device.kind == "cpu" and not written_arguments(call.op):
        mapped = sum(spec.nbytes for spec in call.results if spec.nbytes >= _MAPPED_BYTES)
        load = load._replace(serial={**load.serial, "allocation": mapped / device.bandwidth})
    return load


def load_time(load: Load, device: Device) -> OpTime:
    factors = factors_of(device)
    arithmetic, memory, serial = (
        sum(factors[name] * seconds for name, seconds in part.items())
        for part in (load.arithmetic, load.memory, load.serial)
    )
    latency, launch = load.kernels * factors["latency"], load.launches * factors["launch"]
    parts = {"compute": arithmetic, "memory": memory + serial, "launch": max(latency, launch)}
    seconds = combine(device.kind, arithmetic, memory, serial, latency, launch)
    return OpTime(seconds, max(parts, key=parts.__getitem__), load.traffic)


@functools.lru_cache(maxsize=64)
def factors_of(device: Device) -> dict[str, float]:
    """The factors of the device's kind, with its own in their place."""
    return fitted()["kinds"][device.kind] | dict(device.factors)
