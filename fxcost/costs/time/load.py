"""What an op asks of a device, before any constant is applied, and how that becomes seconds."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fxcost.ir.specs import TensorSpec


class Load(NamedTuple):
    """Seconds at the device's peaks, each under the name of the factor that scales it."""

    arithmetic: Mapping[str, float]
    memory: Mapping[str, float]
    traffic: int  # bytes read and written
    kernels: int = 1
    serial: Mapping[str, float] = {}  # work in passes of its own, which overlaps with nothing
    launches: int = 1  # calls from Python


def combine(kind: str, arithmetic: Any, memory: Any, serial: Any, latency: Any, launch: Any) -> Any:
    """One op's seconds from its parts. The parts may be arrays, so that fitting runs this very formula.

    A CPU does one thing after another. A GPU overlaps arithmetic with memory, imperfectly where they are near
    equal, and runs while the host launches what comes next.
    """
    if kind == "cpu":
        return launch + latency + arithmetic + memory + serial
    kernel = latency + serial + (arithmetic**3 + memory**3) ** (1 / 3)
    return (kernel + launch + abs(kernel - launch)) / 2


def stored_bytes(spec: TensorSpec) -> int:
    """The bytes that reading `spec` fetches: a broadcast axis counts once."""
    return math.prod(n for n, step in zip(spec.shape, spec.stride, strict=True) if step or not n) * spec.dtype.itemsize


def channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) > 3 and spec.stride[1] == 1 and spec.shape[1] > 1


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
