"""JAX's own options, and a long life. All the tests run under strict rank promotion."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import close

import bvjax as bv
from bvjax._kernels import entry

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 1)), RNG.poisson(2, 40).astype(float)
SOURCES = {
    "simulation": bv.Simulation(jnp.sin, jax.random.normal, n=20),
    "bootstrap": bv.Bootstrap(bv.Data(X, Y), bv.Data(X, Y)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_any_key_gives_an_answer_that_chunks_do_not_change(source):
    def variance(key, chunk):
        return bv.decompose(bv.Polynomial(), source, key=key, replicates=32, chunk=chunk).variance

    for kind in ("rbg", "unsafe_rbg"):
        key = jax.random.key(1, impl=kind)
        close([variance(key, 16), variance(jax.random.key_data(key), 4)], variance(key, 4))
        assert variance(jax.random.key(2, impl=kind), 4) != variance(key, 4)


def test_another_default_kind_of_key():
    with jax.default_prng_impl("rbg"):
        train, test = bv.Data(X, Y).split(jax.random.PRNGKey(0))
        assert bv.exact(bv.Polynomial(), bv.Simulation(jnp.sin, X[:, 0])).variance > 0
    assert (len(train), len(test)) == (32, 8)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", [bv.Ridge(), bv.GLM(bv.Poisson(), penalty=1)], ids=repr)
def test_valid_data_passes_debug_nans(learner, key):
    x, weight = np.c_[X, X], np.arange(40) > 0
    x[0] = np.nan
    with jax.debug_nans(True):
        source = bv.Bootstrap(data := bv.Data(x, Y, weight), data)
        run = {"key": key, "replicates": 16, "chunk": 4}
        curve = bv.sweep(learner, source, {"penalty": [0, 1]}, **run)
        shown = [curve, curve[0], curve.to_frame(), curve[0].by(np.arange(40) % 2)]
        assert "nan" not in repr(shown)
        assert "coef" in repr(learner.replace(penalty=0).fit(data).summary(data))
        slope = jax.grad(lambda penalty: bv.risk(learner.replace(penalty=penalty), source, **run))
        assert np.isfinite(slope(1.0))


@pytest.mark.thorough
def test_programs_are_dropped_before_they_pile_up(monkeypatch):
    jax.clear_caches()
    gc.collect()
    monkeypatch.setattr(entry, "PROGRAMS", programs := entry._Programs())
    monkeypatch.setattr(entry, "_MOST_MAPS", 60)
    before = entry.load()
    for rows in range(10, 30):
        close(bv.Polynomial(0).fit(bv.Data(X[:rows], Y[:rows])).predict(X[:rows]), Y[:rows].mean())
    assert programs.clearings > 0
    assert entry.load() < before + 200


def test_an_optimizer_that_cannot_serve_is_named(key):
    with pytest.raises(ValueError, match="lookahead"):
        optimizer = optax.lookahead(optax.sgd(0.1), 5, 0.5)
        bv.tune(bv.Ridge(), SOURCES["bootstrap"], optimizer=optimizer, key=key)


@pytest.mark.parametrize(
    "call",
    [
        lambda: bv.Polynomial(10**6),
        lambda: bv.legendre(10**9),
        lambda: bv.Bagging(bv.Tree(), 10**9),
        lambda: bv.Boosting(bv.Tree(), 10**9),
        lambda: SOURCES["simulation"].replace(n=10**12),
        lambda: bv.GLM(bv.Gaussian()).fit(bv.Data(np.zeros((2, 10**5)), [1, 2])),
        lambda: bv.decompose(bv.Ridge(), SOURCES["bootstrap"], 10**9, key=jax.random.key(0)),
        lambda: sweep({"penalty": range(1000), "dispersion": range(1000)}),
        lambda: sweep({"penalty": range(10**12)}),
        lambda: bv.decompose_predictions(np.eye(2, 30_000)).by(np.arange(30_000)),
    ],
)
def test_too_much_is_refused_at_once(call):
    with pytest.raises(ValueError, match="at most"):
        call()


def sweep(over):
    return bv.sweep(bv.Ridge(), SOURCES["simulation"], over, key=jax.random.key(0))
