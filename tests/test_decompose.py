"""The terms against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import FAMILIES, agrees, close, mean_agrees, regression

import bvjax as bv
from benchmarks.coverage import optimized

GRID = np.linspace(-1, 1, 30)


def sine(x):
    return jnp.sin(jnp.pi * x)


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_the_terms_add_up_to_the_deviance_of_fresh_outcomes(family, key):
    x, mean, _, weight = regression(family)
    world = bv.Simulation(lambda _: mean, x, family=family, dispersion=0.5, weight=weight)
    learner = bv.GLM(family, penalty=5)
    result = bv.decompose(learner, world, key=key, replicates=400)
    models, y = bv.replicate(learner, world, model_and_outcomes, key=key, replicates=400)
    predictions, share = models.predict(x), weight / weight.sum()

    close(result.noise + result.bias2 + result.variance, result.total)
    close(result.explainable, family.deviance(mean, predictions).mean(axis=0) @ share, 1e-7)
    close(result.pointwise.centroid, family.centroid(predictions), 1e-7)
    close(result.train_error, family.deviance(y, predictions).mean(axis=0) @ share, 1e-7)
    mean_agrees(family.deviance(np.roll(y, 1, axis=0), predictions) @ share, result.total)


def model_and_outcomes(model, data):
    return model, data.y


@pytest.mark.thorough
@pytest.mark.parametrize(("degree", "bias2", "variance"), [(4, 0, 4 / 3), (0, 8, 4 / 15)])
def test_the_two_extremes(degree, bias2, variance, key):
    world = bv.Simulation(lambda x: 2 * x, np.repeat(np.arange(1, 6), 3), dispersion=4)
    result = bv.decompose(bv.Polynomial(degree), world, key=key, replicates=20_000)
    exact = bv.exact(bv.Polynomial(degree), world)
    for name, expected in {"noise": 4, "bias2": bias2, "variance": variance}.items():
        agrees(result, name, expected)
        close(getattr(exact, name), expected, atol=1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [bv.Ridge(3), bv.GLM(bv.Gaussian(), penalty=3)], ids=repr)
def test_least_squares_on_a_fixed_design(learner, key):
    x, _, _, weight = regression(bv.Gaussian(), rows=25)
    test = np.random.default_rng(5).normal(size=(7, 3))
    world = bv.Simulation(lambda x: x[:, 0] ** 2, x, dispersion=2, weight=weight, test=test)
    design = np.c_[np.ones(25), x]
    solve = np.linalg.solve(design.T * weight @ design + np.diag([0, 3, 3, 3]), design.T * weight)
    smoother, residual = np.c_[np.ones(7), test] @ solve, np.eye(25) - design @ solve
    expected = {
        "noise": 2,
        "bias2": np.mean((smoother @ x[:, 0] ** 2 - test[:, 0] ** 2) ** 2),
        "variance": np.mean(smoother**2 @ (2 / weight)),
        "train_error": np.average(
            (residual @ x[:, 0] ** 2) ** 2 + residual**2 @ (2 / weight), weights=weight
        ),
    }
    result, exact = bv.decompose(learner, world, key=key, replicates=5000), bv.exact(learner, world)
    for name, value in expected.items():
        agrees(result, name, value)
        close(getattr(exact, name), value)


@pytest.mark.thorough
def test_a_gamma_mean(key):
    # The mean of n draws is Gamma of shape k = n / dispersion, with harmonic mean μ(k − 1) / k.
    world = bv.Simulation(lambda _: 3.0, np.zeros((5, 0)), family=bv.Gamma(), dispersion=0.5)
    result, k = bv.decompose(bv.GLM(bv.Gamma()), world, key=key, replicates=40_000), 10
    agrees(result, "noise", 2 * (np.log(2) - special.digamma(2)))
    agrees(result, "bias2", 2 * (1 / (k - 1) - np.log(k / (k - 1))))
    agrees(result, "variance", 2 * (special.digamma(k) - np.log(k - 1)))


def coverage(results, expected, name):
    return np.mean(np.abs(getattr(results, name) - expected) <= 2 * getattr(results.se, name))


@pytest.mark.thorough
@pytest.mark.parametrize("degree", [1, 3, 9])
def test_two_standard_errors_cover_the_truth(degree, key):
    world = bv.Simulation(lambda x: jnp.exp(x), GRID, test=[-1, 0.4])
    learner = bv.Polynomial(degree)
    results = optimized(
        jax.vmap(lambda key: bv.decompose(learner, world, key=key, replicates=200))
    )(jax.random.split(key, 1000))
    exact = bv.exact(learner, world)
    # A coverage over 1,000 runs has a standard error of 0.007.
    for name in ["variance", "total", "train_error"]:
        assert 0.915 < coverage(results, getattr(exact, name), name) < 0.975
    # Near no bias, the floor on its error is conservative.
    assert 0.915 < coverage(results, exact.bias2, "bias2") <= (0.975 if degree == 1 else 1)
    mean_agrees(results.bias2, exact.bias2)


@pytest.mark.thorough
def test_standard_errors_cover_the_sampling_of_drawn_points(key):
    world = bv.Simulation(lambda x: x, lambda key, n: jax.random.normal(key, (n,)), n=10)
    results = optimized(
        jax.vmap(lambda key: bv.decompose(bv.Polynomial(0), world, key=key, replicates=200))
    )(jax.random.split(key, 600))
    assert 0.915 < coverage(results, 1, "bias2") < 0.98
    assert 0.915 < coverage(results, 2.2, "total") < 0.98


@pytest.mark.thorough
def test_the_polynomial_study_has_the_papers_shape(key):
    world = bv.Simulation(lambda x: jnp.sin(4 * x + 0.6), np.linspace(-1, 1, 30), dispersion=0.25)
    curve = bv.sweep(bv.Polynomial(), world, {"degree": range(1, 11)}, key=key, replicates=100_000)
    assert (np.diff(curve.train_error) < 0).all()
    assert (np.diff(curve.variance) > 0).all()
    assert (np.diff(curve.bias2) < 3 * curve.se.bias2[1:]).all()
    assert 4 <= curve.settings[curve.best]["degree"] <= 6


@pytest.mark.thorough
def test_the_bootstrap_counts_variance_once(key):
    """Least squares with 200 rows, 20 columns, unit noise and no bias."""

    def study(key):
        x_key, y_key, key = jax.random.split(key, 3)
        x, y = jax.random.normal(x_key, (2200, 20)), jax.random.normal(y_key, (2200,))
        train, test = bv.Data(x[:200], y[:200]), bv.Data(x[200:], y[200:])
        learner = bv.GLM(bv.Gaussian(), intercept=False)
        result = bv.decompose(learner, bv.Bootstrap(train, test), key=key, replicates=64)
        usual = jnp.mean((test.y - result.pointwise.centroid) ** 2) + result.variance * 63 / 64
        return jnp.stack([result.total, result.variance, result.bias2_plus_noise, usual])

    figures = optimized(lambda keys: jax.lax.map(study, keys))(jax.random.split(key, 300))
    se = figures.std(axis=0) / np.sqrt(300)
    # The published figures are rounded to three places, and are simulations themselves.
    assert (
        np.abs(figures.mean(axis=0) - np.array([1.111, 0.115, 0.997, 1.226])) < 4 * se + 1e-3
    ).all()


@pytest.mark.thorough
def test_small_variance_survives_large_bias_in_float32(key, float32):
    world = bv.Simulation(lambda x: 100 * x, GRID, dispersion=1e-4)
    agrees(bv.decompose(bv.Polynomial(0), world, key=key), "variance", 1e-4 / 30)


@pytest.mark.thorough
def test_other_losses_leave_unknown_terms_out(key):
    counts = bv.Simulation(lambda x: 5 + x, GRID, family=bv.Poisson(), weight=4)
    close(bv.decompose(bv.Polynomial(), counts, key=key, loss=bv.Gaussian()).noise, 5 / 4)
    other = bv.decompose(bv.Polynomial(), counts, key=key, loss=bv.Gamma())
    assert other.noise is other.total is other.train_error is other.se.total is None
    assert other.explainable > 0


@pytest.mark.thorough
@pytest.mark.parametrize(("degree", "flagged"), [(1, False), (8, True)])
def test_heavy_tails_are_flagged(degree, flagged, key):
    world = bv.Simulation(sine, lambda key, n: jax.random.uniform(key, (n,), minval=-1), n=30)
    result = bv.decompose(bv.Polynomial(degree), world, key=key)
    assert result.heavy_tailed == flagged == ("Heavy tails" in repr(result))


@pytest.mark.thorough
def test_verbs_work_under_jit_vmap_and_grad(key):
    world = bv.Simulation(jnp.exp, GRID[:, None], family=bv.Poisson(), weight=5)
    world = world.replace(truth=lambda x: jnp.exp(x[:, 0]))

    def terms(penalty):
        result = bv.decompose(
            bv.GLM(bv.Poisson(), penalty=penalty), world, key=key, replicates=50, chunk=20
        )
        return jnp.stack([result.bias2, result.variance, result.train_error])

    low, high = jax.jit(jax.vmap(terms))(jnp.array([7.999, 8.001]))
    close(low, terms(7.999), 1e-7)
    close(jax.jit(jax.jacrev(terms))(8.0), (high - low) / 0.002, 1e-5)


@pytest.mark.thorough
def test_gradients_reach_the_source(key):
    def variance(verb, dispersion):
        return verb(bv.Polynomial(2), bv.Simulation(sine, GRID, dispersion=dispersion)).variance

    close(jax.jit(jax.grad(lambda phi: variance(bv.exact, phi)))(2.0), 3 / 30)
    sampled = jax.value_and_grad(lambda phi: variance(lambda *a: bv.decompose(*a, key=key), phi))(
        2.0
    )
    close(sampled[1], sampled[0] / 2)


def test_exact_refuses_what_it_cannot_do():
    data = bv.Data(GRID, GRID)
    with pytest.raises(ValueError, match="linear in y"):
        bv.exact(bv.GLM(bv.Poisson()), bv.Simulation(jnp.exp, GRID))
    for source in [bv.Bootstrap(data, data), bv.Simulation(sine, lambda k, n: jnp.ones(n), n=3)]:
        with pytest.raises(ValueError, match="fixed design"):
            bv.exact(bv.Ridge(), source)
