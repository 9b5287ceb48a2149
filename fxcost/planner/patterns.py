"""Patterns make a schedule for any numbers of ranks and micro-batches. The named ones are in the table at the end.

A pattern that needs more micro-batches than there are is laid out for more, and the surplus is dropped.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxcost.errors import UsageError, unknown_name
from fxcost.planner.events import Events, check_size
from fxcost.records.schedule import B, F, I, Order, Schedule, W

MADE = "made"  # the name of a schedule that the search has made for its stages
DOWN, UP = 0, 4  # the two stages of a rank in a V


def _round_robin(ranks: int, stages_per_rank: int) -> tuple[int, ...]:
    return tuple(range(ranks)) * stages_per_rank


def _there_and_back(ranks: int, stages_per_rank: int) -> tuple[int, ...]:
    return (*range(ranks), *reversed(range(ranks)))


@dataclass(frozen=True, eq=False)
class Pattern:
    """`lay_out` takes a rank, and the numbers of ranks, of stages on each, and of micro-batches."""

    name: str
    lay_out: Callable[[int, int, int, int], Order | list[int]]
    placement: Callable[[int, int], Sequence[int]] = _round_robin
    stages_per_rank: int | None = 1  # None for any number
    splits_backward: bool = False
    written: Schedule | None = None  # that it repeats, if it was not made from a name

    def allows(self, stages_per_rank: int) -> bool:
        return self.stages_per_rank in (None, stages_per_rank)

    @property
    def usual_stages_per_rank(self) -> int:
        return self.stages_per_rank or 2

    def check(self, *, ranks: int | None = None, stages_per_rank: int | None = None) -> None:
        if self.written and ranks not in (None, self.written.ranks):
            raise UsageError(f"The schedule {self.name} is for {self.written.ranks} ranks, not {ranks}.")
        if stages_per_rank and not self.allows(stages_per_rank):
            needed = {1: "one stage", 2: "two stages"}.get(self.usual_stages_per_rank, f"{self.stages_per_rank} stages")
            looped = ", ".join(each.name for each in PATTERNS if each.stages_per_rank is None)
            raise UsageError(
                f"The {self.name} schedule has {needed} on each rank, not {stages_per_rank}. "
                f"Change that number, or choose one of {looped}."
            )

    def order(self, rank: int, ranks: int, stages_per_rank: int, microbatches: int) -> Order:
        made = self.lay_out(rank, ranks, stages_per_rank, microbatches)
        order = made if isinstance(made, Order) else Order(made)
        return order if order.codes.count(F) == microbatches else order.first(microbatches)

    def events(self, ranks: int, stages_per_rank: int, microbatches: int) -> Events:
        check_size(ranks * stages_per_rank, microbatches)
        orders = [self.order(rank, ranks, stages_per_rank, microbatches) for rank in range(ranks)]
        schedule = Schedule.of(self.name, self.placement(ranks, stages_per_rank), orders, microbatches)
        return Events(schedule, self.splits_backward)


def pattern_of(schedule: object) -> Pattern:
    """From a name in any letter case, a `Schedule`, or the lists that make one."""
    if isinstance(schedule, Pattern):
        return schedule
    if isinstance(schedule, Schedule | list | tuple):
        return repeating(schedule if isinstance(schedule, Schedule) else Schedule(schedule))
    for known in PATTERNS:
        if known.name.replace("-", "") == str(schedule).lower().replace("-", "").replace("_", ""):
            return known
    if str(schedule).lower() == MADE:
        raise UsageError("A made schedule exists only for the stages of a plan. Give its `plan.actions` as a Schedule.")
    raise unknown_name("schedule", schedule, (each.name for each in PATTERNS), "Or give an fxcost.Schedule.")


def repeating(schedule: Schedule) -> Pattern:
    """It runs this schedule again and again for more micro-batches. One that would deadlock is refused."""
    _ = Events(schedule, schedule.splits_backward).tick
    return Pattern(
        name=schedule.name,
        lay_out=functools.partial(_in_rounds, schedule),
        placement=lambda *_: schedule.placement,
        stages_per_rank=schedule.stages_per_rank,
        splits_backward=schedule.splits_backward,
        written=schedule,
    )


def pattern_behind(schedule: Schedule) -> Pattern:
    """The named pattern that gives just this schedule, or else one that repeats it."""
    sizes = schedule.ranks, schedule.stages_per_rank, schedule.microbatches
    for known in (each for each in PATTERNS if each.name == schedule.name and each.allows(schedule.stages_per_rank)):
        made = [known.order(rank, *sizes) for rank in range(schedule.ranks)]
        if made == schedule.orders and tuple(known.placement(*sizes[:2])) == schedule.placement:
            return known
    return repeating(schedule)


def _in_rounds(schedule: Schedule, rank: int, ranks: int, stages: int, count: int) -> Order:
    codes, numbers = schedule.orders[rank]
    starts = range(0, count, schedule.microbatches)
    return Order([*codes] * len(starts), [start + number for start in starts for number in numbers] or ())


def _alternate(forwards: list[int], backwards: list[int], ahead: int) -> list[int]:
    """`ahead` forwards, then one of each in turn, then the backwards that are left."""
    order = forwards[:ahead]
    for pair in zip(forwards[ahead:], backwards, strict=False):
        order += pair
    return order + backwards[max(len(forwards) - ahead, 0) :]


def _put_off(order: list[int], lag: int) -> list[int]:
    """Split each backward, and run its weight half `lag` backwards later."""
    result: list[int] = []
    waiting: deque[int] = deque()
    for code in order:
        if code % 4 == F:
            result.append(code)
            continue
        result.append(code - B + I)
        waiting.append(code - B + W)
        if len(waiting) > lag:
            result.append(waiting.popleft())
    return [*result, *waiting]


def _breadth_first(rank: int, ranks: int, stages: int, count: int) -> list[int]:
    forwards = [4 * local + F for local in range(stages) for _ in range(count)]
    return forwards + [code + B for code in reversed(forwards)]


def _one_by_one(rank: int, ranks: int, stages: int, count: int) -> list[int]:
    return _alternate([F] * count, [B] * count, ranks - 1 - rank)


def _zb_h1(rank: int, ranks: int, stages: int, count: int) -> list[int]:
    return _put_off(_one_by_one(rank, ranks, stages, count), rank)


def _interleaved(rank: int, ranks: int, stages: int, count: int, lead: int = 2) -> list[int]:
    """Micro-batches go round in groups of about `ranks` (Narayanan et al., arXiv 2104.04473)."""
    rounds = max(1, count // ranks)
    group = -(-count // rounds)
    turns = [local for local in range(stages) for _ in range(group)] * rounds
    forwards = [4 * local + F for local in turns]
    backwards = [4 * (stages - 1 - local) + B for local in turns]
    return _alternate(forwards, backwards, (stages - 1) * group + lead * (ranks - 1 - rank))


def _interleaved_zb(rank: int, ranks: int, stages: int, count: int) -> list[int]:
    return _put_off(_interleaved(rank, ranks, stages, count, lead=1), rank)


def _zbv(rank: int, ranks: int, stages: int, count: int) -> list[int]:
    """Qi et al., arXiv 2401.10241, section 6."""
    count, rest = max(count, 2 * ranks - 1), ranks - rank
    up, down = [UP + F, UP + I, UP + W], [DOWN + I, DOWN + W]
    order = [DOWN + F] * (2 * rest - 1) + [UP + F, DOWN + F] * rank + up * rest
    fed = 2 * rest - 1 + rank
    order += [DOWN + F, *down, *up] * (count - fed) + [*down, *up] * (fed - ranks)
    return order + [DOWN + I, UP + I] * rank + down * rest + [UP + W] * rank + [DOWN + W] * rank


def _dualpipev(rank: int, ranks: int, stages: int, count: int) -> list[int]:
    """DeepSeek's DualPipe, cut in half. A forward and a backward that it overlaps run one after the other."""
    count, rest = max(count, 2 * ranks), ranks - rank - 1
    order = [DOWN + F] * (2 * rest) + [DOWN + F, UP + F] * (rank + 1) + [UP + I, UP + W, UP + F] * rest
    order += [DOWN + F, UP + B, UP + F, DOWN + B] * (count - 2 * ranks + rank + 1) + [UP + B, UP + F, DOWN + B] * rest
    draining = [UP, DOWN] * (rank + 1)
    whole, split = draining[: rank + 1], draining[rank + 1 :]
    order += [stage + B for stage in whole] + [stage + I for stage in split]
    waiting = deque(stage + W for stage in split)
    for _ in range(rest):
        order += [waiting.popleft(), DOWN + I]
        waiting.append(DOWN + W)
    return [*order, *waiting]


ONE_BY_ONE = Pattern("1f1b", _one_by_one)
INTERLEAVED = Pattern("interleaved", _interleaved, stages_per_rank=None)
WITH_SPLIT_BACKWARD = Pattern("zb-h1", _zb_h1, splits_backward=True)
# Simplest first, which is how the search settles ties.
PATTERNS = (
    ONE_BY_ONE,
    Pattern("gpipe", _breadth_first),
    WITH_SPLIT_BACKWARD,
    INTERLEAVED,
    Pattern("looped-bfs", _breadth_first, stages_per_rank=None),
    Pattern("zbv", _zbv, _there_and_back, stages_per_rank=2, splits_backward=True),
    Pattern("interleaved-zb", _interleaved_zb, stages_per_rank=None, splits_backward=True),
    Pattern("dualpipev", _dualpipev, _there_and_back, stages_per_rank=2, splits_backward=True),
)


def plainest(stages_per_rank: int) -> Pattern:
    return ONE_BY_ONE if ONE_BY_ONE.allows(stages_per_rank) else INTERLEAVED
