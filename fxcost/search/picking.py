"""The layout that an expert would pick: one with more moving parts must win by more than the comparison can be off."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fxcost.costs.time.error import SHARDED, comparison_error, traits_of
from fxcost.hardware.device import Device
from fxcost.planner.fitting import Candidate
from fxcost.planner.search import Among, Search
from fxcost.records.layout import Layout
from fxcost.records.mesh import PIPELINE

Parts = frozenset[str]


class Pick(NamedTuple):
    chosen: Candidate
    fastest: Candidate  # which may be the same


@functools.lru_cache(maxsize=4096)
def parts_of(layout: Layout) -> Parts:
    return traits_of(layout, fused=False)


def simplicity(parts: Parts) -> tuple[bool, int, bool]:
    """The simplest sorts first. Sharding changes the least about a run, and a pipeline the most."""
    return PIPELINE in parts, len(parts - {SHARDED}), SHARDED in parts


def pick(search: Search, device: Device) -> Pick | None:
    """None where nothing is expected to fit."""
    kinds = _kinds(search)
    settled: set[Parts] = set()

    def best(parts: Parts, within: float = math.inf, exactly: bool = False) -> Candidate | None:
        return search.best(_with(parts), within, exactly)

    # A large model's candidates are compared by estimates. Settling the pick may change its time, and so the pick.
    while fastest := search.best():
        most, time = _parts(fastest), fastest.step_time
        simpler = (parts for parts in kinds if simplicity(parts) < simplicity(most))
        parts = next((each for each in simpler if best(each, time * (1 + comparison_error(device, each, most)))), most)
        chosen = best(parts, exactly=True)
        if chosen and parts in settled:
            return Pick(chosen, chosen if parts == most else fastest)
        settled.add(parts)
    return None


def simplest_if_unbeaten(search: Search, device: Device) -> Candidate | None:
    """What `pick` would choose, if that is the simplest kind that fits. To show it, no other need be fully searched."""
    kinds = _kinds(search)

    def is_beaten(candidate: Candidate, other: Parts) -> bool:
        own = _parts(candidate)
        error = comparison_error(device, own, other) if simplicity(own) < simplicity(other) else 0.0
        return search.best(_with(other), candidate.step_time / (1 + error)) is not None

    for at, parts in enumerate(kinds):
        for settled in (False, True):
            found = search.best(_with(parts), settled=settled)
            if found and any(is_beaten(found, other) for other in kinds[at + 1 :]):
                return None
        if found:
            return found
    return None


def fastest_within(search: Search, within: Callable[[Parts], float]) -> Candidate | None:
    """Of the candidates that take less than `within` allows their kind. It is settled."""
    found: Candidate | None = None
    for parts in _kinds(search):
        limit = min(within(parts), found.step_time if found else math.inf)
        found = search.best(_with(parts), limit, settled=True) or found
    return found


def reason_for(search: Search, chosen: Candidate, others: Sequence[Candidate], device: Device) -> str:
    """Why this layout, as a sentence. There is none where the user has left no choice."""
    kinds, own = _kinds(search), _parts(chosen)
    fitting = (each for each in others if each.shortfall <= 0)
    faster = [each for each in fitting if each.step_time < chosen.step_time and _parts(each) != own]
    if fastest := min(faster, key=lambda each: each.step_time, default=None):
        gain, error = chosen.step_time / fastest.step_time - 1, comparison_error(device, own, _parts(fastest))
        return (
            f"This layout is chosen over the fastest ({fastest.pricing.cluster.layout}), whose predicted gain of "
            f"{gain:.1%} is inside the {error:.0%} error of that comparison."
        )
    if own != kinds[0]:
        return "This layout is the fastest, and no simpler one that fits comes within the error of the comparison."
    return "This layout is both the simplest and the fastest." if kinds[1:] else ""


def _kinds(search: Search) -> list[Parts]:
    return sorted(dict.fromkeys(parts_of(shape.cluster.layout) for shape in search.question.shapes), key=simplicity)


def _with(parts: Parts) -> Among:
    return lambda layout: parts_of(layout) == parts


def _parts(candidate: Candidate) -> Parts:
    return parts_of(candidate.pricing.cluster.layout)
