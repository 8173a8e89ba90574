"""Programs hold only what a call needs, and serve the calls that are like it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import close, figures, regression, trees_close

import bvjax as bv
from bvjax._solvers import diagnosis, lasso

X, _, Y, WEIGHT = regression(bv.Poisson(), rows=150)
POISSON = bv.GLM(bv.Poisson())


def bootstrap(rows=150, x=X, groups=None):
    data = bv.Data(x, Y, WEIGHT, groups=groups)
    return bv.Bootstrap(data.take(np.arange(rows)), data.take(np.arange(rows // 3)))


def test_sound_fits_compile_neither_the_lasso_nor_a_diagnosis(key, monkeypatch):
    jax.clear_caches()
    for module, name in [(lasso, "minimize"), (diagnosis, "running_away")]:
        monkeypatch.setattr(module, name, chex.assert_max_traces(getattr(module, name), n=0))
    source = bootstrap(140, X[:, :2])
    assert bv.decompose(POISSON, source, key=key, replicates=20).failed == 0
    assert np.isfinite(bv.risk(POISSON, source, key=key, replicates=20))
    with pytest.raises(AssertionError, match="traced"):
        POISSON.replace(l1=0.1).fit(source.data)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*replicates failed")
@pytest.mark.parametrize("trouble", ["none", "aliased", "nearly collinear", "a thin level"])
def test_a_bare_call_gives_what_a_traced_one_does(trouble, key):
    extra = {
        "none": np.cos(9 * X[:, 0]),
        "aliased": X[:, 0] + X[:, 1],
        "nearly collinear": X[:, 0] + 1e-6 * np.cos(9 * X[:, 0]),
        "a thin level": np.isin(np.arange(150), [np.argmax(Y), *np.flatnonzero(Y == 0)[:9]]),
    }
    source = bootstrap(x=np.c_[X, extra[trouble]])
    bare, traced = (run(source, key) for run in (study, TRACED))
    assert (bare.failed > 0) == (trouble == "a thin level")
    assert bare.failed == traced.failed
    trees_close(figures(bare.drop_failed()), figures(traced.drop_failed()), 1e-6)


def study(source, key):
    return bv.decompose(POISSON, source, key=key, replicates=40)


TRACED = jax.jit(study)


def test_an_l1_that_was_set_through_its_leaf_counts():
    data = bv.Data(X, Y, WEIGHT)
    moved = jax.tree.map(lambda leaf: leaf + 2, POISSON)
    close(moved.fit(data).coef, POISSON.replace(penalty=2, l1=2).fit(data).coef)


@pytest.mark.thorough
def test_other_counts_of_replicates_and_rows_compile_no_fit(key, monkeypatch):
    jax.clear_caches()
    solve = chex.assert_max_traces(bv.GLM.pose, n=2)  # the pooled fit, and a chunk
    monkeypatch.setattr(bv.GLM, "pose", solve)
    for rows, replicates in [(150, 1500), (147, 200), (135, 3000)]:
        result = bv.decompose(POISSON, bootstrap(rows), key=key, replicates=replicates)
        chex.assert_shape(result.pointwise.variance, (rows // 3,))
        assert result.replicates == replicates


@pytest.mark.thorough
@pytest.mark.parametrize("source", ["groups", "folds"])
def test_padding_changes_no_figure(source, key):
    grouped = bootstrap(groups=np.arange(150) // 4)
    source = grouped if source == "groups" else bv.KFold(grouped.data, repeats=2)
    plain, padded = (
        bv.decompose(learner, source, key=key, replicates=30)
        for learner in (bv.Ridge(basis=jnp.asarray), bv.Ridge())
    )
    chex.assert_trees_all_close(figures(padded), figures(plain), rtol=1e-9)


def test_lots_are_those_of_jax(key):
    rows = bv.Data.from_frame(pd.DataFrame({"y": np.arange(50.0)}), "y ~ 1")
    expected = np.sort(np.argsort(jax.random.bits(key, (50,), jnp.uint32))[:10])
    close(rows.split(key)[1].y, expected)
    close(jax.jit(lambda key: rows.split(key)[1].y)(key), expected)


@pytest.mark.thorough
def test_a_wide_design_is_fitted_as_under_jit(key, float32):
    x = 100 + np.random.default_rng(0).normal(size=(60, 40))
    source = bv.Bootstrap(bv.Data(x[:30], Y[:30]), bv.Data(x[30:], Y[30:60]))
    with pytest.warns(RuntimeWarning, match="overstate"):
        assert bv.decompose(bv.Ridge(0), source, key=key, replicates=20).failed == 0


@pytest.mark.thorough
def test_a_learner_inside_a_sampler_keeps_its_safeguards(key):
    class Draws(bv.Sampler):
        first: bv.GLM
        knows_truth = True

        def draw(self, key, index):
            twins = jnp.outer(self.test.x, jnp.array([1.0, 2.0]))
            return bv.Data(self.test.x, self.first.fit(bv.Data(twins, self.test.y)).predict(twins))

    class Refitted(bv.Source):
        def sampler(self, key):
            return Draws(bv.Data(X[:, 0], 3 + X[:, 0]), None, bv.GLM(bv.Gaussian()))

    close(bv.decompose(bv.Polynomial(), Refitted(), key=key, replicates=4).bias2, 0, atol=1e-20)
