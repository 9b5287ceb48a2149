"""What an op asks of a device, before any constant is applied, and how that becomes seconds."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from fxcost.ir.specs import TensorSpec

Seconds = TypeVar("Seconds", float, np.ndarray)


class Load(NamedTuple):
    """Seconds at the device's peaks, each under the name of the factor that scales it."""

    arithmetic: Mapping[str, float]
    memory: Mapping[str, float]
    traffic: int  # bytes read and written
    kernels: int = 1
    serial: Mapping[str, float] = {}  # work in passes of its own, which overlaps with nothing
    host: Mapping[str, float] = {"launch": 1}  # calls that the host makes
    communication: float = 0.0  # seconds on a link, which no factor of ops scales


LIBRARY_CALL = {"launch": 1, "library": 1}


def kernel_seconds(kind: str, arithmetic: Seconds, memory: Seconds, serial: Seconds) -> Seconds:
    """One op's time on the device. The parts may be arrays, so that fitting runs this very formula.

    A CPU does one thing after another. A GPU overlaps arithmetic with memory, imperfectly where they are near equal.
    """
    if kind == "cpu":
        return arithmetic + memory + serial
    return serial + (arithmetic**3 + memory**3) ** (1 / 3)


def sustained(load: Load, share: float = 1.0) -> Load:
    """`load` in a long run, in which the power limit slows its contractions. `share` is 0 for a burst."""
    arithmetic = load.arithmetic
    tensor_cores = sum(arithmetic.get(name, 0.0) for name in ("matmul", "attention", "convolution"))
    slowed = {"sustained": share * tensor_cores, "sustained_fp32": share * arithmetic.get("matmul_fp32", 0.0)}
    return load._replace(arithmetic={**arithmetic, **slowed})


def at_power(load: Load, share: float) -> Load:
    """`load` under a power limit of `share` times the rated one.

    A chip's power goes with its clock times the square of its voltage, and the voltage with the clock. Memory has a
    clock of its own.
    """
    slowdown = share ** (-1 / 3)
    return load._replace(arithmetic={name: slowdown * seconds for name, seconds in load.arithmetic.items()})


def stored_bytes(spec: TensorSpec) -> int:
    """The bytes that reading `spec` fetches: a broadcast axis counts once."""
    return math.prod(n for n, step in zip(spec.shape, spec.stride, strict=True) if step or not n) * spec.dtype.itemsize


def channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) > 3 and spec.stride[1] == 1 and spec.shape[1] > 1


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
