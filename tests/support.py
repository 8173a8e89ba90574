import jax
import numpy as np
import pytest

import bvjax as bv

FAMILIES = [
    bv.Gaussian(),
    bv.Poisson(),
    bv.Gamma(),
    bv.InverseGaussian(),
    bv.Tweedie(1.5),
    bv.Binomial(),
    bv.NegativeBinomial(2.0),
]


def cases(quick, thorough):
    """Parameters of a test, of which the `thorough` ones are left to `make test-all`."""
    slow = (own if isinstance(own, tuple) else (own,) for own in thorough)
    return [*quick, *(pytest.param(*own, marks=pytest.mark.thorough) for own in slow)]


def close(actual, expected, rtol=1e-9, atol=0.0):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def trees_close(actual, expected, rtol=1e-8, atol=1e-10):
    jax.tree.map(lambda a, b: close(a, b, rtol, atol), actual, expected)


def agrees(result, name, expected, errors=4):
    """A Monte Carlo term is within some standard errors of its true value."""
    value, se = getattr(result, name), getattr(result.se, name)
    assert np.all(np.abs(value - expected) <= errors * se + 1e-12), (name, value, se, expected)


def mean_agrees(draws, expected, errors=4.5):
    draws = np.asarray(draws, float)
    se = draws.std(axis=0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - expected) <= errors * se), (draws.mean(0), expected)


def figures(result):
    names = ["noise", "bias2", "variance", "total", "bias2_plus_noise", "train_error"]
    return [getattr(result, name) for name in names], result.se, result.pointwise


def regression(family, rows=120, columns=3, seed=0):
    """Predictors, means inside every family's range, outcomes and whole weights."""
    rng = np.random.default_rng(seed)
    x, weight = rng.uniform(-1, 1, (rows, columns)), rng.integers(1, 5, rows).astype(float)
    mean = 0.5 * np.exp(x @ np.linspace(-0.2, 0.2, columns))
    y = family.sample(jax.random.key(seed), mean, 0.5, weight)
    return x, mean, np.asarray(y), weight
