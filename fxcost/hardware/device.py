"""What the time and memory models need to know of one device and its links."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fxcost.errors import UsageError, unknown_name
from fxcost.hardware.factors import COMMUNICATION_FACTORS, FACTORS, factors_for
from fxcost.records.limits import finite_number, whole_number
from fxcost.records.units import format_bytes, parse_bytes

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8")
BASES = ("datasheet", "fitted", "calibrated", "assumed")
_SPELLINGS = {"float64": "fp64", "double": "fp64", "float32": "fp32", "float": "fp32", "bfloat16": "bf16"}
_SPELLINGS |= {"float16": "fp16", "half": "fp16", "uint8": "int8", "complex128": "fp64"}
_FALLBACKS = {"int8": "fp8", "fp8": "fp16", "fp16": "bf16", "bf16": "fp32", "tf32": "fp32"}
_GPU_OVERHEAD = 3 * 2**29
GPU_HEADROOM = 0.08  # covers nine in ten published runs: `benchmarks.time_error` derives it

Pairs = tuple[tuple[str, float], ...]


def precision_of(dtype: object) -> str:
    """`bf16` for `torch.bfloat16`, `"bfloat16"` or `"BF16"`. Other names come back in lower case."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    return "fp8" if name.startswith("float8") else _SPELLINGS.get(name, name)


