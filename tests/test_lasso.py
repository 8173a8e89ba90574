import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import ElasticNet
from support import close, regression

import bvjax as bv

LASSO = bv.GLM(bv.Gaussian(), l1=3)


@pytest.mark.thorough
@pytest.mark.parametrize("penalty", [0, 2])
@pytest.mark.parametrize("shape", [(80, 10), (25, 70)], ids=["tall", "wide"])
def test_fits_equal_scikit_learn(shape, penalty, precision):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape) + rng.normal(size=(shape[0], 1))
    y = x[:, :3].sum(axis=1) + rng.normal(size=len(x))
    peer = ElasticNet((3 + penalty) / len(x), l1_ratio=3 / (3 + penalty), tol=1e-14, max_iter=10**6)
    model = LASSO.replace(penalty=penalty).fit(data := bv.Data(x, y))
    close(model.coef, peer.fit(x, y).coef_, atol=precision)
    close(model.coef == 0, peer.coef_ == 0)
    assert not model.aliased.any()
    if not penalty:
        close(model.summary(data).df_residual, len(x) - 1 - np.count_nonzero(peer.coef_))


@pytest.mark.thorough
def test_a_repeated_column_changes_no_prediction(precision):
    x, _, y, _ = regression(bv.Poisson())
    learner, twice = bv.GLM(bv.Poisson(), l1=0.5), x[:, [0, 1, 2, 0, 2]]
    expected = learner.fit(bv.Data(x, y)).predict(x)
    close(learner.fit(bv.Data(twice, y)).predict(twice), expected, precision)


def test_l1_by_term_keeps_a_level_without_claims_finite():
    frame = pd.DataFrame({"n": [2, 4, 0, 0], "f": list("AABB")})
    model = bv.GLM(bv.Poisson(), l1={"f": 1}).fit(bv.Data.from_frame(frame, "n ~ f"))
    close(model.predict(frame), [2.5, 2.5, 0.5, 0.5])


def test_the_gradient_follows_the_active_set():
    x, y = np.eye(3), np.array([5.0, -4, 1])
    learner = LASSO.replace(intercept=False)
    slopes = jax.jacrev(lambda l1, y: learner.replace(l1=l1).fit(bv.Data(x, y)).coef, (0, 1))(
        3.0, y
    )
    close(slopes[0], [-1, 1, 0])
    close(slopes[1], np.diag([1, 1, 0]))


@pytest.mark.thorough
def test_a_batch_with_differing_active_sets_equals_single_fits(key, precision):
    x, _, y, weight = regression(bv.Poisson(), rows=300, columns=8)
    data, learner = bv.Data(x, y, weight), bv.GLM(bv.Poisson(), l1=8, penalty=1)
    models, weights = bv.replicate(
        learner, bv.Bootstrap(data, data), lambda m, d: (m, d.weight), key=key, replicates=40
    )
    alone = jax.lax.map(lambda weight: learner.fit(bv.Data(x, y, weight)), weights)
    assert len(np.unique(np.asarray(alone.coef == 0), axis=0)) > 5
    close(models.coef, alone.coef, atol=max(precision, 1e-7))


@pytest.mark.thorough
def test_a_sweep_over_l1_equals_its_settings_one_by_one(key):
    x, mean, _, _ = regression(bv.Gaussian())
    world = bv.Simulation(lambda _: mean, x)
    curve = bv.sweep(LASSO, world, {"l1": [0, 3, 1e6]}, key=key, replicates=32)
    close(curve.total[1], bv.decompose(LASSO, world, key=key, replicates=32).total, 1e-7)
    close(curve.pointwise.centroid[2], jnp.mean(curve.pointwise.centroid[2]))
    with pytest.raises(ValueError, match="linear in y"):
        bv.exact(LASSO, world)


def test_legendre_columns_equal_numpys():
    x = np.linspace(2, 7, 9)
    close(
        bv.legendre(6, (2, 7))(x),
        np.polynomial.legendre.legvander((x - 4.5) / 2.5, 6)[:, 1:],
        atol=1e-14,
    )
    data = bv.Data(x, np.sin(x))
    fitted = bv.Ridge(0, basis=bv.legendre(4, (2, 7))).fit(data).predict(x)
    close(fitted, bv.Polynomial(4).fit(data).predict(x))
    with pytest.raises(ValueError, match="low < high"):
        bv.legendre(2, (1, 1))
