"""A term's levels or values, as an actuary tables them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bvjax._host import extras
from bvjax._host.tables import Table, Tabular, amount

if TYPE_CHECKING:
    import pandas as pd

ERRORS_IN_95_PERCENT = 1.959964
_MOST_LEVELS_SHOWN = 500
_NEGLIGIBLE_Z = 1e-4


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rating(Tabular):
    """For each level, in the `unit` of a relativity, an effect on the link scale or a premium.

    Attributes:
        z, own: its credibility, and what its experience alone would give; `None` without `cred`.
        estimate, low, high: what the model gives, with a 95% interval.
        complement: what the base gets, or a level with no experience.
        is_curve: whether the levels are the values of a number.
        parts: for a product of models, the relativities of each.
    """

    columns: tuple[str, ...]
    levels: Sequence[Hashable]
    weight: np.ndarray
    z: np.ndarray | None
    own: np.ndarray | None
    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    complement: float
    unit: str
    is_curve: bool = False
    parts: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        columns: tuple[str, ...],
        levels: Sequence[Hashable],
        unit: str,
        *,
        complement: Any,
        **figures: Any,
    ) -> Rating:
        """From `weight`, `estimate`, `error`, and any `z` and `own`, on the link scale."""
        figures = {name: np.asarray(own, float) for name, own in figures.items()}
        convert = np.exp if unit == "relativity" else np.asarray
        weight, estimate = figures["weight"], figures["estimate"]
        reach = ERRORS_IN_95_PERCENT * figures["error"]
        own = convert(np.where(weight > 0, figures["own"], np.nan)) if "own" in figures else None
        with np.errstate(over="ignore"):
            middle, low, high = (
                convert(estimate + side * reach if side else estimate) for side in (0, -1, 1)
            )
        return cls(
            columns,
            levels,
            weight,
            figures.get("z"),
            own,
            middle,
            low,
            high,
            float(convert(complement)),
            unit,
        )

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def labels(self) -> list[str]:
        def label(value: object) -> str:
            return f"{value:.10g}" if isinstance(value, float) else str(value)

        return [":".join(map(label, v)) if isinstance(v, tuple) else label(v) for v in self.levels]

    def plus(self, other: Rating) -> Rating:
        """With the effects of both, as if their errors were independent. The first Z stands."""
        if self.z is None and other.z is not None:
            return other.plus(self)._with_weights_of(self)
        link = np.log if self.unit == "relativity" else np.asarray
        theirs, high = (
            other._at(self, own, other.complement) for own in (other.estimate, other.high)
        )
        with np.errstate(divide="ignore"):
            reach = np.hypot(link(self.high) - link(self.estimate), link(high) - link(theirs))
            figures = {"weight": self.weight, "estimate": link(self.estimate) + link(theirs)}
            if self.own is not None:
                second = theirs if other.own is None else other._at(self, other.own, np.nan)
                figures |= {
                    "z": self.z,
                    "own": link(self.own) + link(np.where(np.isnan(second), theirs, second)),
                }
        found = Rating.of(
            self.columns,
            self.levels,
            self.unit,
            complement=0,
            error=reach / ERRORS_IN_95_PERCENT,
            **figures,
        )
        return dataclasses.replace(found, is_curve=self.is_curve or other.is_curve)

    def with_parts(self, **parts: dict[str, Rating]) -> Rating:
        """Given all the tables of each model. One that lacks this term gives 1."""

        def estimates(tables: dict[str, Rating]) -> np.ndarray:
            same = (own for own in tables.values() if {*own.columns} == {*self.columns})
            found = (own._at(self, own.estimate, own.complement) for own in same)
            return next(found, np.ones(len(self.levels)))

        return dataclasses.replace(self, parts={name: estimates(parts[name]) for name in parts})

    def _with_weights_of(self, other: Rating) -> Rating:
        return dataclasses.replace(self, weight=other._at(self, other.weight, 0))

    def _at(self, other: Rating, values: np.ndarray, otherwise: float) -> np.ndarray:
        """Some of this table's `values`, for each level of the `other`."""
        order = [self.columns.index(name) for name in other.columns]
        keys: Any = self.levels
        keys = keys if len(order) == 1 else (tuple(own[i] for i in order) for own in keys)
        found = dict(zip(keys, values, strict=True))
        return np.array([found.get(level, otherwise) for level in other.levels])

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table, indexed by level."""
        names = "weight", "z", "own", "estimate", "low", "high"
        figures = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return extras.load(".tariff").frame_of(self.columns, self.levels, figures | self.parts)

    def table(self) -> Table:
        size, labels = self.weight if self.z is None else self.z, self.labels
        shown = np.sort(np.argsort(-size, kind="stable")[:_MOST_LEVELS_SHOWN])
        cells = {"weight": list(map(amount, self.weight[shown]))}
        if self.z is not None and self.own is not None:
            cells |= {
                "Z": [f"{z:.3f}" for z in self.z[shown]],
                "own experience": list(map(amount, self.own[shown])),
            }
        ends = {self.unit: self.estimate, "95% from": self.low, "to": self.high} | self.parts
        cells |= {name: list(map(amount, own[shown])) for name, own in ends.items()}
        rows = [[labels[i], *row] for i, *row in zip(shown, *cells.values(), strict=True)]
        notes = []
        if len(labels) > len(shown):
            most = "heaviest" if self.z is None else "most credible"
            notes.append(f"These are the {len(shown)} {most} of {len(labels):,} levels.")
        if self.z is not None and self.z.max() <= _NEGLIGIBLE_Z:
            notes.append("No level gets any credibility. That does not show that they are alike.")
        return Table(self.name, ["value" if self.is_curve else "level", *cells], rows, notes)
