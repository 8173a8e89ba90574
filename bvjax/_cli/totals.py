"""Finding rows that hold the sum of other rows, beyond coincidence."""

import numpy as np

_MOST_SUBTOTALS = 50


def unit_of(values: np.ndarray) -> float:
    """What the values seem to be rounded to."""
    return np.diff(np.unique(np.append(values, 0))).min(initial=np.abs(values).max())


def subtotals(values: np.ndarray, unit: float, most_chance: float) -> list[int]:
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
    return found[1:] if chance < most_chance else []


def totals_anywhere(values: np.ndarray, unit: float, most_chance: float) -> np.ndarray:
    """The largest rows, if they add up to the others once, or with a grand total twice."""
    ordered = values[order := np.argsort(values)]
    sums, counts = np.cumsum(ordered[:-1]), np.cumsum(ordered[:-1] != 0)
    for times in (1, 2) if ordered[0] >= 0 else ():
        near, chances = _matches((values.sum() - sums) / times, sums, counts, unit)
        chances *= sums[near] * (ordered[near] / ordered[near + 1]) ** 3 / ordered[near + 1]
        is_few = counts[near] > 2 * (len(values) - 1 - near)  # each total has several rows
        if (is_total := (chances < most_chance) & is_few).any():
            return order[near[is_total][0] + 1 :]
    return order[:0]


def _matches(
    totals: np.ndarray, sums: np.ndarray, counts: np.ndarray, unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Where they agree but for rounding to `unit`, and how closely, as a share of their size."""
    miss, size = np.abs(totals - sums), np.abs(sums)
    near = np.flatnonzero(miss < np.minimum(unit * np.sqrt(counts), 0.01 * size) + 1e-4 * size)
    return near, np.maximum(2 * miss[near], unit) / size[near]
