"""The errors that plans carry, from the runs' predictions when left out, and how well those rank layouts."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.published.run_fit import Outcome
from fxcost.costs.time.error import FITTED, UNSEEN, comparison_error
from fxcost.hardware.datasheets import DATASHEETS
from fxcost.search.picking import simplicity

_PREDICTED: dict[str, Callable[[Outcome], float]] = {
    FITTED: lambda each: each.left_out,
    UNSEEN: lambda each: each.unseen,
}
_FEWEST = 10  # runs or pairs, from which an error is stated
_FEWEST_IN_A_TABLE = 4
_OWN_KINDS = ("launch", "attention")  # of step, which err for reasons that have nothing to do with their layouts
_CONTENDERS = 1.25  # times the best step of a job. No choice is hard between slower layouts


def errors_of(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The part "runs" of `fitted.json`."""
    kinds: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    plain = [each for each in outcomes if not each.run.spread]
    for (kind, chip), own in _groups(plain, lambda each: [(each.kind, _chip(each))]).items():
        kinds[kind][chip] = _errors(own, FITTED)
    if long := [each for each in plain if each.kind == "attention"]:  # no run on one GPU is of this kind
        kinds["attention"][UNSEEN] = _errors(long, UNSEEN)
    by_trait = _groups([each for each in plain if each.kind not in _OWN_KINDS], lambda each: each.run.traits)
    by_trait |= _groups(outcomes, lambda each: each.run.spread, _FEWEST_IN_A_TABLE)
    return {
        "kinds": dict(kinds),
        "traits": {basis: {trait: _errors(own, basis) for trait, own in by_trait.items()} for basis in _PREDICTED},
        "comparisons": {basis: _comparisons(outcomes, basis) for basis in _PREDICTED},
    }


def contests(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    """The layouts of each job that has several."""
    jobs = _groups(outcomes, lambda each: [(each.run.table, each.run.contest)] * bool(each.run.contest), fewest=2)
    return list(jobs.values())


def pick(contest: Sequence[Outcome]) -> Outcome:
    """As `plan` does: the simplest that comes within the error of its comparison with the fastest."""
    fastest = min(contest, key=lambda each: each.left_out)
    ranked = sorted(contest, key=lambda each: (simplicity(each.run.traits), each.left_out))
    errors = (comparison_error(each.run.device, each.run.traits, fastest.run.traits) for each in ranked)
    return next(
        each for each, error in zip(ranked, errors, strict=True) if each.left_out <= fastest.left_out * (1 + error)
    )


def _errors(outcomes: Sequence[Outcome], basis: str) -> list[float]:
    """The median and the 90th percentile.

    Software differs most between tables. So each counts once for the former, and the latter is that of the worst,
    however few its runs.
    """
    tables = _groups(outcomes, lambda each: [each.run.table], fewest=1).values()
    misses = [[abs(_PREDICTED[basis](each) / each.run.seconds - 1) for each in own] for own in tables]
    medians = [np.median(own) for own in misses if len(own) >= _FEWEST_IN_A_TABLE] or np.concatenate(misses)
    return np.round([np.median(medians), max(np.quantile(own, 0.9) for own in misses)], 3).tolist()


def _comparisons(outcomes: Sequence[Outcome], basis: str) -> dict[str, float]:
    """Roots of mean squares. Each model counts once, whatever the number of its jobs."""
    misses = collections.defaultdict(lambda: collections.defaultdict(list))
    for contest in contests(outcomes):
        best, model = min(each.run.seconds for each in contest), contest[0].run.contest[0]
        for pair in itertools.combinations([each for each in contest if each.run.seconds <= _CONTENDERS * best], 2):
            if len(differing := pair[0].run.traits ^ pair[1].run.traits) == 1:
                one, other = (_PREDICTED[basis](each) / each.run.seconds for each in pair)
                misses[min(differing)][model].append(np.log(one / other) ** 2)
    return {
        trait: round(float(np.sqrt(np.mean([np.mean(own) for own in by_model.values()]))), 3)
        for trait, by_model in sorted(misses.items())
        if sum(map(len, by_model.values())) >= _FEWEST
    }


def _groups(
    outcomes: Sequence[Outcome], keys: Callable[[Outcome], Iterable[Any]], fewest: int = _FEWEST
) -> dict[Any, list[Outcome]]:
    groups = collections.defaultdict(list)
    for each in outcomes:
        for key in keys(each):
            groups[key].append(each)
    return {key: groups[key] for key in sorted(groups) if len(groups[key]) >= fewest}


def _chip(outcome: Outcome) -> str:
    return DATASHEETS[outcome.run.device.hardware].chip
