"""The code that an accelerator runs: on one if there is one, and in any case on the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import FAMILIES, close, figures, trees_close
from test_contract import LEARNERS, arrays, narrowed, world

import bvjax as bv
from bvjax._kernels import backend, blocks, sums
from bvjax._kernels.entry import entry_point


@pytest.fixture
def as_accelerator(monkeypatch):
    """Call it to switch. What was traced for one back end must not serve the other."""

    def switch():
        monkeypatch.setattr(backend, "platform", lambda: "gpu")
        jax.clear_caches()

    yield switch
    jax.clear_caches()


@pytest.mark.thorough
def test_large_blocks_give_the_same_answers(as_accelerator, key):
    def run():
        learners = [LEARNERS[name]() for name in ("ridge", "loess", "boosting")]
        rows, means = bv.Data(**arrays(learners[0])), np.geomspace(0.1, 1000, 70_000)
        sources = [bv.Bootstrap(rows, rows), bv.Bootstrap(rows, rows), world(learners[0])]
        studies = zip(learners, sources, strict=True)
        found = [figures(bv.decompose(*study, key=key, replicates=40)) for study in studies]
        return found, bv.Tweedie(1.5).sample(key, means)

    expected = run()
    as_accelerator()
    trees_close(run(), expected, 1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("size", [5, 64, 100, 5000])
def test_each_form_of_a_sum_equals_numpys(platform, size, monkeypatch):
    monkeypatch.setattr(backend, "platform", lambda: platform)
    values = jnp.asarray(np.random.default_rng(0).normal(size=(size, 3)))
    by_remainder = np.zeros((32, 3))
    np.add.at(by_remainder, (3 * size + np.arange(size)) % 32, values)
    close(sums.sum_by_remainder(values, jnp.array(3 * size), 32), by_remainder)
    close(sums.total(values), np.sum(values, axis=0))
    close(sums.running_sum(values.T), np.cumsum(values.T, axis=1))
    in_blocks = blocks.sum_short_blocks(lambda block, fresh: fresh @ block, values, 48)
    close(in_blocks, np.sum(values, axis=0))


@pytest.mark.thorough
def test_large_fits_and_their_gradients_are_the_same(as_accelerator, key, by_cell):
    frame = pd.DataFrame(bv.motor_portfolio(40_000)).assign(Town=np.arange(40_000) % 100)

    def run():
        plain, rated = (
            bv.Data.from_frame(frame, f"ClaimNb ~ Area + DrivAge{town}", exposure="Exposure")
            for town in ("", " + cred(Town)")
        )
        slope = jax.grad(lambda k: bv.GLM(bv.Poisson(), k=k).fit(rated).coef.sum())(9.0)
        return bv.GLM(bv.Poisson()).fit(plain).coef, slope

    expected = run()
    as_accelerator()
    trees_close(run(), expected, 1e-7)


@pytest.mark.thorough
def test_histograms_and_hard_replicates_are_the_same(as_accelerator, key):
    frame = pd.DataFrame(bv.motor_portfolio(3000)).assign(Rare=np.arange(3000) < 40)
    data = bv.Data.from_frame(frame, "ClaimNb ~ Area + DrivAge + Rare", exposure="Exposure")

    def run():
        learners, source = (bv.Tree(3, min_leaf=9), bv.GLM(bv.Poisson())), bv.Bootstrap(data, data)
        models = [bv.replicate(own, source, key=key, replicates=40) for own in learners]
        assert 0 < np.count_nonzero(models[1].status) < 30
        return [(own.status, own.predict(data.x)) for own in models]

    expected = run()
    as_accelerator()
    trees_close(run(), expected, 1e-6)


def paths(key):
    """Between them: each learner, family and source, and each verb that can be traced."""
    run = {"key": key, "replicates": 8, "devices": jax.devices()[:1]}
    for name in set(LEARNERS) - {"sklearn"}:
        learner = narrowed(LEARNERS[name]())

        def variance(learner, data):
            return bv.decompose(learner, bv.Bootstrap(data, data), key=key, replicates=8).variance

        yield jax.value_and_grad(variance, (0, 1)), learner, bv.Data(**arrays(learner))
    frame = pd.DataFrame(bv.motor_portfolio(400)).assign(Town=np.arange(400) % 100)
    rated = bv.Data.from_frame(frame, "ClaimNb ~ Area + cred(Town)", exposure="Exposure")
    yield jax.grad(lambda k: bv.risk(bv.GLM(bv.Poisson(), k=k), bv.KFold(rated), **run)), 9.0
    yield (lambda: bv.compare({"glm": bv.GLM(bv.Poisson(), k=9)}, bv.KFold(rated), **run).total,)
    redrawn = bv.Simulation(jnp.exp, lambda key, n: jax.random.normal(key, (n,)), n=30)
    yield (lambda: bv.replicate(bv.GLM(bv.Gaussian()), redrawn, **run).coef,)
    yield (lambda: bv.sweep(bv.Polynomial(), redrawn, {"degree": [1, 2]}, **run).total,)
    yield (lambda: bv.exact(bv.Ridge(), bv.Simulation(jnp.exp, np.arange(5.0))).total,)
    yield lambda mu: [(own.sample(key, mu), own.noise(mu)) for own in FAMILIES], jnp.full(9, 0.4)


@pytest.mark.thorough
def test_every_path_exports_at_full_precision(as_accelerator, key, float32):
    as_accelerator()
    for function, *arguments in paths(key):
        leaves, structure = jax.tree.flatten(arguments)

        def flat(*leaves, function=function, structure=structure):
            return jax.tree.leaves(function(*structure.unflatten(leaves)))

        exported = jax.export.export(jax.jit(flat), platforms=["cuda", "tpu"])(*leaves)
        products = re.findall(r"stablehlo.dot_general.*", exported.mlir_module())
        assert products
        assert all("HIGHEST" in product for product in products)


@pytest.mark.skipif(backend.is_cpu(), reason="needs an accelerator")
@pytest.mark.parametrize("name", sorted(set(LEARNERS) - {"sklearn", "bagging"}))
def test_float32_here_agrees_with_float64_on_the_cpu(name):
    learner = LEARNERS[name]()
    given = arrays(learner)
    outcomes = np.stack([arrays(learner, seed)["y"] for seed in range(50)])

    def predictions(learner):
        fit = jax.vmap(lambda y: learner.fit(bv.Data(**given | {"y": y})))
        return np.asarray(fit(outcomes).predict(given["x"]))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = predictions(narrowed(learner))
    with jax.enable_x64(False):
        close(predictions(narrowed(learner)), expected, 1e-4)


def test_forms_follow_the_device_that_runs_the_work(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cpu, asked = jax.devices("cpu")[0], entry_point(lambda *_, **__: backend.platform())
    assert asked(jnp.ones(2)) == "gpu"
    assert asked(jax.device_put(np.ones(2), cpu)) == asked(devices=[cpu]) == "cpu"
