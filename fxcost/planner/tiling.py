"""A long chain from a short one, by repeating a run of its ops. Equal blocks are then costed once."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NoReturn

import numpy as np

from fxcost.planner.chain import Activation, Chain
from fxcost.planner.ranges import Shared


def tiled(chain: Chain, start: int, stop: int, copies: int) -> Chain:
    """With ops [start, stop) followed by `copies` of themselves. It can be priced, and has no exact memory."""
    tiles = _Tiles(start, stop, copies)
    ops = np.concatenate([np.arange(stop), np.tile(np.arange(start, stop), copies), np.arange(stop, len(chain))])
    positions = np.append(ops, len(chain))
    units = [unit for at, unit in zip(chain.blocks, chain.units[1:], strict=False) if start <= at < stop]
    gradients = [int(size) for size in chain.costs.grads[0, start:stop] if size]
    long: Chain = Chain(
        costs=chain.costs[:, ops],
        shared=[copy for each in chain.shared for copy in tiles.shared(each)],
        gradients=[*chain.gradients, *gradients * copies],
        units=[*chain.units, *units * copies],
        activations=[copy for each in chain.activations for copy in tiles.activation(each)],
        alive=lambda: chain.working[ops] + long.kept[1:],
        crossing=chain.crossing[positions],
        returning=chain.returning[positions],
        roughness=chain.roughness[positions],
        saves=chain.saves[ops],
        last_replay=chain.last_replay[ops],
        replayable=chain.replayable[ops],
        opens=chain.opens[ops],
        blocks=tiles.everywhere(chain.blocks),
        layers=tiles.everywhere(chain.layers),
        launching=chain.launching,
        measure=_unmeasured,
        rank_state=_unmeasured,
        widen=(lambda: tiled(chain.with_wide_sums, start, stop, copies)) if chain.widen else None,
    )
    return long


def stands_for(sketch: Chain, whole: Chain) -> bool:
    """Whether the same cuts mean the same in both, and stages would cost about the same."""
    return (
        np.array_equal(sketch.roughness, whole.roughness)
        and list(sketch.blocks) == list(whole.blocks)
        and np.allclose(sketch.totals.time, whole.totals.time, rtol=0.02, atol=0)
        and np.allclose(sketch.kept[-1], whole.kept[-1], rtol=0.02, atol=0)
    )


@dataclasses.dataclass(frozen=True)
class _Tiles:
    start: int
    stop: int
    copies: int

    @property
    def shifts(self) -> range:
        """By how many ops each tile lies after the first. The last is also that of all that follows the tiles."""
        period = self.stop - self.start
        return range(0, (self.copies + 1) * period, period)

    def everywhere(self, ops: Iterable[int]) -> tuple[int, ...]:
        """Where these ops and their copies lie in the long chain."""

        def shifts(at: int) -> Iterable[int]:
            return (0,) if at < self.start else self.shifts if at < self.stop else self.shifts[-1:]

        return tuple(sorted(at + shift for at in ops for shift in shifts(at)))

    def shared(self, shared: Shared) -> list[Shared]:
        if self.start <= shared.users[0] and shared.users[-1] < self.stop:
            return [shared._replace(users=tuple(at + shift for at in shared.users)) for shift in self.shifts]
        return [shared._replace(users=self.everywhere(shared.users))]

    def activation(self, activation: Activation) -> Iterator[Activation]:
        """A tile's result goes to the next tile, or else to a reader after them all."""
        size, born, reads, saved = activation
        if born < self.start:  # the first tile's input, unless later blocks read it too
            yield Activation(size, born, self.everywhere(reads) if reads and reads[-1] >= self.stop else reads, saved)
            return
        beyond, last = 2 * self.stop - self.start, self.shifts[-1]
        for shift in self.shifts if born < self.stop else (last,):
            yield Activation(size, born + shift, tuple([at + (shift if at < beyond else last) for at in reads]), saved)


def _unmeasured(*_arguments: object) -> NoReturn:
    raise AssertionError("exact memory needs the whole model's chain")
