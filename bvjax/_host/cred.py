"""Credibility factors as integer codes, so that no column is made for any level."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bvjax._host import columns
from bvjax._host.schema import CredTerm


def learn(frame: pd.DataFrame, names: Sequence[str], used: np.ndarray) -> CredTerm:
    """The factor whose levels are the combinations of these columns in the `used` rows."""
    parts = [_factor(frame[name], used) for name in names]
    shape = [len(part.categories) for part in parts]
    cells = np.unique(np.ravel_multi_index([part.codes[used] for part in parts], shape))
    places = np.unravel_index(cells, shape)
    levels = [part.categories[place] for part, place in zip(parts, places, strict=True)]
    labels = [list(map(_plain, own.tolist())) for own in levels]
    return CredTerm(
        tuple(names),
        tuple(labels[0] if len(names) == 1 else zip(*labels, strict=True)),
        functools.partial(_encode, names, [part.categories for part in parts], cells),
    )


def _factor(column: pd.Series, used: np.ndarray) -> pd.Categorical:
    columns.refuse_dates(column)
    columns.refuse_missing(column, used)
    if pd.api.types.is_integer_dtype(column):  # long identifiers do not survive float64
        return pd.Categorical(column)
    return pd.Categorical(columns.normalize(column))


def _encode(
    names: Sequence[str],
    known: list[pd.Index],
    cells: np.ndarray,
    frame: pd.DataFrame,
    used: np.ndarray,
) -> np.ndarray:
    """Each row's level, or the number of levels where it is unseen."""
    codes = []
    for name, levels in zip(names, known, strict=True):
        part = _factor(frame[name], used)
        if _kind(part.categories) != _kind(levels):  # every level would pass for a new one
            raise ValueError(
                f"Column {name!r} held {_kind(levels)} in the training data. Convert it."
            )
        codes.append(np.append(levels.get_indexer(part.categories), -1)[part.codes])
    cell = np.ravel_multi_index(codes, list(map(len, known)), mode="clip")
    found = pd.Index(cells).get_indexer(cell)
    return np.where((found < 0) | (np.min(codes, axis=0) < 0), len(cells), found).astype(np.int32)


def _kind(levels: pd.Index) -> str:
    return "text" if pd.api.types.is_string_dtype(levels) else "numbers"


def _plain(label: object) -> object:
    return int(label) if isinstance(label, float) and label.is_integer() else label
