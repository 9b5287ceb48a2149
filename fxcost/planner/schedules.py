"""Schedules as data: for each rank, the order of its actions. This list is simulated, and this list runs.

An action is a code, 4 × (which of the rank's stages) + kind. Each stage takes its micro-batches in
turn, so their numbers need not be written. Every schedule works for any number of micro-batches:
one that needs more is laid out for more, and the surplus is dropped.
"""

from collections import deque
from collections.abc import Callable

from fxcost.errors import UsageError, unknown_name
from fxcost.records.plan import SCHEDULES, spell

F, B, I, W = range(4)  # noqa: E741  (the field's own letters, in the order of ACTION_KINDS)
DOWN, UP = 0, 4  # the two stages of a rank in a V

LOOPED = ("interleaved", "looped-bfs", "interleaved-zb")
V_SHAPED = ("zbv", "dualpipev")
SPLIT_BACKWARD = ("zb-h1", "interleaved-zb", "zbv", "dualpipev")


def schedule_name(name: object) -> str:
    """The schedule that `name` spells, in any letter case."""
    for known in SCHEDULES:
        if isinstance(name, str) and known.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return known
    raise unknown_name("schedule", name, SCHEDULES)


def allows(name: str, stages_per_rank: int) -> bool:
    return name in LOOPED or stages_per_rank == (2 if name in V_SHAPED else 1)


def check_stages_per_rank(name: str, stages_per_rank: int) -> None:
    if not allows(name, stages_per_rank):
        needed = "two stages" if name in V_SHAPED else "one stage"
        raise UsageError(
            f"The {name} schedule has {needed} on each rank, not {stages_per_rank}. "
            f"Change that number, or choose one of {', '.join(LOOPED)}."
        )


def placement(name: str, ranks: int, stages_per_rank: int) -> tuple[int, ...]:
    """The rank of each stage."""
    if name in V_SHAPED:
        return (*range(ranks), *reversed(range(ranks)))
    return tuple(range(ranks)) * stages_per_rank


def order_of(name: str, rank: int, ranks: int, stages_per_rank: int, microbatches: int) -> list[int]:
    order = _ORDERS[name](rank, ranks, stages_per_rank, microbatches)
    if sum(code == F for code in order) == microbatches:
        return order
    return [code for code, (_, _, index) in zip(order, spell(order), strict=True) if index < microbatches]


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


_ORDERS: dict[str, Callable[[int, int, int, int], list[int]]] = {
    "gpipe": _breadth_first,
    "1f1b": _one_by_one,
    "interleaved": _interleaved,
    "looped-bfs": _breadth_first,
    "zb-h1": _zb_h1,
    "interleaved-zb": _interleaved_zb,
    "zbv": _zbv,
    "dualpipev": _dualpipev,
}
