"""Finding rows that hold the averages of the rows above them.

Data can equal its running mean by chance, so each match is weighed by how unlikely it is.
"""

from typing import NamedTuple

import numpy as np

_MOST_GROUPS = 50
_MOST_CHANCE_OF_EACH = 0.05
_MOST_PLACES = 7


class UsedNumbers(NamedTuple):
    """The numbers that a model uses, with the rows along the last axis."""

    values: np.ndarray
    rounding: np.ndarray  # half a unit of each value's last decimal
    weights: np.ndarray  # those that an average may have used
    label_chance: np.ndarray  # of a row's being called an average, where it is

    @classmethod
    def of(cls, values: np.ndarray, is_amount: np.ndarray, is_labelled: np.ndarray) -> UsedNumbers:
        rounding = np.zeros_like(values)
        for places in reversed(range(_MOST_PLACES)):
            rounding[values.round(places) == values] = 0.5 * 10.0**-places
        weights = [np.ones(values.shape[1]), *values[is_amount & (values >= 0).all(axis=1)]]
        chances = np.where(is_labelled, is_labelled.mean(), 1)
        if is_labelled.sum() == 1 and not is_labelled[1:-1].any():
            chances[is_labelled] = 1e-6
        # The most precise column rules out the most rows, so it goes first.
        order = np.argsort(rounding.mean(axis=1) / (values.std(axis=1) + 1e-30))
        return cls(values[order], rounding[order], np.array(weights), chances)

    def rows(self, index: slice) -> UsedNumbers:
        return UsedNumbers(*(own[..., index] for own in self))


def averages(table: UsedNumbers, most_chance: float) -> list[int]:
    """Rows that each hold the means since the last such row, beyond coincidence."""
    found, chance = [-1], _MOST_CHANCE_OF_EACH
    while len(found) <= _MOST_GROUPS:
        row, own = _likeliest(table.rows(slice(found[-1] + 1, None)))
        if own > _MOST_CHANCE_OF_EACH:
            break
        found.append(found[-1] + 1 + row)
        chance *= own / _MOST_CHANCE_OF_EACH
    return found[1:] if chance < most_chance else []


@np.errstate(all="ignore")
def _likeliest(table: UsedNumbers) -> tuple[int, float]:
    """The row that best matches the means above it, and the chance that data would do as well."""
    values, length = table.values, table.values.shape[1]
    rows = np.arange(3, length)
    for column, rounding in zip(values, table.rounding, strict=True):
        if len(rows):
            sums, weights = (_above(rows, own) for own in (table.weights * column, table.weights))
            miss = abs(sums / weights - column[rows]) - 1e-7 * abs(column[rows])
            rows = rows[(miss <= rounding[rows]).any(axis=0)]
    if not len(rows):
        return 0, 1
    # The last row is the first that anyone would try; any other is one of many.
    tries = np.where(rows == length - 1, 1, rows)
    chances = tries * table.label_chance[rows] * _chances_of_numbers(table, rows)
    best = chances.argmin()
    copies = (values == values[:, rows[best], None]).all(axis=0) & (table.label_chance == 1)
    share = np.delete(copies, rows[best]).mean() * table.label_chance[rows[best]]
    return rows[best], max(chances[best], tries[best] * share)


def _above(rows: np.ndarray, values: np.ndarray, how: np.ufunc = np.add) -> np.ndarray:
    """The sum, or other reduction, of all that comes before each of these rows."""
    if len(rows) > values.shape[1] // 16:
        return how.accumulate(values, axis=1).take(rows - 1, axis=1)
    return how.accumulate(how.reduceat(values, np.append(0, rows), axis=1), axis=1)[:, :-1]


def _chances_of_numbers(table: UsedNumbers, rows: np.ndarray) -> np.ndarray:
    centred = table.values - table.values[:, :1]
    mean, square = (_above(rows, own) / rows for own in (centred, centred**2))
    spread = np.sqrt(square - mean**2) * _unexplained(table.values)[:, None]
    chances = np.fmin((table.rounding[:, rows] + 1e-7 * spread) / spread, 1)
    is_finest = table.rounding[:, rows] < _above(rows, table.rounding, np.minimum)
    return chances.prod(axis=0) / np.where(is_finest.any(axis=0), rows, 1)


def _unexplained(values: np.ndarray) -> np.ndarray:
    """The share of each column's spread that is its own: a copy of another proves nothing more."""
    values = values[:, :: 1 + values.shape[1] // 4096]
    scores = np.nan_to_num((values.T - values.mean(axis=1)) / values.std(axis=1))
    shares = abs(np.linalg.qr(scores, "r").diagonal()) / np.sqrt(len(scores))
    return np.pad(shares, (0, len(values) - len(shares)))
