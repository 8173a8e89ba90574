"""Tuned values against closed forms, and against fine grids."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import cases, close

import bvjax as bv


def balanced():
    """Ten rows in two levels with means ±1, and noise variance k = 6."""
    return bv.Simulation(lambda x: 2 * x - 1, np.arange(10) % 2, dispersion=6)


def portfolio(family, rows=600):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(12, size=rows), "b": rng.integers(8, size=rows)})
    mean = np.exp(rng.normal(0, 0.3, 12)[frame.a] + rng.normal(0, 0.1, 8)[frame.b])
    frame["w"] = rng.integers(1, 4, rows)
    return frame.assign(y=np.asarray(family.sample(jax.random.key(1), mean, 1, frame.w)))


def no_worse_than_a_grid(found, source, name, grid, key, **options):
    assert found.converged
    curve = bv.sweep(
        found.learner, source, {name: [found.learner.setting(name), *grid]}, key=key, **options
    )
    assert curve.total[0] <= np.nanmin(curve.total) * (1 + 1e-8)
    return curve.total[0]


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["float64", "float32"], indirect=True)
def test_a_balanced_simulation_gives_n_over_n_plus_k(key, precision):
    options, world = {"key": key, "replicates": 40_000}, balanced()
    by_z = bv.tune(bv.Credibility(2), world, "z", **options)
    # The best Z for these replicates is a ratio of means, whose standard error is 0.002.
    close(by_z.learner.z, 10 / 16, atol=4 * 0.002)
    by_k = bv.tune(bv.Credibility(2), world, "k", **options)
    close(5 / (5 + by_k.learner.k), by_z.learner.z, 1e-4)
    assert by_z.converged
    assert by_k.converged
    assert by_z.risk != by_z.history[-1]
    close(by_z.risk, bv.exact(by_z.learner, world).total, atol=4 * 0.005)
    assert "Converged" in repr(by_z)


@pytest.mark.thorough
@pytest.mark.parametrize("start", [0, 1e-8, 1, 1e9])
def test_ridge_finds_its_closed_form_from_any_start(start, key, precision):
    """With one column x, the best prediction is a multiple of the least-squares one."""
    x, y = np.array([1.0, 2, 3]) * 1e3, np.array([2.0, 3, 7])
    source = bv.Bootstrap(bv.Data(x, y), bv.Data([1e3], [1.5]))
    found = bv.tune(bv.Ridge(start, intercept=False), source, key=key, replicates=8)
    close(found.learner.penalty, x @ y / 1.5e-3 - x @ x, 1e-3)
    assert found.converged


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("truth", "z"), [(jnp.zeros_like, 0), (lambda x: 1e4 * x, 1)], ids=["0", "1"]
)
def test_an_optimum_on_a_bound_counts_as_converged(truth, z, key):
    world = balanced().replace(truth=truth)
    for name in ("z", "k"):
        found = bv.tune(bv.Credibility(2), world, name, key=key, replicates=40_000)
        assert found.converged
        close(found.learner.fit(bv.Data([0, 1], [0, 1], 5)).z, z, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("family", [bv.Poisson(), bv.Gamma(), bv.Tweedie(1.5)], ids=repr)
def test_a_k_for_each_factor_beats_a_fine_grid(family, key):
    data = bv.Data.from_frame(portfolio(family), "y ~ cred(a) + cred(b)", weight="w")
    found = bv.tune(bv.GLM(family), source := bv.KFold(data), "k", key=key)
    grid = [{"a": a, "b": b} for a in np.geomspace(1, 100, 12) for b in np.geomspace(1, 1e5, 12)]
    close(found.risk, no_worse_than_a_grid(found, source, "k", grid, key), 1e-8)
    assert (np.diff(found.history) <= 1e-12).all()


@pytest.mark.thorough
def test_workers_compensation_needs_a_k_in_the_millions(data_folder, key):
    frame = pd.read_csv(data_folder / "WorkersComp.csv")
    data = bv.Data.from_frame(frame, "LOSS ~ cred(CL)", exposure="PR")
    for learner in (bv.Credibility(121, k=1), bv.GLM(bv.Tweedie(1.5), k=1)):
        found = bv.tune(learner, source := bv.KFold(data), "k", key=key)
        no_worse_than_a_grid(found, source, "k", np.geomspace(1, 1e12, 100), key)
        assert 1e5 < found.learner.k < 1e9


@pytest.mark.parametrize(
    "learner", cases([bv.Ridge()], thorough=[bv.GLM(bv.Gaussian())]), ids=["ridge", "glm"]
)
def test_one_penalty_for_columns_of_very_different_size(learner, key, float32):
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(size=200) * 1e9, rng.integers(2, size=200)]
    source = bv.KFold(bv.Data(x, x[:, 1] + 0.1 * rng.normal(size=200)))
    found = bv.tune(learner.replace(), source, key=key)
    assert found.converged
    assert found.risk <= bv.risk(learner.replace(penalty=0.01), source, key=key) * (1 + 1e-5)


@pytest.mark.thorough
def test_the_fresh_risk_is_that_of_the_tuned_learner(key, float32):
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(size=200) * 1e12, rng.integers(2, size=200)]
    world = bv.Simulation(lambda x: x[:, 1], x, dispersion=0.01)
    found = bv.tune(bv.Ridge(), world, key=key)
    exact = bv.exact(found.learner, world)
    # The error of three coefficients is a chi-square, averaged over 1,000 replicates.
    close(found.risk, exact.total, atol=4 * exact.explainable * (2 / 3000) ** 0.5)


@pytest.mark.thorough
def test_l1_and_a_penalty_for_each_column(key):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 8))
    world = bv.Simulation(lambda x: x[:, 0] - x[:, 1] / 2, x, test=rng.normal(size=(99, 8)))
    options = {"key": key, "replicates": 100}
    lasso = bv.tune(bv.GLM(bv.Gaussian()), world, "l1", **options)
    no_worse_than_a_grid(lasso, world, "l1", np.geomspace(0.1, 100, 60), **options)
    each = bv.tune(bv.GLM(bv.Gaussian(), penalty=np.ones(8)), world, **options)
    assert each.converged
    assert each.history[-1] < lasso.history[-1]
    assert each.learner.penalty[:2].max() < 20 < each.learner.penalty[2:].min()
    net = bv.tune(bv.GLM(bv.Gaussian()), world, ["penalty", "l1"], **options)
    assert net.history[-1] <= lasso.history[-1] * (1 + 1e-6)


class Scaled(bv.Learner):
    """The mean, times gain / (gain + 1), plus a shift. It knows no scale for either."""

    gain: jax.Array
    shift: jax.Array

    def __init__(self, gain, shift):
        self._set(gain=jnp.asarray(gain), shift=jnp.asarray(shift))

    def solve(self, data, key, head_start=None):
        y = data.y * self.gain / (self.gain + 1) + self.shift
        return bv.Polynomial(0).fit(bv.Data(data.x, y, data.weight))


@pytest.mark.thorough
@pytest.mark.parametrize("start", [3e-8, 3e8])
def test_any_leaf_of_any_learner(start, key):
    source = bv.Bootstrap(bv.Data([0, 1], [3, 5]), bv.Data([0], [3]))
    close(bv.tune(Scaled(start, 0.0), source, "gain", key=key, replicates=8).learner.gain, 3, 1e-3)
    close(bv.tune(Scaled(1.0, -7.0), source, "shift", key=key, replicates=8).learner.shift, 1, 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", [optax.adam(0.02), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_any_optax_optimizer(optimizer, key):
    expected = bv.tune(bv.Credibility(2), balanced(), "z", key=key).learner.z
    found = bv.tune(bv.Credibility(2), balanced(), "z", optimizer, key=key)
    assert found.converged
    close(found.learner.z, expected, 1e-3)


def test_a_search_that_is_cut_short_says_so(key):
    found = bv.tune(bv.Credibility(2), balanced(), "z", optax.sgd(1e-6), 3, key=key)
    assert not found.converged
    assert len(found.history) == 4
    assert "Did not converge" in repr(found)


@pytest.mark.thorough
def test_it_backs_off_from_failures(key):
    """Under Poisson loss Z = 1 fails, since some level has no claims."""
    world = bv.Simulation(lambda x: 0.4 + 9 * x, np.arange(8) % 2, family=bv.Poisson())
    found = bv.tune(bv.Credibility(2, z=1), world, "z", key=key)
    assert found.converged
    assert 0.8 < found.learner.z < 1
    assert np.isfinite(found.risk)


@pytest.mark.thorough
def test_bad_use_is_named(key):
    source = bv.KFold(bv.Data(np.arange(10), np.arange(10) ** 2))
    faults = {
        r"`degree` has no gradient.*bv.sweep": (bv.Polynomial(), source, "degree"),
        "Did you mean 'penalty'": (bv.Ridge(), source, "penality"),
        r"cred\(\) terms": (bv.GLM(bv.Gaussian()), source, "k"),
        "`z` is given": (bv.Credibility(2, z=1), balanced(), "k"),
        "no gradient in penalty": (bv.Ridge(), bv.KFold(bv.Data(np.ones(9), np.arange(9)))),
    }
    for message, arguments in faults.items():
        with pytest.raises(ValueError, match=message):
            bv.tune(*arguments, key=key)
    with pytest.raises(bv.FitError, match=r"every value.*outside the range"):
        bv.tune(
            bv.Credibility(2), balanced().replace(truth=jnp.exp), "z", key=key, loss=bv.Poisson()
        )
