"""A model as the planner sees it: a row of ops for one micro-batch. Position k is the cut before op k."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxcost.planner.costs import Costs, running_sum
from fxcost.planner.occupancy import StageMemory
from fxcost.planner.ranges import Ranges, Shared
from fxcost.records.layout import UNSHARDED, Sharding

LARGE = 1500  # ops, from which costing a form, or simulating its memory, takes about a second

Regions = tuple[tuple[int, int], ...]


class Unit(NamedTuple):
    """The bytes of the weights that are gathered together, and of their summed gradients."""

    weights: int
    grads: int
    expert_weights: int = 0  # the parts of those that belong to routed experts
    expert_grads: int = 0


class Weights(NamedTuple):
    """What replicas exchange, each with how many there are. It is the same for every size of micro-batch."""

    units: tuple[tuple[Unit, int], ...]
    gradients: tuple[tuple[int, int], ...]  # the bytes of each
    largest_block: Unit


class RankState(NamedTuple):
    """The bytes that a rank holds while its optimizer steps."""

    state: int
    grads: int
    scratch: int


class Offloaded(NamedTuple):
    """Which of a stage's saved tensors wait on the host."""

    ops: tuple[int, ...] = ()  # that make them
    lasts: tuple[int, ...] = ()  # the last op of each segment but the final one

    def shifted(self, by: int) -> "Offloaded":
        return Offloaded(*(tuple(at + by for at in own) for own in self))


class Running(NamedTuple):
    """How a stage runs."""

    regions: Regions = ()
    split: bool = False  # whether backward comes in two halves
    local: bool = False  # whether its inputs come from a stage on the same rank
    shards: int = 1
    sharding: Sharding = UNSHARDED
    accumulates: bool = True  # whether a step has several micro-batches
    keeps_buffer: bool = False  # whether the input of the rank's latest reduce-scatter is counted with this stage
    other_buffer: tuple[int, int] = (0, 0)  # or else its bytes, before this stage's first backward and a later one
    others_waiting: int = 0  # micro-batches in flight beside a later backward, at the most; the last has none
    replicated: bool = False  # whether there are several groups of shards
    offloaded: Offloaded = Offloaded()


class Activation(NamedTuple):
    """A storage that op `born` allocates."""

    size: int
    born: int
    reads: tuple[int, ...]  # the later ops that take it, in order
    saved: bool  # whether autograd holds it


class MeetingCost(NamedTuple):
    """Of the steps that every rank runs once on the whole batch, outside the schedule, such as a contrastive loss."""

    first_pass: bool = False  # whether a forward of all micro-batches leads up to them
    time: float = 0.0
    exchanged: int = 0  # bytes, among all processes
    peak: int = 0  # while they run, when no micro-batch is in flight
    kept: int = 0  # on the last stage's rank, while the schedule runs


