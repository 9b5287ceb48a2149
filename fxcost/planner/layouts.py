"""The best layouts under the user's choices, or an error that says why there is none and what would help."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fxcost.errors import PlanError
from fxcost.planner.chain import Chain
from fxcost.planner.choices import Choices
from fxcost.planner.events import check_size
from fxcost.planner.fitting import Layout
from fxcost.planner.schedules import LOOPED, V_SHAPED, allows
from fxcost.planner.search import BatchSharing, Request, SearchResult, search
from fxcost.records.limits import MAX_RANKS
from fxcost.records.units import format_bytes


class Cuttable(Protocol):
    """A model at one size of micro-batch."""

    chain: Chain
    name: str

    def positions(self, names: Sequence[str]) -> list[int]:
        """The cuts before these modules or ops."""


def best_layouts(
    choices: Choices,
    shapes: Sequence[BatchSharing],
    deeper: Callable[[int], Sequence[BatchSharing]],
    costed: Callable[[int], Cuttable | None],
    **options: Any,
) -> list[Layout]:
    """The best first, or a `PlanError`. `deeper` gives the shapes for another number of ranks."""
    cuttables: dict[Chain, Cuttable] = {}
    fewest = min(shapes, key=lambda shape: len(shape.cluster.kinds) * shape.microbatches)
    per_rank = choices.stages_per_rank or (2 if choices.schedule in V_SHAPED + LOOPED else 1)
    check_size(len(fewest.cluster.kinds) * per_rank, fewest.microbatches)

    def chain(size: int) -> Chain | None:
        if (found := costed(size)) is None:
            return None
        cuttables[found.chain] = found
        return found.chain

    def run(choices: Choices, shapes: Sequence[BatchSharing], **options: Any) -> SearchResult:
        names = choices.split
        split = names if isinstance(names, str) else lambda chain: cuttables[chain].positions(names)
        return search(
            Request(shapes, chain, choices.schedule, choices.stages_per_rank, split, choices.recompute, **options)
        )

    result = run(choices, shapes, **options)
    if result.layouts:
        return result.layouts
    ranks = max(len(shape.cluster.kinds) for shape in shapes)
    if result.nearest is None:
        raise _uncuttable(choices, len(fewest.cluster.kinds), per_rank, next(iter(cuttables.values()), None))
    relaxed = choices._replace(split="auto", schedule=choices.schedule or ("1f1b" if per_rank == 1 else "interleaved"))
    most = min((len(result.nearest.pricing.chain.valid) + 1) // per_rank, MAX_RANKS)
    enough = _fewest(lambda count: bool(run(relaxed, deeper(count), any_will_do=True).layouts), ranks, most)
    raise _too_large(result.nearest, choices, enough)


def _fewest(fits: Callable[[int], bool], low: int, most: int) -> int | None:
    """The fewest ranks above `low` that fit, by doubling and then halving."""
    high = low
    while True:
        if high >= most:
            return None
        low, high = high, min(2 * high, most)
        if fits(high):
            break
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _too_large(nearest: Layout, choices: Choices, enough: int | None) -> PlanError:
    limits = nearest.pricing.cluster.limits
    rank = int(np.argmax(np.subtract(nearest.peaks, limits)))
    remedies = ["a higher memory_limit", "shorter inputs", "a lighter optimizer or dtype"]
    if choices.recompute == "none":
        remedies.append("recomputation")
    if choices.microbatches:
        remedies.append("more micro-batches")
    ranks = f"The fewest that would fit is {enough} ranks. Or try" if enough else "No number of ranks would fit. Try"
    return PlanError(
        f"No plan fits in memory. In the nearest, rank {rank} of {len(limits)} "
        f"needs {format_bytes(nearest.peaks[rank])} and has {format_bytes(limits[rank])}: "
        f"{format_bytes(nearest.shortfall)} short. {ranks} {', '.join(remedies)}."
    )


def _uncuttable(choices: Choices, ranks: int, per_rank: int, costed: Cuttable | None) -> PlanError:
    stages, split = ranks * per_rank, choices.split
    if costed is None:
        return PlanError("The model takes no micro-batch of these inputs. Check batch_dims.")
    if not isinstance(split, str):
        given = len(costed.positions(split)) + 1
        fixed = choices.stages_per_rank or (choices.schedule and not allows(choices.schedule, 3))
        needed = f"{stages} stages" if fixed else f"a multiple of {ranks} stages"
        return PlanError(f"split makes {given} stages, and {ranks} ranks need {needed}. Name more or fewer modules.")
    if split == "auto":
        most = len(costed.chain.valid) + 1
        return PlanError(
            f"The graph can be cut into at most {most} stages, and {ranks} ranks need {stages}. Use fewer ranks."
        )
    return PlanError(
        f"split={split!r} cannot make {stages} stages of {costed.name}, which has {len(costed.chain.blocks)} "
        "repeated blocks. Use fewer ranks, or split='auto'."
    )
