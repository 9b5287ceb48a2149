"""Making all ranks succeed or fail together, so that none waits for a message that will not come."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fxcost.errors import PlanError

Found = TypeVar("Found")


def together(
    work: Callable[[], Found],
    device: torch.device,
    facts: Callable[[Found], dict[str, Any]] = lambda found: {},
    group: dist.ProcessGroup | None = None,
) -> Found:
    """Return `work()`, which must send no messages. If it raises on any rank, this raises on every rank.

    `facts` takes its result, and gives what must be equal on all ranks, each under the words for the error if it is
    not: `{"got different data.": sample}` leads to "Ranks 0 and 1 got different data."
    """
    failure: Exception | None = None
    try:
        found = work()
        digests = {message: _digest(fact) for message, fact in facts(found).items()}
    except Exception as error:
        failure, digests = error, {}
    mine = _digest(list(digests.values()))
    extremes = torch.tensor([mine, -mine, failure is not None], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    highest, lowest, failed = extremes.tolist()
    if not failed and highest == -lowest:
        return found

    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    reports: list[Any] = [None] * len(ranks)
    dist.all_gather_object(reports, (failure and f"{type(failure).__name__}: {failure}", digests), group)
    if failure:
        raise failure
    for rank, (problem, _) in zip(ranks, reports, strict=True):
        if problem:
            raise PlanError(f"Rank {rank} stopped with {problem}")
    first = reports[0][1]
    rank, theirs = next((rank, theirs) for rank, (_, theirs) in zip(ranks, reports, strict=True) if theirs != first)
    message = next((message for message in first if theirs.get(message) != first[message]), "made different calls.")
    raise PlanError(f"Ranks {ranks[0]} and {rank} {message}")


def _digest(fact: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(fact).encode(), digest_size=7).digest())
