"""The rows of a formula's rating tables, and the contrasts of its columns that fill them.

Each table is a change from one base row. That of several columns holds only what the tables of
fewer leave, so that a row's entries add up to its whole linear predictor.
"""

import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bvjax._host import columns
from bvjax._host.labels import in_band_order
from bvjax._host.schema import Schema

_MOST_VALUES = 100
_MOST_COMBINATIONS = 2000  # beyond which a table of several columns rounds its numbers

Names = tuple[str, ...]


class Rows(NamedTuple):
    levels: list[Hashable]  # values, or tuples of them
    weight: np.ndarray
    is_curve: bool  # whether they are the values of one number
    contrasts: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Tariff:
    """`design` gives the columns of a frame, as the `schema` makes them."""

    schema: Schema
    design: Callable[[pd.DataFrame], np.ndarray]
    frame: pd.DataFrame  # the rows that have weight
    weight: np.ndarray

    @functools.cached_property
    def base(self) -> pd.DataFrame:
        """One row: each factor at its base level, and each number at its weighted median."""
        base = self.frame.iloc[:1].reset_index(drop=True)
        for name in dict.fromkeys(itertools.chain(*self.schema.reads.values())):
            values, weight = self._distinct(name)
            place = np.searchsorted(np.cumsum(weight), weight.sum() / 2)
            if self._is_factor(name):
                own = [self.schema.reads[term] == (name,) for term in self.schema.terms]
                place = self._design(base, values.to_frame())[:, own].any(axis=1).argmin()
            base[name] = values.iloc[[place]].array
        return base

    def origin(self, base: pd.DataFrame) -> np.ndarray:
        return self._design(base, base)[0]

    def groups(self, terms: Iterable[str]) -> list[Names]:
        """The columns of each table. Two tables that overlap need one for what they share."""
        found = {frozenset(own): own for own in map(self.schema.reads.get, terms) if own}
        while shared := {a & b for a in found for b in found} - {frozenset(), *found}:
            found |= {own: tuple(sorted(own)) for own in sorted(shared, key=sorted)}
        return list(found.values())

    def rows(self, names: Names, groups: Sequence[Names], base: pd.DataFrame) -> Rows:
        """Those of the table of these columns."""
        table = self.frame[list(names)].reset_index(drop=True)
        is_exact = len(names) > 1 and len(table.drop_duplicates()) <= _MOST_COMBINATIONS
        has_levels = any({*own.columns} == {*names} for own in self.schema.factors)
        for name in () if is_exact or has_levels else names:
            if not self._is_factor(name):
                table[name] = self._rounded(name, base[name].iloc[0])
        sums = pd.Series(self.weight).groupby([table[name] for name in names], observed=True).sum()
        if sums.index.dtype != "category" and (bands := in_band_order(sums.index.tolist())):
            sums = sums.loc[bands]
        table = sums.index.to_frame(index=False)

        @functools.cache
        def contrast(own: Names) -> np.ndarray:
            fewer = (contrast(other) for other in groups if set(other) < set(own))
            return self._design(base, table[list(own)]) - self.origin(base) - sum(fewer)

        is_curve = len(names) == 1 and not self._is_factor(names[0])
        return Rows(sums.index.tolist(), sums.to_numpy(), is_curve, contrast(names))

    def _design(self, base: pd.DataFrame, changes: pd.DataFrame) -> np.ndarray:
        frame = base.iloc[np.zeros(len(changes), int)].reset_index(drop=True)
        with warnings.catch_warnings(action="ignore"):  # of combinations that are new to cred()
            return self.design(frame.assign(**dict(changes.reset_index(drop=True).items())))

    def _distinct(self, name: str) -> tuple[pd.Series, np.ndarray]:
        column = self.frame[name].reset_index(drop=True)
        sums = pd.Series(self.weight).groupby(column, observed=True).sum()
        return pd.Series(sums.index, name=name), sums.to_numpy()

    def _is_factor(self, name: str) -> bool:
        column, quoted = self.frame[name], rf"`?{re.escape(name)}`?"
        is_marked = any(
            re.search(rf"\b(C|ordered)\({quoted}[,)]", own) for own in self.schema.reads
        )
        is_number = columns.kind_of(column) != "text" and column.dtype not in ("category", bool)
        return is_marked or not is_number

    def _rounded(self, name: str, base: object) -> pd.Series:
        """Each row at the nearest of a few values, which follow both the weight and the range."""
        (values, weight), column = self._distinct(name), self.frame[name].reset_index(drop=True)
        if len(values) <= _MOST_VALUES:
            return column
        numbers = pd.to_numeric(values).to_numpy(float)
        length = np.cumsum(weight) / weight.sum() + (numbers - numbers[0]) / np.ptp(numbers)
        places = np.searchsorted(length, np.linspace(length[0], length[-1], _MOST_VALUES - 1))
        places = np.unique(np.append(places, values.searchsorted(base)).clip(max=len(values) - 1))
        halfway = numbers[places[:-1]] / 2 + numbers[places[1:]] / 2
        nearest = places[np.searchsorted(halfway, pd.to_numeric(column).to_numpy(float))]
        return values.iloc[nearest].reset_index(drop=True)


def frame_of(
    names: Names, levels: Sequence[Hashable], figures: Mapping[str, object]
) -> pd.DataFrame:
    """A table of `figures`, indexed by its levels."""
    if len(names) > 1:
        return pd.DataFrame(figures, pd.MultiIndex.from_tuples(levels, names=names))
    return pd.DataFrame(figures, pd.Index(levels, name=names[0]))
