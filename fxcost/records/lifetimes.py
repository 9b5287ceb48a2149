"""When each storage of a step is alive, for a pass that wants to know."""

from typing import NamedTuple


class Moment(NamedTuple):
    """One op of the simulated step. Moments compare by their order in it."""

    position: int
    phase: str  # "forward", "backward" or "optimizer"; recomputation is part of backward
    node: str  # the name of an fx node; empty at the start of the step and in the optimizer


class StorageLifetime(NamedTuple):
    nbytes: int  # as the allocator rounds it
    category: str  # one of MEMORY_CATEGORIES
    label: str  # a parameter's name, or the op that made it
    first: Moment  # in which it is allocated
    last: Moment  # in which it is still alive
