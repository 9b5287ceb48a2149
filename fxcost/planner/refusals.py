"""Why a search has found no plan, and what would help."""

from collections.abc import Callable, Sequence

import numpy as np

from fxcost.errors import DoesNotFit, PlanError
from fxcost.planner.choices import Choices
from fxcost.planner.events import check_size
from fxcost.planner.fitting import Candidate
from fxcost.planner.forms import Forms
from fxcost.planner.patterns import plainest
from fxcost.planner.search import Search
from fxcost.planner.trials import BatchSharing
from fxcost.records.limits import MAX_RANKS
from fxcost.records.units import format_bytes


def last_resort(search: Search, remedy: Callable[[Candidate], str]) -> Candidate:
    """For a search that expects nothing to fit: the nearest, if it fits after all. Else `remedy` says what would."""
    question = search.question
    simplest = _simplest(question.shapes)
    ranks = len(simplest.cluster.kinds)
    check_size(ranks * _stages_per_rank(question.choices), simplest.microbatches)
    if (nearest := search.nearest()) is None:
        raise _uncuttable(question.forms, question.choices, ranks)
    if nearest.shortfall > 0:
        raise _too_large(nearest, question.choices, remedy(nearest))
    return search.best(within=nearest.step_time, settled=True) or nearest  # the way to it has passed other cuts


def _simplest(shapes: Sequence[BatchSharing]) -> BatchSharing:
    return min(shapes, key=lambda shape: len(shape.cluster.kinds) * shape.microbatches)


def _stages_per_rank(choices: Choices) -> int:
    """The fewest that the choices allow."""
    return choices.stages_per_rank or (choices.schedule.usual_stages_per_rank if choices.schedule else 1)


def more_ranks(
    forms: Forms, choices: Choices, nearest: Candidate, deeper: Callable[[int], Sequence[BatchSharing]]
) -> str:
    """How deep a pipeline would fit, as a sentence. `deeper` gives the shapes for a number of ranks."""
    per_rank = _stages_per_rank(choices)
    named = choices.schedule if choices.schedule and not choices.schedule.written else plainest(per_rank)
    relaxed = choices._replace(split="auto", schedule=named)
    most = min((len(nearest.pricing.chain.valid) + 1) // per_rank, MAX_RANKS)

    def fits(ranks: int) -> bool:
        return Search(forms, relaxed, deeper(ranks)).fits()

    enough = _fewest(fits, nearest.pricing.events.ranks, most)
    return f"The fewest that would fit is {enough} ranks." if enough else "No number of ranks would fit."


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


def _too_large(nearest: Candidate, choices: Choices, remedy: str) -> PlanError:
    limits, (needed, room) = nearest.pricing.cluster.limits, nearest.host
    if needed > room:
        return DoesNotFit(
            f"No plan fits in memory. In the nearest, what is offloaded takes {format_bytes(needed)} of a host that "
            f"has {format_bytes(room)}: {format_bytes(needed - room)} short. If yours has more, say so, as in "
            f"'h100:host_memory=2TB'. {remedy} Or try a lighter optimizer or dtype."
        )
    rank = int(np.argmax(np.subtract(nearest.peaks, limits)))
    remedies = ["a higher memory_limit", "shorter inputs", "a lighter optimizer or dtype"]
    if choices.recompute == "none":
        remedies.append("recomputation")
    if choices.microbatches:
        remedies.append("more micro-batches")
    if room:
        remedy = f"Its host has {format_bytes(room)} for what is offloaded. {remedy}"
    return DoesNotFit(
        f"No plan fits in memory. In the nearest, rank {rank} of {len(limits)} "
        f"needs {format_bytes(nearest.peaks[rank])} and has {format_bytes(limits[rank])}: "
        f"{format_bytes(nearest.shortfall)} short. {remedy} Or try {', '.join(remedies)}."
    )


def _uncuttable(forms: Forms, choices: Choices, ranks: int) -> PlanError:
    stages, split = ranks * _stages_per_rank(choices), choices.split
    costed = next((forms.costed(form) for form, model in forms.known.items() if model), None)
    if costed is None:
        return PlanError("The model takes no micro-batch of these inputs. Check batch_dims.")
    if not isinstance(split, str):
        given = len(costed.positions(split)) + 1
        fixed = choices.stages_per_rank or (choices.schedule and choices.schedule.stages_per_rank)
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
