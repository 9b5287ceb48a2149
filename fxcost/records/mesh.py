"""How the processes of a run are arranged, and where a parameter lies among them."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["pipeline", "replicate", "shard", "tensor"]
AXES: tuple[Axis, ...] = ("pipeline", "replicate", "shard", "tensor")


class Coordinates(NamedTuple):
    """One process's position along each axis."""

    pipeline: int = 0
    replicate: int = 0
    shard: int = 0
    tensor: int = 0


@dataclass(frozen=True, slots=True)
class Mesh:
    """The size of each axis. Processes are numbered with the last axis changing fastest, and fill one machine
    before the next, so those that exchange the most are neighbours.

    >>> Mesh(pipeline=2, replicate=3).group(Coordinates(pipeline=1), "replicate")
    (3, 4, 5)
    """

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    per_machine: int = 8

    def __post_init__(self) -> None:
        if min(*self.shape, self.per_machine) < 1:
            raise ValueError("each axis of a mesh must be at least 1")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.pipeline, self.replicate, self.shard, self.tensor

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    @property
    def data_parallel(self) -> int:
        """Into how many shares the batch is divided."""
        return self.replicate * self.shard

    def process(self, at: Coordinates) -> int:
        """The global rank of the process at these coordinates."""
        number = 0
        for size, index in zip(self.shape, at, strict=True):
            number = number * size + index
        return number

    def coordinates(self, process: int) -> Coordinates:
        indices = {}
        for axis, size in zip(reversed(AXES), reversed(self.shape), strict=True):
            process, indices[axis] = divmod(process, size)
        return Coordinates(**indices)

    def machine(self, process: int) -> int:
        return process // self.per_machine

    def replica(self, at: Coordinates) -> int:
        """Which share of the batch the process at these coordinates gets."""
        return at.replicate * self.shard + at.shard

    def group(self, at: Coordinates, *axes: Axis) -> tuple[int, ...]:
        """The processes that differ from `at` along `axes` alone, in rising order."""
        ranges = [
            range(size) if axis in axes else (index,) for axis, size, index in zip(AXES, self.shape, at, strict=True)
        ]
        return tuple(self.process(Coordinates(*each)) for each in itertools.product(*ranges))

    def holders(self, ranks: Collection[int]) -> tuple[int, ...]:
        """The processes that hold a tensor of these pipeline ranks: every replica of each."""
        groups = (self.group(Coordinates(pipeline=rank), "replicate", "shard", "tensor") for rank in sorted(ranks))
        return tuple(itertools.chain.from_iterable(groups))
