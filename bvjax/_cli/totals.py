"""Finding rows of totals, each of which would count as one enormous policy."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bvjax._host.messages import refuse_rows

_MOST_CHANCE = 1e-4  # of the sums being a coincidence
_MOST_SUBTOTALS = 50


def refuse_totals(frame: Any, summed: Iterable[str], is_kept: Any = True) -> None:
    """Raise if a row that is kept adds up its neighbours in one of the `summed` columns."""
    remedy = "Remove rows of totals, or leave them out with --where. If it is data, move it."
    for name, column in frame.items():
        bad = np.zeros(len(frame), bool)
        if name in summed and column.dtype.kind in "iuf":
            bad[_totals(np.nan_to_num(column.to_numpy(float, na_value=0), posinf=0))] = True
        elif len(frame) > 1 and "total" in str(last := column.iloc[-1]).lower().split():
            bad[-1] = (column == last).sum() == 1
        problem = f"Column {name!r} seems to hold a total of other rows"
        refuse_rows(bad & is_kept, problem, remedy, column, frame.index)


def _totals(values: np.ndarray) -> np.ndarray:
    """Totals stand below or above their rows, with perhaps a grand total at the other end."""
    rows, unit = np.arange(len(values)), np.diff(np.unique(values)).min(initial=np.ptp(values))
    orders = rows, rows[::-1], rows[1:], rows[-2::-1]
    return np.concatenate([order[_subtotals(values[order], unit)] for order in orders])


def _subtotals(values: np.ndarray, unit: float) -> list[int]:
    """Rows that each equal the sum since the last such row, to within the rounding to `unit`."""
    found, chance = [-1], 1.0
    while len(found) <= _MOST_SUBTOTALS and len(rest := values[found[-1] + 1 :]) > 1:
        sums, squares, counts = (np.cumsum(own[:-1]) for own in (rest, rest**2, rest != 0))
        miss, size = np.abs(rest[1:] - sums), np.abs(sums)
        rounding = np.minimum(unit * np.sqrt(counts), 0.01 * size) + 1e-4 * size
        if not len(near := np.flatnonzero((counts > 2) & (miss < rounding))):
            break
        # A match is less likely the closer it is, and the more rows of like size it spans.
        rows_spanned = sums[near] ** 2 / squares[near]
        chances = np.maximum(2 * miss[near], unit) / size[near] / rows_spanned**2
        found.append(found[-1] + 2 + near[chances.argmin()])
        chance *= chances.min()
    return found[1:] if chance < _MOST_CHANCE else []
