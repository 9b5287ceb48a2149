"""The processes of a run, as a grid with named axes."""

import enum
import itertools
import math
from dataclasses import dataclass


class Divides(enum.Enum):
    """What differs between the processes along an axis."""

    STAGES = enum.auto()
    BATCH = enum.auto()
    OPS = enum.auto()  # a pass splits the graph among them, and its collectives name the axis
    EXPERTS = enum.auto()  # it takes its processes from the axes before it, and so is only in `Layout.expert_mesh`


PIPELINE, REPLICATE, SHARD, CONTEXT, EXPERT, TENSOR = "pipeline", "replicate", "shard", "context", "expert", "tensor"
# Processes are numbered with the last axis changing fastest, so those that exchange the most are neighbours.
AXES = {
    PIPELINE: Divides.STAGES,
    REPLICATE: Divides.BATCH,
    SHARD: Divides.BATCH,
    CONTEXT: Divides.OPS,
    EXPERT: Divides.EXPERTS,
    TENSOR: Divides.OPS,
}
_PLACES = {axis: at for at, axis in enumerate(AXES)}
BATCH_AXES = tuple(axis for axis, role in AXES.items() if role is Divides.BATCH)
GRAPH_AXES = tuple(axis for axis, role in AXES.items() if role is Divides.OPS)


@dataclass(frozen=True, order=True, init=False)
class Mesh:
    """An axis that is not given has size 1. Processes fill one machine before the next.

    >>> Mesh(pipeline=2, replicate=3).group(4, "replicate")
    (3, 4, 5)
    """

    shape: tuple[int, ...]  # in the order of AXES
    per_machine: int

    def __init__(self, per_machine: int = 8, **sizes: int) -> None:
        if min([per_machine, *sizes.values()]) < 1 or not sizes.keys() <= AXES.keys():
            raise ValueError(f"each axis of a mesh must be one of {', '.join(AXES)}, and at least 1")
        vars(self).update(shape=tuple(sizes.get(axis, 1) for axis in AXES), per_machine=per_machine)

    def size(self, *axes: str) -> int:
        return math.prod([self.shape[_PLACES[axis]] for axis in axes])

    def long(self, *axes: str) -> dict[str, int]:
        """The sizes of those of `axes` that have more than one process."""
        return {axis: size for axis in axes if (size := self.size(axis)) > 1}

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    @property
    def ranks(self) -> int:
        return self.size(PIPELINE)

    @property
    def replicas(self) -> int:
        """Into how many shares the batch is divided."""
        return self.size(*BATCH_AXES)

    def position(self, process: int, *axes: str) -> int:
        """Its place in its group along `axes`."""
        position = 0
        for axis in (each for each in AXES if each in axes):
            position = position * self.size(axis) + process // self._stride(axis) % self.size(axis)
        return position

    def moved(self, process: int, **positions: int) -> int:
        """The process that is at these positions, and otherwise where `process` is."""
        return process + sum((at - self.position(process, axis)) * self._stride(axis) for axis, at in positions.items())

    def first_of(self, rank: int) -> int:
        """The first process of a pipeline's rank."""
        return rank * self._stride(PIPELINE)

    def group(self, process: int, *axes: str) -> tuple[int, ...]:
        """The processes that differ from it along `axes` alone, in rising order."""
        first = self.moved(process, **dict.fromkeys(axes, 0))
        steps = (range(0, self.size(axis) * self._stride(axis), self._stride(axis)) for axis in AXES if axis in axes)
        return tuple(first + sum(offsets) for offsets in itertools.product(*steps))

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        return [self.group(first, *axes) for first in self.group(0, *(each for each in AXES if each not in axes))]

    def machines(self) -> list[tuple[int, ...]]:
        """For each machine, how many processes of each rank it has. Equal machines are listed once."""
        ranks = [rank for rank in range(self.ranks) for _ in range(self.first_of(1))]
        machines = dict.fromkeys(
            tuple(ranks[at : at + self.per_machine]) for at in range(0, len(ranks), self.per_machine)
        )
        return [tuple(map(machine.count, range(self.ranks))) for machine in machines]

    def _stride(self, axis: str) -> int:
        return math.prod(self.shape[_PLACES[axis] + 1 :])
