"""The arithmetic of one op."""

from typing import NamedTuple


class Work(NamedTuple):
    macs: int = 0
    flops: int = 0


FREE = Work()


def contraction(macs: int, other_flops: int = 0) -> Work:
    return Work(macs, 2 * macs + other_flops)
