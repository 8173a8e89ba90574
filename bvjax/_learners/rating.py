"""A factor's levels under credibility, as an actuary tables them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from bvjax._host.tables import Table, Tabular, amount

ERRORS_IN_95_PERCENT = 1.959964
_MOST_LEVELS_SHOWN = 500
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
    levels: Sequence[Any]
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
        cls, name: str, levels: Sequence[Any], unit: str, *, complement: Any, **figures: Any
    ) -> "Rating":
        """From `weight`, `z`, `own`, `estimate` and `error`, with logarithms for relativities."""
        weight, z, own, estimate, error = (
            np.asarray(figures[key], float) for key in ("weight", "z", "own", "estimate", "error")
        )
        # At an infinite k an interval has no width, which would pass for certainty.
        error = error if z.max() > _NEGLIGIBLE_Z else error * np.nan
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
