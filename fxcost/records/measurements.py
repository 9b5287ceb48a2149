"""Measured times of ATen calls, by the hardware and the torch release that ran them."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, slots=True)
class MeasurementSet:
    hardware: str
    torch: str
    seconds: dict[str, float]  # the median time, by op signature

    def __post_init__(self) -> None:
        if any(seconds <= 0 for seconds in self.seconds.values()):
            raise ValueError("a time is not above zero")


@dataclass(frozen=True, slots=True)
class MeasurementsRecord:
    FORMAT: ClassVar[str] = "fxcost.measurements"
    VERSION: ClassVar[int] = 1

    sets: tuple[MeasurementSet, ...]
