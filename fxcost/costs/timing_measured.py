"""Measured times in place of estimated ones."""

from typing import Any

import torch

from fxcost.capture.specs import OpCall, TensorSpec
from fxcost.costs.timing import factors_of
from fxcost.costs.timing_contractions import matmul_precision
from fxcost.costs.timing_load import combine
from fxcost.hardware.device import Device


def signature_of(call: OpCall, device: Device) -> str:
    """The text that `call` is filed under: its op, its operands' layouts and its other arguments.

    Strides follow a shape that is not contiguous, as in `aten.mm.default(bf16[8,64], bf16[64,32]@[1,64])`.
    """
    named = (f"{name}={_text(value)}" for name, value in sorted(call.kwargs) if name not in ("device", "pin_memory"))
    text = f"{call.op}({', '.join([*map(_text, call.args), *named])})"
    on_tf32 = any(matmul_precision(spec.dtype, device) == "tf32" for spec in call.inputs)
    return text + " tf32" * on_tf32


def with_launch(seconds: float, device: Device) -> float:
    """A call measured alone, as part of a step: the host also has modules to call and a backward graph to build."""
    return combine(device.kind, 0.0, 0.0, seconds, 0.0, factors_of(device)["launch"])


def _text(value: Any) -> str:
    if isinstance(value, TensorSpec):
        plain = TensorSpec.contiguous(value.shape, value.dtype)
        return str(value) if value == plain else f"{value}@{_text(value.stride)}"
    if isinstance(value, tuple):
        return f"[{','.join(map(_text, value))}]"
    if value is None or isinstance(value, str | int | float | complex | torch.dtype | torch.memory_format):
        return str(value).removeprefix("torch.")
    return type(value).__name__
