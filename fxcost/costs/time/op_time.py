"""The analytic time of one ATen call: its load on the device, scaled by the device's factors."""

from typing import NamedTuple

import torch

from fxcost.costs.counts.rules.collectives import COLLECTIVE_OF
from fxcost.costs.counts.work import Work
from fxcost.costs.time.communication import collective_load
from fxcost.costs.time.compiled import COMPILED, compiled_load
from fxcost.costs.time.contractions import (
    added_product_load,
    attention_load,
    convolution_load,
    matmul_load,
    recurrent_load,
)
from fxcost.costs.time.load import Load, at_power, kernel_seconds, sustained
from fxcost.costs.time.streams import family_of, stream_load
from fxcost.hardware.device import Device, factors_of
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.probing.sandbox import DEQUANTIZE
from fxcost.probing.stand_ins import own
from fxcost.torch_compat.internals import op_name, written_arguments

_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "recurrent_backward")
_ATTENTION = ("_scaled_dot_product", "flex_attention")
_FAMILIES = {"matmul_memory": "matmul", "recurrent_memory": "matmul", "attention_memory": "attention"}
_FAMILIES |= dict.fromkeys(("convolution_memory", "depthwise_memory", "depthwise_memory_last"), "convolution")
_MOVING_ELEMENTS = ("offsets", "conversion", "lookup")  # no FLOPs: to its user, a slow copy is still a copy
_MAPPED_BYTES = 32 * 2**20  # glibc maps each block of this size or more afresh


class OpTime(NamedTuple):
    kernel: float = 0.0  # on the device
    host: float = 0.0  # to launch it, while a GPU works on earlier ones; a CPU's is part of `kernel`
    communication: float = 0.0  # on a link
    bound: str = ""  # what limits the kernel: "compute", "memory", "launch" or "link"; empty where none runs
    traffic: int = 0  # bytes read and written
    family: str = "memory"  # or "matmul", "attention" or "convolution"
    measured: bool = False

    @property
    def excess(self) -> float:
        """How long the device would wait for the next launch, if the host were not ahead."""
        return max(self.host - self.kernel - self.communication, 0.0)

    @property
    def seconds(self) -> float:
        """Its time in a run of calls like itself."""
        return self.kernel + self.communication + self.excess


def op_time(call: OpCall, work: Work | None, device: Device, sustained_share: float = 0.0) -> OpTime:
    """How long `call` takes on `device`. An unknown op, whose `work` is None, is charged for its bytes."""
    load = op_load(call, work, device)
    return OpTime() if load is None else load_time(sustained(load, sustained_share), device)


def optimizer_time(nbytes_moved: int, kernels: int, device: Device) -> float:
    """The seconds of an optimizer step that reads and writes `nbytes_moved` in `kernels` kernels."""
    return load_time(optimizer_load(nbytes_moved, kernels, device), device).seconds


def optimizer_load(nbytes_moved: int, kernels: int, device: Device) -> Load:
    host = {"launch": kernels} if device.kind == "cuda" else {}
    return Load({}, {"optimizer": nbytes_moved / device.bandwidth}, nbytes_moved, kernels, host=host)


def accumulation_time(summed: TensorSpec, gradient: TensorSpec, device: Device, of_product: bool) -> OpTime:
    """Adding a weight's gradient to the sum of earlier ones. `of_product` says that a matmul forms that gradient."""
    if of_product and device.fused_accumulation:  # the matmul reads and writes the sum, and writes no gradient
        traffic = 2 * summed.nbytes - gradient.nbytes
        return load_time(Load({}, {"matmul_memory": traffic / device.bandwidth}, traffic, kernels=0, host={}), device)
    add = OpCall(torch.ops.aten.add_.Tensor, (summed, gradient), (), (summed,))
    return op_time(add, Work(0, gradient.numel), device)


def op_load(call: OpCall, work: Work | None, device: Device) -> Load | None:
    """What `call` asks of `device`, or None if it runs no kernel."""
    if family_of(call.op) == "free":
        return None
    if call.op is own.enter_checkpoint.default:
        return Load({}, {}, 0, kernels=0, host={"checkpoint": 1})
    if op_name(call.op) in COLLECTIVE_OF:
        return collective_load(call, device)
    name = call.op.overloadpacket.__name__
    if call.op is DEQUANTIZE:
        traffic = call.inputs[0].nbytes + call.results[0].nbytes
        load = Load({}, {"pointwise": traffic / device.bandwidth}, traffic, host={"launch": 1})
    elif name in _CONVOLUTIONS:
        load = convolution_load(call, device)
    elif name.startswith(_ATTENTION) and call.arg("query"):
        load = attention_load(call, device)
    elif op_name(call.op) in COMPILED:
        load = compiled_load(call, work.flops if work else 0, device)
    elif op_name(call.op) == "fxcost::add_product":
        load = added_product_load(call, device)
    elif work and work.macs:
        load = (recurrent_load if name.removesuffix("_cell") in _RECURRENT else matmul_load)(call, work.macs, device)
    else:
        load = stream_load(call, device)
        if work and call.op.namespace != "aten" and call.inputs:  # all that is known of a user's op is its FLOPs
            load = load._replace(arithmetic={"matmul": work.flops / device.peak_flops(call.inputs[0].dtype)})
    if device.kind == "cpu" and not written_arguments(call.op):
        mapped = sum(spec.nbytes for spec in call.results if spec.nbytes >= _MAPPED_BYTES)
        load = load._replace(serial={**load.serial, "allocation": mapped / device.bandwidth})
    return load if device.power_limit == 1 else at_power(load, device.power_limit)


def load_time(load: Load, device: Device) -> OpTime:
    factors = factors_of(device)
    arithmetic, memory, serial, host = (
        sum(factors[name] * amount for name, amount in part.items())
        for part in (load.arithmetic, load.memory, load.serial, load.host)
    )
    fixed = load.kernels * factors["latency"]
    if device.kind == "cpu":
        fixed, host = fixed + host, 0.0
    moving = sum(factors[name] * amount for name, amount in load.arithmetic.items() if name in _MOVING_ELEMENTS)
    parts = {
        "compute": arithmetic - moving,
        "memory": max(memory, moving) + serial,
        "launch": fixed,
        "link": load.communication,
    }
    return OpTime(
        kernel=kernel_seconds(device.kind, arithmetic, memory, serial + fixed),
        host=host,
        communication=load.communication,
        bound=max(parts, key=parts.__getitem__) if any(parts.values()) else "",
        traffic=load.traffic,
        family=next((_FAMILIES[name] for name in load.memory if name in _FAMILIES), "memory"),
    )
