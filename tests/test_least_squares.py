import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.linear_model import Ridge
from support import close

import bvjax as bv

rng = np.random.default_rng


@pytest.mark.thorough
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(30, 4), (8, 20), (9000, 10)], ids=["small", "wide", "tall"])
def test_ridge_equals_scikit_learn(shape, intercept, precision):
    x = (rng(0).normal(size=shape) + 1) * np.logspace(-1, 2, shape[1])
    y, weight = rng(1).normal(size=len(x)) + x[:, 1], rng(2).uniform(0.5, 2, len(x))
    model = bv.Ridge(3, intercept=intercept).fit(bv.Data(x, y, weight))
    peer = Ridge(3, fit_intercept=intercept, solver="svd").fit(x, y, weight)
    close(model.predict(x + 1), peer.predict(x + 1), atol=precision)
    close(np.r_[model.intercept, model.coef], np.r_[peer.intercept_, peer.coef_], atol=precision)


@pytest.mark.parametrize("shape", [(8, 20), (30, 4), (9000, 10)], ids=["wide", "small", "tall"])
def test_no_penalty_gives_the_least_norm(shape, precision):
    x, y = rng(0).normal(size=shape), rng(1).normal(size=shape[0])
    x[:, -1] = 2 * x[:, 0]
    expected = np.linalg.pinv(x - x.mean(axis=0), rcond=1e-10) @ (y - y.mean())
    close(bv.Ridge(0).fit(bv.Data(x, y)).coef, expected, atol=precision)


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_wide_ridge_gradients_equal_finite_differences(penalty):
    x, y, direction = rng(0).normal(size=(5, 9)), rng(1).normal(size=5), rng(2).normal(size=(5, 9))

    def coef(step):
        return bv.Ridge(penalty).fit(bv.Data(x + step * direction, y)).coef

    close(jax.jacrev(coef)(0.0), (coef(1e-6) - coef(-1e-6)) / 2e-6, 1e-6, 1e-8)


def test_the_least_norm_fit_keeps_second_derivatives_in_the_callers_loop():
    x = rng(0).normal(size=(5, 9))
    y = rng(1).normal(size=(2, 5))
    direction = rng(2).normal(size=(5, 9))

    def size(step):
        coef = jax.lax.map(lambda y: bv.Ridge(0).fit(bv.Data(x + step * direction, y)).coef, y)
        return jnp.sum(coef**2)

    both = jax.jit(lambda step: jax.jvp(jax.grad(size), (step,), (1.0,)))
    close(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, 1e-5)


def test_ridge_gradient_at_repeated_singular_values(precision):
    gradient = jax.grad(lambda x: bv.Ridge(2, intercept=False).fit(bv.Data(x, [3, 6])).coef.sum())
    close(gradient(jnp.eye(2)), [[1 / 3, 0], [1, 2 / 3]], atol=precision)


def test_ridge_with_no_columns_is_the_mean():
    close(bv.Ridge().fit(bv.Data(np.zeros((3, 0)), [1, 2, 6])).intercept, 3)


def test_polynomial_summary_equals_statsmodels():
    x, y, weight = rng(0).uniform(1, 3, 40), rng(1).normal(size=40), rng(2).uniform(1, 2, 40)
    data = bv.Data(x, y, weight)
    peer = sm.WLS(y, np.vander(x, 4, increasing=True), weight).fit()
    for learner in [
        bv.Polynomial(3),
        bv.Ridge(0, basis=lambda x: x[:, None] ** jnp.arange(1, 4)[None]),
    ]:
        summary = learner.fit(data).summary(data)
        close(summary.coef, peer.params, 1e-8)
        close(summary.std_error, peer.bse, 1e-8)
        close([summary.deviance, summary.dispersion], [peer.ssr, peer.scale])


def test_a_quadratic_in_calendar_years(precision):
    close(
        bv.Polynomial(2).fit(bv.Data(range(2020, 2025), [4, 1, 0, 1, 4])).predict([2025]),
        9,
        precision,
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("degree", "draw"), [(0, "uniform"), (24, "uniform"), (8, "lognormal")])
def test_batches_of_polynomials_stay_accurate(degree, draw, precision):
    x = getattr(rng(0), draw)(size=(4, 500)).astype(np.float32).astype(float)
    y, middle = np.sin(6 * x) + rng(1).normal(size=x.shape), np.linspace(0.3, 0.9, 7)
    models = jax.vmap(lambda x, y: bv.Polynomial(degree).fit(bv.Data(x, y)))(x, y)
    expected = [
        np.polynomial.Legendre.fit(*pair, degree)(middle) for pair in zip(x, y, strict=True)
    ]
    close(models.predict(middle), expected, atol=precision)


@pytest.mark.thorough
@pytest.mark.parametrize(("law", "rows", "degree"), [("lognormal", 100, 6), ("normal", 500, 24)])
def test_a_polynomial_that_float32_cannot_follow_to_an_outlier_fails(law, rows, degree):
    rng = np.random.default_rng(0)
    x, y = np.float32([getattr(rng, law)(size=(400, rows)), rng.normal(size=(400, rows))])

    def fitted(x, y):
        return bv.Polynomial(degree).fit(bv.Data(x, y)).predict(x)

    expected = jax.vmap(fitted)(x, y)
    assert np.isfinite(expected).all()
    with jax.enable_x64(False):
        found = np.asarray(jax.vmap(fitted)(x, y))
    is_fitted = np.isfinite(found[:, 0])
    assert 0.3 < is_fitted.mean() < 1
    close(found[is_fitted], np.asarray(expected)[is_fitted], 0, 0.05)


def test_powers_beyond_the_distinct_points_are_aliased(precision):
    x, y = np.array([0.1, 0.1, 0.7, 0.7, 1.3]), np.array([0, 2, 1, 3, 5])
    model = bv.Polynomial(5).fit(bv.Data(x, y))
    batch = jax.vmap(lambda x: bv.Polynomial(5).fit(bv.Data(x, y)))(np.stack([x, x]))
    assert model.aliased.tolist() == batch.aliased[1].tolist() == [False, False, True, True, True]
    close([model.predict([1.9]), batch.predict([1.9])[1]], 10, precision)


def test_polynomial_takes_one_variable():
    with pytest.raises(ValueError, match="one variable"):
        bv.Polynomial().fit(bv.Data(np.ones((3, 2)), [1, 2, 3]))
    with pytest.raises(ValueError, match="`degree` must be a Python integer"):
        bv.Polynomial(1.5)
