"""How far true levels differ, for the intervals of credibility estimates."""

import numpy as np

_MOST_LEVELS_READ = 20_000


def between_variance(own: np.ndarray, variance: np.ndarray) -> float:
    """That of the true levels, given each one's `own` experience and its sampling `variance`.

    It is a posterior median, under a wide half-Cauchy prior. So it stays positive where the usual
    estimate is 0, which would pass for certainty that the levels are alike.
    """
    known = np.flatnonzero(np.isfinite(own) & (variance > 0) & np.isfinite(variance))
    if not len(known):
        return 0.0
    own, variance = (
        each[known[:: len(known) // _MOST_LEVELS_READ + 1]] for each in (own, variance)
    )
    spread = np.average((own - np.average(own, weights=1 / variance)) ** 2, weights=1 / variance)
    ratios = np.geomspace(1e-6, 1e4, 400)
    between = ratios * (spread + 1 / np.mean(1 / variance))
    precision = 1 / (between[:, None] + variance)
    mean = precision @ own / precision.sum(axis=1)
    squares = np.sum(precision * (own - mean[:, None]) ** 2, axis=1)
    log_likelihood = (np.log(precision).sum(axis=1) - np.log(precision.sum(axis=1)) - squares) / 2
    mass = np.cumsum(np.exp(log_likelihood - log_likelihood.max()) * np.sqrt(ratios) / (1 + ratios))
    return float(between[np.searchsorted(mass, mass[-1] / 2)])


def overshrinking(z: np.ndarray, variance: np.ndarray, between: float) -> np.ndarray:
    """The squared bias that is left out by taking `z` to be right, if the levels differ by more."""
    implied = z * np.where(z > 0, variance, 0)
    return np.maximum((1 - z) * ((1 - z) * between - implied), 0)
