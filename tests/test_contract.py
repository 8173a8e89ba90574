"""What every learner must do. A new learner is one line in LEARNERS."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, figures, regression, trees_close

import bvjax as bv


def cubic(x):
    return jnp.stack([x, x**2, x**3], axis=1)


LEARNERS = {
    "polynomial": lambda: bv.Polynomial(3),
    "ridge": lambda: bv.Ridge(2, basis=cubic),
    "poisson": lambda: bv.GLM(bv.Poisson(), penalty=2, l1=0.3, basis=cubic),
    "gamma": lambda: bv.GLM(bv.Gamma(), penalty=[1, 2, 3], basis=cubic),
}
POINTS = np.linspace(-1, 1, 5)


@pytest.fixture(params=LEARNERS)
def learner(request):
    return LEARNERS[request.param]()


@functools.cache
def arrays(seed=0):
    x, _, y, weight = regression(bv.Gamma(), rows=40, columns=1, seed=seed)
    return {"x": x[:, 0], "y": y, "weight": weight, "offset": 0.1 * np.cos(9 * x[:, 0])}


def predict(learner, arrays):
    return learner.fit(bv.Data(**arrays)).predict(POINTS)


def world():
    return bv.Simulation(jnp.exp, arrays()["x"], family=bv.Gamma(), dispersion=0.01, test=POINTS)


def test_bare_equals_jit(learner):
    close(jax.jit(predict)(learner, arrays()), predict(learner, arrays()))


@pytest.mark.parametrize("varied", [["y"], ["weight", "offset"], ["x", "y"]], ids="+".join)
def test_vmap_equals_a_loop(learner, varied):
    sets = [{name: arrays(seed)[name] for name in varied} for seed in range(6)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *sets)
    models = jax.vmap(lambda own: learner.fit(bv.Data(**arrays() | own)))(stacked)
    close(models.predict(POINTS), [predict(learner, arrays() | own) for own in sets], 1e-8)


def test_gradients_equal_finite_differences(learner):
    inputs, rng = (learner, arrays()), np.random.default_rng(1)
    direction = jax.tree.map(
        lambda leaf: rng.normal(size=np.shape(leaf)) * (np.asarray(leaf) != 0), inputs
    )

    def along(step):
        return jnp.sum(predict(*jax.tree.map(lambda a, d: a + step * d, inputs, direction)) ** 2)

    slope, h = jax.jit(jax.grad(along)), 1e-5
    close(slope(0.0), (along(h) - along(-h)) / (2 * h), 1e-6)
    close(jax.jit(jax.jacfwd(slope))(0.0), (slope(h) - slope(-h)) / (2 * h), 1e-5)


def test_chunk_size_does_not_matter(learner, key):
    usual, small = (
        bv.decompose(learner, world(), key=key, replicates=70, chunk=c) for c in (None, 3)
    )
    trees_close(figures(small), figures(usual), 1e-7)


def test_new_settings_compile_nothing(learner, key, compiles_nothing):
    def use(learner):
        predict(learner, arrays())
        return bv.decompose(learner, world(), key=key, replicates=70).total

    settings = (
        {"penalty": (3 * np.asarray(learner.penalty)).astype(int).tolist()}
        if hasattr(learner, "penalty")
        else {}
    )
    before = use(learner)
    with compiles_nothing():
        after = use(learner.replace(**settings))
    assert (float(after) != float(before)) == bool(settings)


def test_rows_of_weight_zero_count_for_nothing(learner):
    junk = {"x": [np.nan, 1e30], "y": [np.nan, -5], "weight": [0, 0], "offset": [np.inf, np.nan]}
    padded = {name: np.r_[values, junk[name]] for name, values in arrays().items()}
    close(predict(learner, padded), predict(learner, arrays()))


def test_a_bad_replicate_leaves_its_neighbours_alone(learner):
    y = np.stack([arrays()["y"], np.r_[np.nan, arrays()["y"][1:]]])

    def good(weight, batch):
        models = jax.vmap(lambda y: learner.fit(bv.Data(arrays()["x"], y, weight)))(batch)
        return models.predict(POINTS)[0].sum(), models

    gradient, models = jax.jit(jax.grad(good, has_aux=True))(arrays()["weight"], y)
    assert models.status.tolist() == [bv.Status.OK, bv.Status.INVALID]
    assert np.isnan(models.predict(POINTS)[1]).all()
    alone = jax.grad(lambda w: predict(learner, arrays() | {"weight": w, "offset": None}).sum())
    close(gradient, jax.jit(alone)(arrays()["weight"]), 1e-6, 1e-10)


def test_float32_agrees(learner):
    expected, inputs = predict(learner, arrays()), arrays()
    with jax.enable_x64(False):
        narrow = predict(learner.replace(), inputs)
    assert narrow.dtype == np.float32
    close(narrow, expected, 1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_products_keep_full_precision_on_accelerators(learner, platform, key, float32):
    learner, data = learner.replace(), bv.Data(**arrays())

    def total(learner):
        return bv.decompose(learner, bv.Bootstrap(data, data), key=key, replicates=8).variance

    traced = jax.jit(jax.value_and_grad(total)).trace(learner)
    products = re.findall(
        r"stablehlo.dot_general.*", traced.lower(lowering_platforms=(platform,)).as_text()
    )
    assert products
    assert all("HIGHEST" in product for product in products)
