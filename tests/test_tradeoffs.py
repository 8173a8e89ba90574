"""What the subject teaches, to within standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close

import bvjax as bv

WORLD = bv.Simulation(
    lambda x: jnp.sin(2 * jnp.pi * x),
    lambda key, n: jax.random.uniform(key, (n,)),
    n=100,
    dispersion=0.25,
    test=np.linspace(0.05, 0.95, 40),
)


def steps(curve, name):
    """Each change from one setting to the next, in standard errors."""
    se = np.asarray(getattr(curve.se, name))
    return np.diff(getattr(curve, name)) / np.hypot(se[1:], se[:-1])


@pytest.mark.thorough
def test_a_wider_span_trades_variance_for_bias(key):
    curve = bv.sweep(bv.Loess(), WORLD, {"span": [0.2, 0.9]}, key=key, replicates=300)
    assert (steps(curve, "variance") < -4).all()
    assert (steps(curve, "bias2") > 4).all()


def test_a_shallower_tree_trades_variance_for_bias(key):
    curve = bv.sweep(bv.Tree(), WORLD, {"depth": [6, 1]}, key=key, replicates=300)
    assert steps(curve, "variance") < -4 < 4 < steps(curve, "bias2")


@pytest.mark.thorough
def test_bagging_lowers_variance(key):
    learners = {"tree": bv.Tree(6), "bag": bv.Bagging(bv.Tree(6), 15)}
    assert steps(bv.compare(learners, WORLD, key=key, replicates=60), "variance") < -4


def test_boosting_lowers_bias(key):
    curve = bv.sweep(
        bv.Boosting(bv.Tree(1), 1), WORLD, {"rounds": [1, 10, 50]}, key=key, replicates=60
    )
    assert (steps(curve, "bias2") < -4).all()


def test_more_rows_lower_variance_and_not_bias(key):
    curve = bv.sweep(bv.Polynomial(1), WORLD, {"n": [100, 1000]}, key=key)
    assert steps(curve, "variance") < -4
    assert abs(steps(curve, "bias2")) < 4


@pytest.mark.thorough
def test_the_least_norm_fit_descends_twice(key):
    """With p columns of noise on 20 rows, its variance is p / (19 − p), and then 20 / (p − 21)."""
    for columns, variance in {5: 5 / 14, 14: 14 / 5, 26: 20 / 5, 80: 20 / 59}.items():
        draw = jax.tree_util.Partial(lambda key, n, p=columns: jax.random.normal(key, (n, p)))
        world = bv.Simulation(lambda x: 0 * x[:, 0], draw, n=20)
        result = bv.decompose(bv.Ridge(0, intercept=False), world, key=key)
        assert abs(result.variance - variance) < 4 * result.se.variance


def test_degrees_up_to_24_stay_accurate_in_float32(key, float32):
    x = np.random.default_rng(0).uniform(size=500).astype(np.float32)
    world = bv.Simulation(WORLD.truth, x, dispersion=0.25)
    curve = bv.sweep(bv.Polynomial(), world, {"degree": range(25)}, key=key, replicates=50)
    y = bv.replicate(bv.Polynomial(), world, lambda _, data: data.y, key=key, replicates=50)
    q = np.linalg.qr(np.polynomial.legendre.legvander(2 * x.astype(float) - 1, 24))[0]
    fits = np.cumsum((np.asarray(y, float) @ q)[:, :, None] * q.T, axis=1)
    close(curve.pointwise.centroid, fits.mean(axis=0), atol=1e-4)
    close(curve.variance, fits.var(axis=0, ddof=1).mean(axis=1), 1e-4)
