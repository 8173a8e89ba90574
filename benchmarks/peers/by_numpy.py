"""Batched NumPy, and NumPy in a loop."""

import numpy as np


def polynomial_predictions(x, y, test, degree):
    """Batched NumPy: `(replicates, degree, points)` predictions and training errors.

    One Gram matrix and one Cholesky factor for each replicate serve every degree.
    """
    columns = np.polynomial.legendre.legvander(x, degree)
    transposed = columns.transpose(0, 2, 1)
    inverse = np.linalg.inv(np.linalg.cholesky(transposed @ columns))
    along = inverse @ (transposed @ y[..., None])
    coef = np.cumsum(along * inverse, axis=1)[:, 1:]
    at_test = coef.reshape(-1, degree + 1) @ np.polynomial.legendre.legvander(test, degree).T
    explained = np.cumsum(along[..., 0] ** 2, axis=1)[:, 1:]
    train_error = ((y**2).sum(axis=1)[:, None] - explained) / x.shape[1]
    return at_test.reshape(len(x), degree, -1), train_error


def polynomial_sweep(truth, rows, sd, test, degree, replicates, chunk=250):
    rng = np.random.default_rng(0)

    def draw():
        x = rng.uniform(-1, 1, (chunk, rows))
        return polynomial_predictions(x, truth(x) + sd * rng.standard_normal(x.shape), test, degree)

    return _split_squares(draw, truth(test), replicates // chunk)


def newton(x, y, start=None):
    """A Poisson fit; `x` has its constant column."""
    if start is None:
        start = np.r_[np.log(y.mean()), np.zeros(x.shape[1] - 1)]
    coef = start
    for _ in range(50):
        mu = np.exp(x @ coef)
        step = np.linalg.solve((x.T * mu) @ x, x.T @ (y - mu))
        coef = coef + step
        # Convergence is quadratic, so this leaves an error near 1e-9.
        if np.abs(step).max() < 3e-5:
            break
    return coef


def poisson_study(draw, test, truth, replicates, start=None):
    """Draw, fit, predict and split the Poisson deviance, one replicate at a time."""
    rng = np.random.default_rng(0)
    logs = means = train = 0
    for _ in range(replicates):
        x, mean = draw(rng)
        y = rng.poisson(mean).astype(float)
        coef = newton(x, y, start)
        mu = np.exp(eta := x @ coef)
        train += 2 * np.mean(y * (np.log(np.maximum(y, 1)) - eta - 1) + mu)
        if test is not x:
            mu = np.exp(eta := test @ coef)
        logs, means = logs + eta, means + mu
    centroid = np.exp(logs / replicates)
    bias2 = 2 * np.mean(truth * np.log(truth / centroid) - truth + centroid)
    return bias2, 2 * np.mean(means / replicates - centroid), train / replicates


def ridge_predictions(x, y, test, penalties):
    """One `eigh` for each replicate serves every penalty. Training errors come with it."""
    centre, level = x.mean(axis=1, keepdims=True), y.mean(axis=1, keepdims=True)
    x, y = x - centre, y - level
    values, vectors = np.linalg.eigh(x.mT @ x)
    along = y[:, None] @ x @ vectors
    shrunk = along / (values[:, None] + penalties[:, None])
    explained = np.sum(shrunk * (2 * along - values[:, None] * shrunk), axis=-1)
    coef = shrunk @ vectors.mT
    at_test = (coef.reshape(-1, x.shape[-1]) @ test.T).reshape(*coef.shape[:2], -1)
    at_test += level[..., None] - coef @ centre.mT
    return at_test, (np.sum(y**2, axis=1, keepdims=True) - explained) / y.shape[1]


def ridge_sweep(coef, rows, test, penalties, replicates, chunk=20):
    rng = np.random.default_rng(0)

    def draw():
        x = rng.standard_normal((chunk, rows, len(coef)))
        return ridge_predictions(x, x @ coef + rng.standard_normal((chunk, rows)), test, penalties)

    return _split_squares(draw, test @ coef, replicates // chunk)


def tweedie(rng, mean, dispersion, power):
    claims = rng.poisson(mean ** (2 - power) / (dispersion * (2 - power)))
    return rng.gamma(
        claims * (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
    )


def _split_squares(draw, target, chunks):
    first = second = train = count = 0
    for _ in range(chunks):
        errors, train_error = draw()
        errors -= target
        first += errors.sum(axis=0)
        second += np.einsum("rdm,rdm->dm", errors, errors)
        train, count = train + train_error.sum(axis=0), count + len(errors)
    bias2 = (first / count) ** 2
    return bias2.mean(axis=1), (second / count - bias2).mean(axis=1), train / count
