"""Finding rows of totals, each of which would count as one enormous policy."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from bvjax._host import extras
from bvjax._host.messages import refuse_rows

_MOST_CHANCE = 2e-5  # of the sums being a coincidence
_MOST_SUBTOTALS = 50


def refuse_totals(frame: Any, summed: Collection[str], is_kept: Any = True) -> None:
    """Raise if a row that is kept adds up others in one of the `summed` columns."""
    remedy = "Remove rows of totals, or leave them out with --where. If it is data, move it."
    for name, column in frame.items():
        bad = np.zeros(len(frame), bool)
        if name in summed and len(frame) and extras.load(".columns").kind_of(column) == "numbers":
            values = np.nan_to_num(column.to_numpy(float, na_value=0), posinf=0, neginf=0)
            unit = np.diff(np.unique(np.append(values, 0))).min(initial=np.abs(values).max())
            bad[_in_order(values, unit)] = bad[_anywhere(values, unit)] = True
        elif len(frame) > 1 and re.search(r"(?i)totals?\b", str(last := column.iloc[-1])):
            bad[-1] = (column == last).sum() == 1
        problem = f"Column {name!r} seems to hold a total of other rows"
        refuse_rows(bad & is_kept, problem, remedy, column, frame.index)


def _in_order(values: np.ndarray, unit: float) -> np.ndarray:
    """Totals stand below or above their rows, with perhaps a grand total at the other end."""
    rows = np.arange(len(values))
    orders = rows, rows[::-1], rows[1:], rows[-2::-1]
    return np.concatenate([order[_subtotals(values[order], unit)] for order in orders])


def _subtotals(values: np.ndarray, unit: float) -> list[int]:
    """Rows that each equal the sum since the last such row."""
    found, chance = [-1], 1.0
    while len(found) <= _MOST_SUBTOTALS and len(rest := values[found[-1] + 1 :]) > 1:
        sums, squares, counts = (np.cumsum(own[:-1]) for own in (rest, rest**2, rest != 0))
        near, chances = _matches(rest[1:], sums, counts, unit)
        if not len(near):
            break
        # A match is the less likely, the more rows of like size it spans. 1, 2, 3 proves nothing.
        is_telling = (counts[near] > 2) | (counts[near] > 1) & (chances < 0.01)
        chances = np.where(is_telling, chances * (squares[near] / sums[near] ** 2) ** 2, 1)
        found.append(found[-1] + 2 + near[chances.argmin()])
        chance *= chances.min()
    return found[1:] if chance < _MOST_CHANCE else []


def _anywhere(values: np.ndarray, unit: float) -> np.ndarray:
    """The largest rows, if they add up to the others once, or with a grand total twice."""
    ordered = values[order := np.argsort(values)]
    sums, counts = np.cumsum(ordered[:-1]), np.cumsum(ordered[:-1] != 0)
    for times in (1, 2) if ordered[0] >= 0 else ():
        near, chances = _matches((values.sum() - sums) / times, sums, counts, unit)
        chances *= sums[near] * (ordered[near] / ordered[near + 1]) ** 3 / ordered[near + 1]
        is_few = counts[near] > 2 * (len(values) - 1 - near)  # each total has several rows
        if (is_total := (chances < _MOST_CHANCE) & is_few).any():
            return order[near[is_total][0] + 1 :]
    return order[:0]


def _matches(totals: Any, sums: Any, counts: Any, unit: float) -> tuple[np.ndarray, np.ndarray]:
    """Where they agree but for rounding to `unit`, and how closely, as a share of their size."""
    miss, size = np.abs(totals - sums), np.abs(sums)
    near = np.flatnonzero(miss < np.minimum(unit * np.sqrt(counts), 0.01 * size) + 1e-4 * size)
    return near, np.maximum(2 * miss[near], unit) / size[near]
