"""Settings that share a program give what each gives alone."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import figures, trees_close

import bvjax as bv
from bvjax._solvers.trees.histogram import Histogram

FRAME = pd.DataFrame(bv.motor_portfolio(3000))


def each_is_as_alone(swept, pairs, key, checked=(0, -1)):
    for i in checked:
        alone = bv.decompose(*pairs[i], key=key, replicates=20)
        trees_close(figures(swept[i]), figures(alone), 1e-6)


def uniform(key, n):
    return jax.random.uniform(key, (n,), minval=-1)


def test_sizes_of_a_simulation(key, monkeypatch):
    world = bv.Simulation(jnp.sin, uniform, n=9, weight=2.0, test=np.linspace(-1, 1, 7))
    learner, over = bv.Polynomial(2), {"n": [30, 11, 50], "dispersion": [1.0, 3.0]}
    with monkeypatch.context() as patch:
        patch.setattr(bv.Polynomial, "solve", chex.assert_max_traces(bv.Polynomial.solve, n=1))
        swept = bv.sweep(learner, world, over, key=key, replicates=20)
    pairs = [(learner, world.replace(**setting)) for setting in swept.settings]
    each_is_as_alone(swept, pairs, key, checked=(0, 3))


@pytest.mark.thorough
def test_a_lasso_path_on_redrawn_designs(key):
    def draw(key, n):
        return jax.random.normal(key, (n, 8))

    source = bv.Simulation(lambda x: x[:, 0] - x[:, 1] / 2, draw, n=40)
    learner, values = bv.GLM(bv.Gaussian()), [100, 20, 5, 0, 1]
    swept = bv.sweep(learner, source, {"l1": values}, key=key, replicates=20)
    each_is_as_alone(swept, [(learner.replace(l1=own), source) for own in values], key, (1, 3, 4))


@pytest.mark.thorough
def test_depths_of_a_tree(key, monkeypatch):
    data = bv.Data(FRAME[["DrivAge", "VehAge"]], FRAME.ClaimNb / FRAME.Exposure, FRAME.Exposure)
    learner, source = bv.Tree(family=bv.Poisson()), bv.Bootstrap(*data.split(key))
    with monkeypatch.context() as patch:  # once for the data, and once for a chunk
        patch.setattr(Histogram, "grow", chex.assert_max_traces(Histogram.grow, n=2))
        swept = bv.sweep(learner, source, {"depth": [2, 4, 1, 0]}, key=key, replicates=20)
    each_is_as_alone(swept, [(learner.replace(**own), source) for own in swept.settings], key)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["plain", "lasso", "cred", "aliased"])
def test_terms_of_a_formula(kind, key, monkeypatch):
    always = {"cred": ["cred(Region)"], "aliased": ["I(2 * VehAge)"]}.get(kind, [])
    formula = " + ".join(["ClaimNb ~ Area + DrivAge + VehAge", *always])
    data = bv.Data.from_frame(FRAME, formula, exposure="Exposure")
    settings = {"lasso": {"l1": 2.0, "penalty": {"Area": 5.0}}, "cred": {"k": 30.0}}.get(kind, {})
    learner, source = bv.GLM(bv.Poisson(), **settings), bv.Bootstrap(*data.split(key))
    terms = [[*always, *own] for own in (["DrivAge"], ["VehAge", "DrivAge"], ["Area", "VehAge"])]
    with monkeypatch.context() as patch:
        traces = 2 if kind == "plain" else 5  # lean, and then careful; apart, it would be 6
        patch.setattr(bv.GLM, "pose", chex.assert_max_traces(bv.GLM.pose, n=traces))
        swept = bv.sweep(learner, source, {"terms": terms}, key=key, replicates=20)
    each_is_as_alone(swept, [(learner.replace(terms=own), source) for own in terms], key)


def test_each_set_of_terms_needs_its_margins(key):
    data = bv.Data.from_frame(FRAME, "ClaimNb ~ Area * VehGas")
    over = {"terms": [["Area", "VehGas", "Area:VehGas"], ["Area:VehGas"]]}
    with pytest.raises(ValueError, match="without"):
        bv.sweep(bv.GLM(bv.Poisson()), bv.KFold(data), over, key=key)


def test_designs_of_other_widths_keep_their_own_programs(key):
    def normal(width):
        return lambda key, n: jax.random.normal(key, (n, width))

    world = bv.Simulation(lambda x: x[:, 0], normal(1), n=40)
    samplers = [world.replace(x=normal(width)).sampler(key) for width in (1, 3)]
    assert samplers[0].alike(samplers, 32) is samplers