@dataclass(frozen=True)
class Device:
    """One accelerator, or the CPU threads of one process. Units are bytes, seconds and FLOP/s.

    >>> Device("mine", memory="48 GiB", bandwidth=960e9, flops={"fp32": 91e12, "bf16": 364e12}).peak_flops("bfloat16")
    364000000000000.0
    """

    name: str
    _: KW_ONLY
    memory: int
    bandwidth: float
    flops: Mapping[str, float] | Pairs  # dense peaks by precision; fp32 is required
    kind: str = "cuda"
    capability: tuple[int, int] | None = None  # decides which kernels torch picks; (8, 0) for a GPU that gives none
    overhead: int = -1  # context and workspaces; 1.5 GiB on a GPU and nothing on a CPU unless given
    headroom: float = -1  # what the allocator reserves, as a share of what it hands out; 0.08 on a GPU unless given
    units: int = 0  # multiprocessors, or threads; 0 where unknown
    per_machine: int = 8  # ranks that share a machine
    link_bandwidth: float = 25e9  # achieved, one way, inside a machine
    link_latency: float = 15e-6
    network_bandwidth: float = 8e9  # achieved, one way, between machines
    network_latency: float = 40e-6
    network_cards: int = 0  # in a machine, each that fast; with 0, every transfer and ring gets one to itself
    host_memory: int = 128 * 2**30  # of a machine
    host_link_bandwidth: float = 20e9  # achieved, one way, between a device and its host's pinned memory
    host_optimizer_bandwidth: float = 50e9  # what an optimizer's step reads and writes on all of a machine's cores
    power_limit: float = 1.0  # as a share of its rated power
    # These two describe other software than fxcost's runtime, for which they are as given here.
    fused_accumulation: bool = False  # whether the product that forms a weight's gradient also adds it to the sum
    dispatch_share: float = 1.0  # of the rows that are routed to experts, how many travel
    factors: Mapping[str, float] | Pairs = ()  # the time model's constants, where they differ from its kind's
    basis: str = "datasheet"  # what its times rest on
    hardware: str = ""  # what its measurements are filed under; its name unless given

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if not isinstance(self.name, str) or not self.name.strip() or not isinstance(self.hardware, str):
            raise UsageError(f"A device's name and hardware must be text, not {self.name!r} and {self.hardware!r}.")
        for name, known in (("kind", ("cpu", "cuda")), ("basis", BASES)):
            put(name, str(getattr(self, name)).lower())
            if getattr(self, name) not in known:
                raise unknown_name(f"device {name}", getattr(self, name), known)
        put("hardware", self.hardware or self.name)
        put("memory", parse_bytes("memory", self.memory))
        if self.overhead == -1:
            put("overhead", min(_GPU_OVERHEAD, self.memory // 8) if self.kind == "cuda" else 0)
        elif self.overhead != 0:
            put("overhead", parse_bytes("overhead", self.overhead))
        if self.overhead >= self.memory:
            raise UsageError(f"overhead leaves none of the device's {format_bytes(self.memory)}. Give a smaller one.")
        if self.headroom == -1:
            put("headroom", GPU_HEADROOM if self.kind == "cuda" else 0.0)
        put("headroom", _share("headroom", self.headroom))
        for name in ("power_limit", "dispatch_share"):
            put(name, _part(name, getattr(self, name)))
        put("fused_accumulation", _switch("fused_accumulation", self.fused_accumulation))
        put("host_memory", parse_bytes("host_memory", self.host_memory))
        rates = "bandwidth", "link_bandwidth", "network_bandwidth", "host_link_bandwidth", "host_optimizer_bandwidth"
        for name in (*rates, "link_latency", "network_latency"):
            put(name, finite_number(name, getattr(self, name), zero=name.endswith("latency")))
        put("per_machine", whole_number("per_machine", self.per_machine))
        put("units", 0 if self.units == 0 else whole_number("units", self.units, 2**20))
        put("network_cards", 0 if self.network_cards == 0 else whole_number("network_cards", self.network_cards, 1024))
        put("capability", _capability(self.capability) if self.kind == "cuda" else None)
        put("flops", _pairs("flops", self.flops, PRECISIONS, zero=False))
        put("factors", _pairs("factors", self.factors, (*FACTORS, *COMMUNICATION_FACTORS), zero=True))
        if "fp32" not in dict(self.flops):
            raise UsageError('flops needs an entry for fp32, as in {"fp32": 67e12, "bf16": 989e12}.')

    @property
    def usable_memory(self) -> int:
        """The bytes left for the allocator."""
        return self.memory - self.overhead

    @property
    def memory_budget(self) -> int:
        """The bytes that tensors may fill, so that what the allocator reserves for them stays in `usable_memory`."""
        return int(self.usable_memory / (1 + self.headroom))

    def peak_flops(self, dtype: object) -> float:
        """The dense peak for a dtype or its name. A precision without a unit of its own runs on the next wider."""
        peaks, precision = dict(self.flops), precision_of(dtype)
        while precision not in peaks:
            if precision == "fp64":
                return peaks["fp32"] / (2 if self.kind == "cpu" else 64)
            precision = _FALLBACKS.get(precision, "fp32")
        return peaks[precision]


def fp32_lanes(capability: tuple[int, int] | None) -> int:
    """The fp32 products that one multiprocessor starts in a cycle."""
    return 128 if capability and capability > (8, 0) else 64


def factors_of(device: Device) -> Mapping[str, float]:
    """The factors of the device's kind, with its own in their place."""
    return factors_for(device.kind, device.factors)


def _share(name: str, value: object) -> float:
    if not 0 <= (number := _fraction(value)) < 1:
        raise UsageError(f"{name} is {value!r}. Give a share below 1, as in 0.05 or '5%'.")
    return number


def _part(name: str, value: object) -> float:
    if not 0 < (number := _fraction(value)) <= 1:
        raise UsageError(f"{name} is {value!r}. Give a share above 0 and up to 1, as in 0.7 or '70%'.")
    return number


def _fraction(value: object) -> float:
    """A number, or a percentage as text. Anything else gives NaN, which lies in no range."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", value)):
        return float(match[1]) / (100 if match[2] else 1)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def _switch(name: str, value: object) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise UsageError(f"{name} is {value!r}. Give true or false.")
    return word == "true"


def _capability(value: object) -> tuple[int, int]:
    if value is None:
        return (8, 0)
    parts = [str(part) for part in value] if isinstance(value, tuple | list) else str(value).split(".")
    if len(parts) not in (1, 2) or not all(part.isdecimal() and len(part) < 3 for part in parts):
        raise UsageError(f"capability must be a compute capability such as 9.0, not {value!r}.")
    return int(parts[0]), int(parts[1]) if len(parts) == 2 else 0


def _pairs(field: str, given: Any, known: tuple[str, ...], *, zero: bool) -> Pairs:
    try:
        entries = {precision_of(key): value for key, value in dict(given).items()}
    except (TypeError, ValueError):
        raise UsageError(f"{field} must map names such as {known[1]} to numbers, not be {given!r}.") from None
    for key in sorted(entries.keys() - set(known)):
        raise unknown_name(f"key of {field}", key, known)
    return tuple((key, finite_number(f"{field}.{key}", entries[key], zero=zero)) for key in known if key in entries)
