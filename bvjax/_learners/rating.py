"""A factor's levels under credibility, as an actuary tables them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from bvjax._host.tables import Table, Tabular, amount

ERRORS_IN_95_PERCENT = 1.959964
_MOST_LEVELS_SHOWN = 500
_MOST_LEVELS_READ = 20_000
_NEGLIGIBLE_Z = 1e-4


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rating(Tabular):
    """For each level, in the `unit` of a relativity, an effect on the link scale or a premium.

    Attributes:
        own: what its experience alone would give.
        estimate, low, high: what credibility gives, with a 95% interval.
        complement: what a level with no experience gets.
    """

    name: str
    levels: Sequence[Hashable]
    weight: np.ndarray
    z: np.ndarray
    own: np.ndarray
    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    complement: float
    unit: str

    @classmethod
    def of(
        cls, name: str, levels: Sequence[Hashable], unit: str, *, complement: Any, **figures: Any
    ) -> Rating:
        """From `weight`, `z`, `own`, `estimate` and `error`, with logarithms for relativities."""
        weight, z, own, estimate, error = (
            np.asarray(figures[key], float) for key in ("weight", "z", "own", "estimate", "error")
        )
        reach, convert = (
            ERRORS_IN_95_PERCENT * error,
            np.exp if unit == "relativity" else np.asarray,
        )
        values = np.where(weight > 0, own, np.nan), estimate, estimate - reach, estimate + reach
        own, estimate, low, high = map(convert, values)
        return cls(
            name, levels, weight, z, own, estimate, low, high, float(convert(complement)), unit
        )

    @property
    def labels(self) -> list[str]:
        return [":".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in self.levels]

    def table(self) -> Table:
        shown, labels = (
            np.sort(np.argsort(-self.z, kind="stable")[:_MOST_LEVELS_SHOWN]),
            self.labels,
        )
        figures = np.array([self.own, self.estimate, self.low, self.high]).T
        rows = [
            [labels[i], amount(self.weight[i]), f"{self.z[i]:.3f}", *map(amount, figures[i])]
            for i in shown
        ]
        header = ["level", "weight", "Z", "own experience", self.unit, "95% from", "to"]
        notes = []
        if len(labels) > len(shown):
            notes.append(f"These are the {len(shown)} most credible of {len(labels):,} levels.")
        if self.z.max() <= _NEGLIGIBLE_Z:
            notes.append("No level gets any credibility. That does not show that they are alike.")
        return Table(self.name, header, rows, notes)


def between_variance(own: np.ndarray, variance: np.ndarray) -> float:
    """That of the true levels, given each one's `own` experience and its sampling `variance`.

    It is a posterior median, under a wide half-Cauchy prior. So it stays positive where the usual
    estimate is 0, which would pass for certainty that the levels are alike.
    """
    known = np.flatnonzero(np.isfinite(own) & (variance > 0) & np.isfinite(variance))
    if not len(known):
        return 0.0
    own, variance = (
        each[known[:: len(known) // _MOST_LEVELS_READ + 1]] for each in (own, variance)
    )
    spread = np.average((own - np.average(own, weights=1 / variance)) ** 2, weights=1 / variance)
    ratios = np.geomspace(1e-6, 1e4, 400)
    between = ratios * (spread + 1 / np.mean(1 / variance))
    precision = 1 / (between[:, None] + variance)
    mean = precision @ own / precision.sum(axis=1)
    squares = np.sum(precision * (own - mean[:, None]) ** 2, axis=1)
    log_likelihood = (np.log(precision).sum(axis=1) - np.log(precision.sum(axis=1)) - squares) / 2
    mass = np.cumsum(np.exp(log_likelihood - log_likelihood.max()) * np.sqrt(ratios) / (1 + ratios))
    return float(between[np.searchsorted(mass, mass[-1] / 2)])


def overshrinking(z: np.ndarray, variance: np.ndarray, between: float) -> np.ndarray:
    """The squared bias that is left out by taking `z` to be right, if the levels differ by more."""
    implied = z * np.where(z > 0, variance, 0)
    return np.maximum((1 - z) * ((1 - z) * between - implied), 0)
