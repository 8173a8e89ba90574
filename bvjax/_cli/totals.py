"""Finding rows of totals or averages, each of which would count as one more policy."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bvjax._cli.fields import Use
from bvjax._host import extras
from bvjax._host.messages import refuse_rows

if TYPE_CHECKING:
    import pandas as pd

_MOST_CHANCE = 2e-5  # of the sums being a coincidence
_MOST_SUBTOTALS = 50
_AVERAGE = re.compile(r"(?i)\b(average|avg|mean)s?\b")


def refuse_summaries(
    frame: pd.DataFrame, uses: Mapping[str, Use], is_kept: np.ndarray | bool = True
) -> None:
    """Raise if a row that is kept adds up others in an amount, or averages them in every number."""
    remedy = "Remove such rows, or leave them out with --where. If it is data, move it."
    chances = np.ones(2)
    for name, column in frame.items():
        bad, use = np.zeros(len(frame), bool), uses.get(name, Use.LABEL)
        is_number = use >= Use.NUMBER and extras.load(".columns").kind_of(column) == "numbers"
        if is_number and len(frame):
            values = column.to_numpy(float, na_value=np.nan)
            chances *= [_chance_of_average(own) for own in (values, values[::-1])]
            if use is Use.AMOUNT:
                bad[_totals(np.nan_to_num(values, posinf=0, neginf=0))] = True
        elif len(frame) > 1 and re.search(r"(?i)totals?\b", str(last := column.iloc[-1])):
            bad[-1] = (column == last).sum() == 1
        elif len(frame) > 1 and _AVERAGE.search(str(last)) and (column == last).sum() == 1:
            chances[1] *= _MOST_CHANCE / 2  # a label is enough, unless a number says otherwise
        problem = f"Column {name!r} seems to hold a total of other rows"
        refuse_rows(bad & is_kept, problem, remedy, column, frame.index)
    if len(frame):
        bad = np.isin(np.arange(len(frame)), np.array([0, len(frame) - 1])[chances < _MOST_CHANCE])
        refuse_rows(bad & is_kept, "The file seems to hold averages", remedy, None, frame.index)


def _chance_of_average(values: np.ndarray) -> float:
    """How likely data is to come as near the mean as the first value; infinite if that misses."""
    first, rest = values[0], values[1:][np.isfinite(values[1:])]
    if not np.isfinite(first) or len(rest) < 3 or not (spread := rest.std()):
        return 1
    places = len(np.format_float_positional(first).partition(".")[2])
    rounding = max(0.5 * 10.0**-places, 1e-7 * spread)
    if abs(first - rest.mean()) > rounding:
        return np.inf
    return np.mean(abs(rest - first) <= rounding) or min(rounding / spread, 1 / len(rest))


def _totals(values: np.ndarray) -> np.ndarray:
    unit = np.diff(np.unique(np.append(values, 0))).min(initial=np.abs(values).max())
    return np.concatenate([_in_order(values, unit), _anywhere(values, unit)])


def _in_order(values: np.ndarray, unit: float) -> np.ndarray:
    """Totals stand below or above their rows, with perhaps a grand total at the other end."""
    rows = np.arange(len(values))
    orders = rows, rows[::-1], rows[1:], rows[-2::-1]
    return np.concatenate([order[_subtotals(values[order], unit)] for order in orders])


def _subtotals(values: np.ndarray, unit: float) -> list[int]:
    """Rows that each equal the sum since the last such row."""
    found, chance, ends = [-1], 1.0, np.append(0, np.cumsum(values))
    # A sum that only grows is soon past every value, and so past any match.
    reach = 1.02 * values.max(initial=0) if values.min(initial=0) >= 0 else np.inf
    while len(found) <= _MOST_SUBTOTALS:
        last = np.searchsorted(ends, ends[found[-1] + 1] + reach, "right")
        if len(rest := values[found[-1] + 1 : last + 1]) < 2:
            break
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


def _matches(
    totals: np.ndarray, sums: np.ndarray, counts: np.ndarray, unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Where they agree but for rounding to `unit`, and how closely, as a share of their size."""
    miss, size = np.abs(totals - sums), np.abs(sums)
    near = np.flatnonzero(miss < np.minimum(unit * np.sqrt(counts), 0.01 * size) + 1e-4 * size)
    return near, np.maximum(2 * miss[near], unit) / size[near]
