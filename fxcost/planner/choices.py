"""What a user can pin, checked once for `plan`, the passes and the command line."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fxcost.errors import UsageError, unknown_name
from fxcost.planner.schedules import check_stages_per_rank, schedule_name
from fxcost.records.limits import MAX_MICROBATCHES, MAX_RANKS, whole_number
from fxcost.records.units import parse_bytes

SPLITS = ("auto", "whole-blocks", "blocks", "params")
RECOMPUTES = ("auto", "none", "full")


class Choices(NamedTuple):
    """None leaves a choice to the search."""

    microbatches: int | None
    schedule: str | None
    stages_per_rank: int | None
    split: str | tuple[str, ...]
    recompute: str
    memory_limit: int | None

    @classmethod
    def checked(
        cls, microbatches: Any, schedule: Any, stages_per_rank: Any, split: Any, recompute: Any, memory_limit: Any
    ) -> "Choices":
        name = None if is_auto(schedule) else schedule_name(schedule)
        count = None if is_auto(stages_per_rank) else whole_number("stages_per_rank", stages_per_rank, MAX_RANKS)
        if name and count:
            check_stages_per_rank(name, count)
        if isinstance(split, str):
            split = one_of("split", split, SPLITS, "Or give a list of the modules at which stages start.")
        elif isinstance(split, Sequence) and all(isinstance(each, str) for each in split):
            split = tuple(split)
        else:
            raise UsageError(f"split is {split!r}. Give one of {', '.join(SPLITS)}, or a list of module names.")
        if recompute is None or isinstance(recompute, bool):
            recompute = "full" if recompute else "none"
        return cls(
            None if is_auto(microbatches) else whole_number("microbatches", microbatches, MAX_MICROBATCHES),
            name,
            count,
            split,
            one_of("recompute", recompute, RECOMPUTES),
            None if memory_limit is None else max(parse_bytes("memory_limit", memory_limit), 1),
        )


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def one_of(kind: str, given: Any, known: Sequence[str], remedy: str = "") -> str:
    word = str(given).strip().lower().replace("_", "-")
    if word not in known:
        raise unknown_name(kind, given, known, remedy)
    return word
