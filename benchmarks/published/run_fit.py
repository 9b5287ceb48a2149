"""What only whole runs on several GPUs show: overlap, the host's time for a checkpoint, and some cards' lasting speed.

These are fitted after the factors of ops, from the priors again, so that a run that is left out has no part in them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.published.fitting import PRIOR, Factors
from benchmarks.published.left_out import FOLDS, dealt
from benchmarks.published.run_times import Timed
from benchmarks.published.runs import Run
from fxcost.costs.time.error import step_kind
from fxcost.costs.time.fit import Sample, Samples
from fxcost.costs.time.load import Load
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.datasheets import DATASHEETS
from fxcost.hardware.device import Device, factors_of
from fxcost.hardware.factors import FACTORS, fitted

_GENERAL, _OF_A_CARD = ("checkpoint", "contention"), ("sustained",)
_CARDS = ("a100-40gb", "b200")  # of which no step on one GPU is published, to fit their lasting speed to
_PULL, _HELD = 0.05, 1e9
_ROUNDS = 2  # of the general factors and the cards' in turn
# Of a step. The published runs have slower attention kernels than any of torch's, whose cost is no part of a card's.
_MOST_ATTENTION = 0.12


class RunFit(NamedTuple):
    general: Factors
    cards: dict[str, Factors]  # by the name under which `fitted.json` has a card's power limit

    def factors(self, device: Device) -> Factors:
        return {**factors_of(device), **self.general, **self.cards.get(_card_of(device), {})}


class Outcome(NamedTuple):
    """A run's predicted seconds."""

    run: Run
    fold: int
    kind: str  # of step
    left_out: float  # without its family of models
    unseen: float  # and with the factors of GPUs in general
    shipped: float


def _card_of(device: Device) -> str:
    sheet = DATASHEETS[device.hardware]
    return sheet.throttles_like or sheet.chip


def fit(timed: Sequence[Timed]) -> RunFit:
    """However many a table has on one card, they weigh no more than ten runs together."""
    usable = [each for each in timed if _can_be_fitted(each)]
    sources = [(each.run.table, each.run.device.name) for each in usable]
    usable = [
        each._replace(step=each.step._replace(weight=min(10 / sources.count(source), 1)))
        for each, source in zip(usable, sources, strict=True)
    ]
    found = RunFit(
        {name: PRIOR[name] for name in _GENERAL}, {card: {name: PRIOR[name] for name in _OF_A_CARD} for card in _CARDS}
    )
    for _ in range(_ROUNDS):
        for card in _CARDS:
            own = [each for each in usable if _card_of(each.run.device) == card]
            found.cards[card].update(_fitted(own, found, _OF_A_CARD))
        found.general.update(_fitted(usable, found, _GENERAL))
    return found


def outcomes(timed: Sequence[Timed]) -> list[Outcome]:
    """For the runs that the factors of ops were not fitted to."""
    fold_of = dealt(sorted({(each.run.table, each.run.family) for each in timed}))
    fits = [fit([each for each in timed if fold_of[each.run.family] != fold]) for fold in range(FOLDS)]
    found = []
    for each in (each for each in timed if not each.run.fits_ops):
        device, fold, step = each.run.device, fold_of[each.run.family], Samples([each.step], "cuda")
        own = fits[fold].factors(device)
        choices = own, fitted()["kinds"]["cuda"] | fits[fold].general, factors_of(device)
        found.append(Outcome(each.run, fold, step_kind(each.seconds_by_family), *(step.predict(f)[0] for f in choices)))
    return found


def _can_be_fitted(timed: Timed) -> bool:
    seconds, device = timed.seconds_by_family, timed.run.device
    is_listed = device.bandwidth == resolve_device(device.hardware).bandwidth
    return (
        is_listed and not timed.run.spread and seconds.get("attention", 0.0) < _MOST_ATTENTION * sum(seconds.values())
    )


def _fitted(timed: Sequence[Timed], so_far: RunFit, names: Sequence[str]) -> Factors:
    """The cards differ in their other factors, so those are multiplied into each run's loads."""
    if not timed:
        return {}
    samples = [_at_unit_factors(each, so_far.factors(each.run.device), names) for each in timed]
    prior = dict.fromkeys(FACTORS, 1.0) | {name: PRIOR[name] for name in names}
    found = Samples(samples, "cuda").fit(prior, dict.fromkeys(FACTORS, _HELD) | dict.fromkeys(names, _PULL))
    return {name: found[name] for name in names}


def _at_unit_factors(timed: Timed, factors: Mapping[str, float], free: Sequence[str]) -> Sample:
    def scaled(terms: Mapping[str, float]) -> dict[str, float]:
        return {name: amount * (1.0 if name in free else factors[name]) for name, amount in terms.items()}

    def at_unit(load: Load) -> Load:
        parts = {part: scaled(getattr(load, part)) for part in ("arithmetic", "memory", "serial", "host")}
        return load._replace(**parts, kernels=load.kernels * factors["latency"])

    loads = [(at_unit(load), count) for load, count in timed.step.loads]
    return timed.step._replace(loads=loads)
