"""From a formula's float64 columns to a matrix that loses nothing it needs in float32."""

from collections.abc import Sequence

import numpy as np

_ROWS_PER_BLOCK = 4096
_SAMPLED_ROWS = 2000
_LEAST_SPREAD = 1e-32
_MOST_COLUMNS_TO_CHECK = 1000
# The shares of a column, left by the earlier ones, that are data in float64 and nothing in float32.
_LOST = (1e-11, 1e-5)


def shifted_matrix(
    columns: Sequence[np.ndarray], rows: int, origin: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """The columns less their origins."""
    matrix = np.empty((rows, len(columns)), dtype)
    for first in range(0, rows if columns else 0, _ROWS_PER_BLOCK):  # transposed within the cache
        block = slice(first, first + _ROWS_PER_BLOCK)
        with np.errstate(over="ignore"):
            matrix[block] = np.array([own[block] for own in columns]).T - origin
    return matrix


def code_of(dummies: Sequence[np.ndarray]) -> np.ndarray:
    """Which of some exclusive dummies is 1, counting from 1; or 0."""
    code = np.zeros(len(dummies[0]), np.uint16)
    for number, dummy in enumerate(dummies, 1):
        code += dummy * np.uint16(number)
    return code


def sample(columns: Sequence[np.ndarray], used: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(used)
    rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    return np.array([own[rows] for own in columns], float).reshape(len(columns), len(rows)).T


def origin_and_span(sampled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A round number near each column, or 0 where that is near enough; and a round spread.

    They are part of the design's static structure, so like frames should agree on them.
    """
    low, high = np.quantile(sampled, [0.1, 0.9], axis=0)
    span = 2 ** np.ceil(np.log2(np.where(high > low, high - low, 1)))
    return np.round(low / (16 * span)) * (16 * span) + 0.0, span


def refuse_lost_columns(sampled: np.ndarray, names: Sequence[str]) -> None:
    """Raise if a column, such as the cube of a year, would seem aliased only once narrowed."""
    if len(names) > _MOST_COLUMNS_TO_CHECK:
        return
    centred = sampled - sampled.mean(axis=0)
    basis = np.zeros((0, len(sampled)))
    for name, column in zip(names, np.ascontiguousarray(centred.T), strict=True):
        if 0 < np.abs(column).max() < _LEAST_SPREAD:
            raise ValueError(f"{name!r} is too small for float32. Change its units.")
        own = column - basis @ column @ basis
        own -= basis @ own @ basis
        if (left := np.linalg.norm(own)) <= _LOST[0] * (length := np.linalg.norm(column)):
            continue
        if left < _LOST[1] * length:
            raise ValueError(
                f"{name!r} is so nearly a combination of earlier columns that float32 cannot tell "
                "them apart. Use center(x) or poly(x, degree), or turn on jax_enable_x64."
            )
        basis = np.vstack([basis, own / left])
