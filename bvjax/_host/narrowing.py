"""What a frame's columns need, in float64, if they are to survive float32."""

from collections.abc import Sequence

import numpy as np

_SAMPLED_ROWS = 2000
_MOST_COLUMNS_TO_CHECK = 1000
# The shares of a column, left by the earlier ones, that are data in float64 and nothing in float32.
_LOST = (1e-11, 1e-5)


def sample(x: np.ndarray, used: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(used)
    return x[rows[:: len(rows) // _SAMPLED_ROWS + 1]]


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
