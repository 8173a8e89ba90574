"""Credibility factors as integer codes, so that no column is made for any level."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bvjax._host import columns
from bvjax._host.labels import folded, nests
from bvjax._host.messages import refuse_rows, warn
from bvjax._host.schema import CredTerm


@dataclasses.dataclass(frozen=True, eq=False)
class Crossing:
    """The combinations of some columns' values that the training rows have."""

    values: dict[str, pd.Index]  # of each column
    cells: pd.MultiIndex  # of positions among those

    @classmethod
    def learn(cls, frame: pd.DataFrame, names: Sequence[str]) -> Crossing:
        parts = [columns.as_factor(columns.complete(frame[name])) for name in names]
        cells = pd.MultiIndex.from_arrays([part.codes.astype(int) for part in parts])
        values = {name: part.categories for name, part in zip(names, parts, strict=True)}
        return cls(values, cells.unique().sort_values())

    @property
    def term(self) -> CredTerm:
        places = map(self.cells.get_level_values, range(len(self.values)))
        labels = [own[at].tolist() for own, at in zip(self.values.values(), places, strict=True)]
        levels = labels[0] if len(labels) == 1 else zip(*labels, strict=True)
        return CredTerm(tuple(self.values), tuple(levels))

    def codes(self, frame: pd.DataFrame) -> np.ndarray:
        """Each row's level, or the number of levels where it has none of them."""
        places = [
            columns.codes_among(known, columns.as_factor(frame[name]))
            for name, known in self.values.items()
        ]
        found = self.cells.get_indexer(pd.MultiIndex.from_arrays(places))
        return np.where(found < 0, len(self.cells), found)

    def check(self, frame: pd.DataFrame) -> None:
        """Refuse a new frame's values that would pass for new levels by a slip."""
        for name, known in self.values.items():
            like = pd.Series(pd.Categorical(known[:1].tolist(), known.tolist()))
            column = columns.conform(frame[name], like)
            factor = columns.as_factor(column)
            if new := set(factor.categories) - set(known):
                spellings = {folded(level): level for level in known}
                if slips := {
                    own: spellings[folded(own)] for own in new if folded(own) in spellings
                }:
                    bad = column.isin(list(slips)).to_numpy()
                    problem = f"Column {name!r} spells the level {slips[column[bad].iloc[0]]!r}"
                    remedy = "Write it as the training data does."
                    refuse_rows(bad, f"{problem} another way", remedy, column, frame.index)


def new_codes(crossings: Sequence[Crossing], frame: pd.DataFrame) -> list[np.ndarray]:
    """The codes of a frame to predict, with one warning if any of its levels are new."""
    codes, notes = [], []
    for crossing in crossings:
        crossing.check(frame)
        codes.append(crossing.codes(frame))
        if rows := (is_new := codes[-1] == len(crossing.cells)).sum():
            levels = len(frame.loc[is_new, list(crossing.values)].drop_duplicates())
            notes.append(
                f"cred({', '.join(crossing.values)}) has {levels:,} new "
                f"level{'s' * (levels > 1)}, in {rows:,} of {len(frame):,} rows."
            )
    if notes:
        message = " ".join([*notes, "A level that the training data lacked gets the complement."])
        warn(message, UserWarning)
    return codes


def nesting(codes: dict[str, np.ndarray]) -> frozenset[tuple[str, str]]:
    """The pairs (parent, child) in which each level of the child has one level of the parent."""
    pairs = itertools.combinations(sorted(codes, key=lambda name: codes[name].max()), 2)
    return frozenset((a, b) for a, b in pairs if nests(codes[a], codes[b]))
