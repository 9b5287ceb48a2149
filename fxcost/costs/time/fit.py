"""Fitting the time model's factors to measured times, for published data and for `calibrate` alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fxcost.costs.time.load import Load, combine
from fxcost.hardware.factors import FACTORS

_COLUMNS = {name: column for column, name in enumerate(FACTORS)}
_OUTLIER = 0.05  # errors beyond this share count by their size, not its square
_ROUNDS = 40


class Sample(NamedTuple):
    """One measured time, of an op or of a whole step: each distinct load with its number of calls."""

    loads: Sequence[tuple[Load, int]]
    seconds: float
    weight: float = 1.0


class Samples:
    """Samples as arrays, on devices of one kind."""

    def __init__(self, samples: Sequence[Sample], kind: str) -> None:
        self.kind = kind
        self.seconds = np.array([sample.seconds for sample in samples])
        self.weights = np.array([sample.weight for sample in samples])
        calls: list[int] = []
        entries, owners = [], []
        for owner, sample in enumerate(samples):
            for load, count in sample.loads:
                parts = (
                    load.arithmetic,
                    load.memory,
                    load.serial,
                    {"latency": load.kernels},
                    {"launch": load.launches},
                )
                entries += [
                    (len(calls), part, _COLUMNS[name], amount)
                    for part, terms in enumerate(parts)
                    for name, amount in terms.items()
                    if amount
                ]
                calls.append(count)
                owners.append(owner)
        table = np.array(entries).T
        self._load, self._part, self._column = table[:3].astype(np.int64)
        self._amount, self._calls, self._owner = table[3], np.array(calls), np.array(owners)

    def predict(self, factors: Mapping[str, float]) -> np.ndarray:
        return self._evaluate(np.array([factors[name] for name in FACTORS]))[0]

    def fit(
        self,
        prior: Mapping[str, float],
        pull: float,
        chosen: np.ndarray | None = None,
        floors: Mapping[str, float] | None = None,
    ) -> dict[str, float]:
        """The factors with the least error in log time on the `chosen` samples, by Gauss-Newton steps.

        `pull` draws each factor toward `prior`, so that one of which the samples say little stays there.
        None goes below its entry in `floors`.
        """
        start = np.array([prior[name] for name in FACTORS])
        weights = self.weights * (1 if chosen is None else chosen)
        shift, identity = np.zeros(len(start)), np.eye(len(start))
        lowest = np.array([np.log(floors[n] / prior[n]) if floors and n in floors else -np.inf for n in FACTORS])
        for _ in range(_ROUNDS):
            predicted, slopes = self._evaluate(start * np.exp(shift))
            errors = np.log(predicted / self.seconds)
            weighted = slopes.T * (weights / np.maximum(np.abs(errors), _OUTLIER))
            gradient = weighted @ errors + pull * shift
            free = (shift > lowest) | (gradient < 0)
            step = np.linalg.solve((weighted @ slopes) * np.outer(free, free) + pull * identity, gradient * free)
            shift = np.maximum(shift - np.clip(step, -0.5, 0.5), lowest)
            if np.abs(step).max() < 2e-3:
                break
        return {name: float(f"{value:.3g}") for name, value in zip(FACTORS, start * np.exp(shift), strict=True)}

    def _evaluate(self, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's time, and the slope of its logarithm in that of each factor."""
        loads, samples = len(self._calls), len(self.seconds)
        terms = self._amount * factors[self._column]
        parts = np.bincount(self._part * loads + self._load, terms, 5 * loads).reshape(5, loads)
        times = combine(self.kind, *parts)
        nudge = times * 1e-5 + 1e-18
        by_part = np.array([(combine(self.kind, *(parts + nudge * one[:, None])) - times) / nudge for one in np.eye(5)])
        effects = terms * by_part[self._part, self._load] * self._calls[self._load]
        cells = self._owner[self._load] * len(factors) + self._column
        slopes = np.bincount(cells, effects, samples * len(factors)).reshape(samples, -1)
        totals = np.bincount(self._owner, times * self._calls, samples)
        return totals, slopes / totals[:, None]
