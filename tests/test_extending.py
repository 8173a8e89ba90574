"""Subclasses that are written from public names alone."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import agrees, close

import bvjax as bv

X = np.linspace(-1, 1, 30)
WORLD = bv.Simulation(jnp.sin, X)
PARENTS = {
    "Ridge": (bv.Ridge, (), {"penalty": [1.0, 2.0]}),
    "GLM": (bv.GLM, (bv.Gaussian(),), {"penalty": [0.0, 2.0]}),
    "Polynomial": (bv.Polynomial, (), {"degree": [1, 2]}),
    "Bagging": (bv.Bagging, (bv.Polynomial(), 3), {"size": [3, 2]}),
}


@pytest.fixture(scope="module")
def documented():
    """The classes of the manual, without its runs."""
    page = (Path(__file__).parent.parent / "docs/extending.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(re.sub(r"(?m)^print.*", "", code), names := {})
    return names


@pytest.mark.thorough
@pytest.mark.parametrize(("parent", "arguments", "over"), PARENTS.values(), ids=PARENTS)
def test_every_verb_obeys_an_overridden_solve(parent, arguments, over, key):
    class Doubled(parent):
        def solve(self, data, key):
            return super().solve(bv.Data(data.x, 2 * data.y, data.weight), key)

    learner, run = Doubled(*arguments), {"key": key, "replicates": 12}
    predictions = 2 * bv.replicate(parent(*arguments), WORLD, **run).predict(X)
    expected = 1 + np.mean((predictions - np.sin(X)[None]) ** 2)
    close(bv.replicate(learner, WORLD, **run).predict(X), predictions, 1e-6)
    close(bv.risk(learner, WORLD, **run), expected, 1e-6)
    close(bv.sweep(learner, WORLD, over, **run).total[0], expected, 1e-6)


def test_an_empty_subclass_is_its_parent():
    class Mine(bv.Ridge):
        pass

    assert repr(Mine().replace(penalty=3)).startswith("Mine(penalty=3")
    close(bv.exact(Mine(3), WORLD).total, bv.exact(bv.Ridge(3), WORLD).total)


def test_the_manuals_learner(documented, key):
    learner = documented["ShrunkMean"](0.8)
    result = bv.decompose(learner, documented["world"], key=key)
    agrees(result, "bias2", 0.2**2)
    agrees(result, "variance", 0.8**2 / 4)
    close(learner.fit(bv.Data(np.zeros((2, 3)), [1, 3])).predict(np.ones((1, 3))), 1.6)


@pytest.mark.thorough
def test_the_manuals_source(documented, key):
    source = documented["HeavyTails"](10.0)
    result = bv.decompose(bv.Polynomial(2), source, key=key)
    agrees(result, "total", 1.25 * (1 + 3 / 30))
    close(bv.risk(bv.Polynomial(2), source, key=key), result.total)


@pytest.mark.thorough
def test_a_source_without_a_truth_scores_outcomes(key):
    class Draws(bv.Sampler):
        def draw(self, key, index):
            return bv.Data(X, jax.random.normal(jax.random.fold_in(key, index), X.shape))

    class Noise(bv.Source):
        def sampler(self, key):
            return Draws(bv.Data(X, np.ones(30)), None)

    result = bv.decompose(bv.Ridge(), Noise(), key=key)
    assert result.bias2 is None
    agrees(result, "bias2_plus_noise", 1)
    assert bv.tune(bv.Ridge(), Noise(), key=key).risk < result.total


@pytest.mark.thorough
def test_the_manuals_family(documented, key):
    family, run = documented["family"], {"key": key, "replicates": 400}
    ours = bv.decompose(bv.GLM(family), documented["claims"], **run)
    plain = documented["claims"].replace(truth=lambda x: 3 + x, family=bv.Gamma())
    expected = bv.decompose(bv.GLM(bv.Gamma(), link="identity"), plain, **run)
    close(ours.noise, expected.noise, 1e-6)
    agrees(ours, "variance", expected.variance, errors=6)


def test_a_mixins_solve_is_obeyed(key):
    class Raised(bv.Learner):
        def solve(self, data, key):
            return super().solve(bv.Data(data.x, data.y + 100), key)

    class Mixed(Raised, bv.Polynomial):
        pass

    assert bv.decompose(Mixed(), WORLD, key=key, replicates=4).bias2 > 99**2


def test_a_subclass_adds_a_setting_to_its_parents(key):
    class Scaled(bv.GLM):
        factor: float = 0.5

        def solve(self, data, key):
            return super().solve(bv.Data(data.x, self.factor * data.y), key)

    learner, data = Scaled(bv.Gaussian()), bv.Data(X, X)
    close(learner.fit(data).coef, 0.5)
    close(learner.replace(factor=3.0, penalty=X @ X).fit(data).coef, 1.5)
    with pytest.raises(ValueError, match="`penalty` must be"):
        Scaled(bv.Gaussian(), penalty=-1)


def test_a_model_straight_from_solve_predicts(documented):
    close(documented["Constant"](bv.Status.OK, 2.0).predict(np.ones((3, 2))), 2)


def test_a_family_of_ones_own_need_not_know_numpy(key):
    class Mine(bv.Poisson):
        def variance_function(self, mu):
            return mu.at[...].get()

    world = bv.Simulation(lambda x: x, jnp.linspace(1, 3, 30), family=Mine())

    def variance(key):
        return bv.decompose(bv.Polynomial(), world, key=key, loss=bv.Gaussian()).variance

    close(jax.jit(variance)(key), variance(key))
    assert Mine().variance_function(mu=jnp.ones(())) == 1
