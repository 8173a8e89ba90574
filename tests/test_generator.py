"""Sources from any function, and several sets of outcomes on each design."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import agrees, close

import bvjax as bv

X = np.linspace(-1, 1, 20)
LAGS = abs(np.subtract.outer(np.arange(20), np.arange(20)))


def covariance(rho):
    """Noise that is correlated, and grows along x."""
    return np.outer(2 + X, 2 + X) * rho**LAGS


def draw(key, rho):
    return bv.Data(X, X**2 + jnp.linalg.cholesky(covariance(rho)) @ jax.random.normal(key, (20,)))


def variance_of_a_line(rho):
    design = np.c_[np.ones(20), X]
    hat = design @ np.linalg.pinv(design)
    return jnp.trace(hat @ covariance(rho) @ hat) / 20


def test_correlated_and_uneven_noise_match_least_squares(key):
    source = bv.Generator(draw, bv.Data(X, X), truth=X**2, noise=(2 + X) ** 2, rho=0.1)
    result = bv.sweep(bv.Polynomial(1), source, {"rho": [0, 0.8]}, key=key, replicates=4000)
    agrees(result, "variance", np.array([variance_of_a_line(rho) for rho in (0.0, 0.8)]))
    agrees(result, "bias2", np.var(X**2))
    close(result.noise, np.mean((2 + X) ** 2))


@pytest.mark.thorough
def test_settings_have_gradients_and_compile_once(key, compiles_nothing):
    def risk(rho):
        source = bv.Generator(draw, bv.Data(X, X), truth=X**2, noise=lambda rho: rho, rho=rho)
        return bv.risk(bv.Polynomial(1), source, key=key, replicates=4000)

    high = risk(0.5001)
    with compiles_nothing():
        low = risk(0.4999)
    close(slope := jax.grad(risk)(0.5), (high - low) / 2e-4, 1e-6)
    close(slope, 1 + jax.grad(variance_of_a_line)(0.5), 0.05)


def test_outcomes_give_the_total_with_or_without_a_truth(key):
    test, run = draw(jax.random.key(5), 0.5), {"key": key, "replicates": 30}
    plain, known = (bv.Generator(draw, test, truth=own, rho=0.5) for own in (None, X**2))
    fits = bv.replicate(bv.Polynomial(1), plain, **run).predict(X)
    first, second = (bv.decompose(bv.Polynomial(1), own, **run) for own in (plain, known))
    totals = first.total, second.total, bv.risk(bv.Polynomial(1), known, **run)
    close(totals, np.mean((fits - test.y[None]) ** 2))
    assert first.bias2 is None and second.noise is None
    close(second.explainable, np.mean((fits - X[None] ** 2) ** 2))


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (lambda key: (X, X), {}, r"`draw\(key\)` must be a bv.Data"),
        (lambda key: bv.Data(np.c_[X, X], X), {}, r"`test.x` has shape \(20,\)"),
        (lambda key: bv.Data(X, np.c_[X, X]), {}, r"outcomes of shape \(20, 2\)"),
        (lambda key: bv.Data(X, X), {"truth": X[:5]}, r"`truth` has shape \(5,\)"),
        (lambda key: bv.Data(X, X), {"noise": 1}, "Pass that too"),
    ],
)
def test_mistakes_are_named(function, keywords, message, key):
    with pytest.raises(ValueError, match=message):
        bv.decompose(bv.Ridge(), bv.Generator(function, bv.Data(X, X), **keywords), key=key)


@pytest.mark.thorough
def test_draws_part_the_risk_of_ridgeless_regression(key):
    """Hastie and others (2022): given the design, bias² is 2.5 and the variance about 1."""
    slopes = np.full(200, (5 / 200) ** 0.5)
    points = 200**0.5 * np.eye(200)
    world = bv.Simulation(
        lambda x: x @ slopes, lambda key, n: jax.random.normal(key, (n, 200)), n=100, test=points
    )
    result = bv.decompose(bv.Ridge(0, intercept=False), world, key=key, replicates=200, draws=4)
    for name, value in {
        "bias2": 1.25,
        "variance_design": 1.25,
        "variance_outcome": 100 / 99,
    }.items():
        agrees(result, name, value)


def test_draws_go_with_seeds(key):
    def train(data, key):
        return data.x.mean() + 2 * data.y.mean() + 3 * jax.random.normal(key)

    learner = bv.Custom(train, lambda level, x: level + 0 * x)
    world = bv.Simulation(
        jnp.zeros_like, lambda key, n: jax.random.normal(key, (n,)), n=1, test=[0.0]
    )
    result = bv.decompose(learner, world, seeds=2, draws=3, key=key, replicates=8000)
    for name, value in {"design": 1, "outcome": 13, "seed": 9, "data": 5}.items():
        agrees(result, f"variance_{name}", value)
    with pytest.raises(ValueError, match="redrawn"):
        bv.decompose(learner, bv.Simulation(jnp.sin, X), draws=2, key=key)


def test_the_best_learner_can_be_traced(key):
    def best(dispersion):
        world = bv.Simulation(lambda x: x, X, dispersion=dispersion)
        return bv.sweep(
            bv.Ridge(), world, {"penalty": [0.1, 50]}, key=key, replicates=50
        ).best_learner

    chosen = jax.jit(best)
    assert [float(chosen(own).penalty) for own in (0.1, 100.0)] == [0.1, 50]
