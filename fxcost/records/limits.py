"""Bounds on input, far above real use, and the checks on numbers that users give."""

import math
import numbers

from fxcost.errors import UsageError

MAX_NODES = 200_000
MAX_NESTING = 100
MAX_RANKS = 1024
MAX_MICROBATCHES = 16_384
MAX_FILE_BYTES = 256 * 2**20


def whole_number(name: str, value: object, most: int | None = None) -> int:
    """`value` as an integer from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if most is not None and int(value) > most:
        raise UsageError(f"{name} is {int(value):,}, above the limit of {most:,}. Use a smaller number.")
    return int(value)


def finite_number(name: str, value: object, *, zero: bool = False) -> float:
    """`value` as a finite float above zero, or from zero up if `zero`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (number > 0 or (zero and number == 0)):
            return number
    raise UsageError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}.")