@dataclass(eq=False)
class Chain:
    costs: Costs  # [kind of device, op]
    shared: Sequence[Shared]
    gradients: Sequence[int]  # the bytes of each
    units: Sequence[Unit]  # the weights outside the repeated blocks, and then each block
    activations: Sequence[Activation]
    alive: Callable[[], np.ndarray]  # [op]: the most that is alive while it runs, either way, if all are one stage
    crossing: np.ndarray  # [position]: the bytes sent forward
    returning: np.ndarray  # [position]: the bytes of gradient sent back
    roughness: np.ndarray  # [position]: 0 between blocks, up to 1 inside a module, infinite where no cut can be
    saves: np.ndarray  # [op]: whether it saves anything
    last_replay: np.ndarray  # [op]: the share of its forward that runs again if it is a region's last op to save
    replayable: np.ndarray  # [op]: whether it can be in a region
    opens: np.ndarray  # [op]: whether a region can start at it
    blocks: Sequence[int]  # where each repeated block starts
    layers: Sequence[int]  # those positions, and the one after the last block
    measure: Callable[[int, int, Running], StageMemory]  # the exact memory of ops [start, stop)
    rank_state: Callable[[Sequence[tuple[int, int]], int], RankState]  # with these ranges of ops, in so many shards
    host_state: Callable[[Sequence[tuple[int, int]], int], RankState] | None = None  # the same, if it is on the host
    widen: "Callable[[], Chain] | None" = None  # makes `with_wide_sums`, where that differs from this one
    launching: float = 0.0  # the share of its time in which the device waits for the host
    meeting: MeetingCost = field(default_factory=MeetingCost)

    def __len__(self) -> int:
        return self.costs.shape[1]

    @cached_property
    def with_wide_sums(self) -> "Chain":
        """The same ops, where the gradients of 16-bit weights are added up in fp32. No stage of it costs less."""
        return replace(self.widen(), meeting=self.meeting) if self.widen else self

    @cached_property
    def forward_before(self) -> np.ndarray:
        """[kind of device, position]: the seconds of the forward of the ops before it."""
        return running_sum(self.costs.forward, axis=1)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.costs, self.shared)

    @cached_property
    def weights(self) -> Weights:
        return Weights(
            units=tuple(Counter(self.units).items()),
            gradients=tuple(Counter(filter(None, self.gradients)).items()),
            largest_block=max(self.units[1:], default=Unit(0, 0)),
        )

    @cached_property
    def totals(self) -> Costs:
        """[kind of device], for the model in one piece."""
        return Costs(self.costs.table.sum(axis=1) + sum(each.costs.table for each in self.shared))

    @cached_property
    def in_experts(self) -> Costs:
        """[kind of device]: the seconds, of those totals, of the ops that read routed experts' weights."""
        own = self.costs[:, (self.costs.expert_weights[0] > 0) & (self.costs.communication[0] == 0)].sum(axis=1)
        return Costs.zeros(*own.shape, forward=own.forward, backward=own.backward, weight=own.weight)

    @cached_property
    def kept(self) -> np.ndarray:
        """[position]: the saved bytes that the ops before it have allocated."""
        saved = [each for each in self.activations if each.saved]
        return running_sum(np.bincount([a.born for a in saved], [a.size for a in saved], len(self)).astype(float))

    @cached_property
    def working(self) -> np.ndarray:
        """[op]: what is `alive` beyond what is saved up to it."""
        return np.maximum(self.alive() - self.kept[1:], 0)

    @cached_property
    def blocks_end(self) -> int:
        """The position after the last repeated block."""
        return next((at for at in self.layers if self.blocks and at > self.blocks[-1]), len(self))

    @cached_property
    def last_saver(self) -> np.ndarray:
        """[position]: the last op before it that saves, or -1."""
        return np.insert(np.maximum.accumulate(np.where(self.saves, np.arange(len(self)), -1)), 0, -1)

    @cached_property
    def unsaved(self) -> np.ndarray:
        """[position]: the bytes that cross it and that autograd does not hold."""
        change = np.zeros(len(self) + 2)
        for each in self.activations:
            if each.reads and not each.saved:
                change[each.born + 1] += each.size
                change[each.reads[-1] + 1] -= each.size
        return np.minimum(change.cumsum()[:-1], self.crossing)

    @cached_property
    def valid(self) -> np.ndarray:
        """The positions at which a stage can start, the first left out."""
        return np.flatnonzero(np.isfinite(self.roughness[1:-1])) + 1

    @cached_property
    def narrow_cut(self) -> float:
        """The bytes that cross a cut that is among the cheapest tenth."""
        crossing = self.crossing[self.crossing > 0]
        return float(np.quantile(crossing, 0.1, method="lower")) if len(crossing) else 0.0

    @cached_property
    def distinct(self) -> np.ndarray:
        """The valid positions that are worth trying. Of those that only free ops part, the best stands for all."""
        weighty = (self.costs[0].time > 0) | (self.costs.state[0] > 0)
        weighty[[user for shared in self.shared if shared.costs.state[0] for user in shared.users]] = True
        valid = self.valid
        run = running_sum(weighty.astype(np.int64))[valid]
        order = np.lexsort((self.roughness[valid], self.crossing[valid] + self.returning[valid], run))
        best = valid[order[np.unique(run[order], return_index=True)[1]]]
        return np.union1d(best, np.intersect1d(valid, self.layers)).astype(np.int64)


class RangeMax:
    """The largest of `values[start:stop]` for arrays of ranges, each in constant time."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values in order, and [level, start]: the place among them of the largest of 2^level values.

        A search holds a hundred of these, and places take a quarter of the bytes that values would.
        """
        ordered, places = np.unique(self.values, return_inverse=True)
        rows = [places.astype(np.min_scalar_type(len(ordered)))]
        while 2 ** len(rows) <= len(places):
            half = 2 ** (len(rows) - 1)
            rows.append(np.concatenate([np.maximum(rows[-1][:-half], rows[-1][half:]), rows[-1][-half:]]))
        return ordered, np.array(rows)

    def __call__(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return self.of(self.ranges(start, stop))

    def ranges(self, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two entries of the table that cover each range. They hold for any values of this length."""
        length = len(self.values)
        start = np.minimum(start, length - 1)
        stop = np.maximum(stop, start + 1)
        level = np.frexp(stop - start)[1] - 1
        return level * length + start, level * length + stop - (1 << level)

    def of(self, ranges: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        ordered, table = self._tables
        return ordered.take(np.maximum(*map(table.take, ranges)))  # far quicker than indexing by two arrays
