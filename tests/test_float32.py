"""Float32 is right or refuses, whatever the size of the outcomes and weights."""

import jax
import numpy as np
import pytest
from support import agrees, close

import bvjax as bv

pytestmark = pytest.mark.usefixtures("float32")
RNG = np.random.default_rng(0)
X = RNG.integers(12, size=2000).astype(float)
Y, WEIGHT = RNG.gamma(4, 0.25, 2000) * (1 + X / 10), RNG.uniform(0.5, 2, 2000)
LEARNERS = {
    "ridge": bv.Ridge(0),
    "polynomial": bv.Polynomial(),
    "glm": bv.GLM(bv.Gaussian()),
    "credibility": bv.Credibility(12),
    "boosting": bv.Boosting(bv.Tree(1), 10),
    "bagging": bv.Bagging(bv.Polynomial(), 30),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ridge", "polynomial", "glm"])
def test_a_truth_far_from_zero(name, key):
    def run(level):
        world = bv.Simulation(lambda x: level + x, np.linspace(-1, 1, 2000))
        return bv.decompose(LEARNERS[name], world, key=key)

    agrees(result := run(3e4), "bias2", 0)
    agrees(result, "variance", 0.001)
    assert result.se.bias2 < 1e-5
    with pytest.raises(ValueError, match="jax_enable_x64"):
        run(1e6)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", LEARNERS.values(), ids=LEARNERS)
def test_units_do_not_matter(learner, key):
    def figures(unit=1.0, level=0.0, weight=1.0):
        data = bv.Data(X, Y * unit + level, WEIGHT * weight)
        result = bv.decompose(learner, bv.Bootstrap(data, data), key=key, replicates=32)
        return np.array([result.variance, result.total, result.se.total], float) / unit**2

    expected = figures()
    for change in ({"unit": 1e11}, {"unit": 1e-11}, {"weight": 1e11}, {"weight": 1e-11}):
        close(figures(**change), expected, 0.01)
    close(figures(level=1e4), expected, 0.02)


@pytest.mark.parametrize(("unit", "weight"), [(1e-20, 1), (1e20, 1), (1, 1e-30), (1e10, 1e10)])
def test_what_cannot_be_squared_is_refused(unit, weight):
    def status(y, weight):
        return bv.Polynomial().fit(bv.Data(X, y, weight)).status

    with pytest.raises(ValueError, match="Change their units"):
        status(Y * unit, WEIGHT * weight)
    assert jax.jit(status)(Y * unit, WEIGHT * weight) == bv.Status.INVALID
    with pytest.raises(ValueError, match="Change their units"):
        world = bv.Simulation(lambda x: unit * x, X, dispersion=0, weight=weight)
        bv.exact(bv.Polynomial(), world)


@pytest.mark.thorough
def test_real_data_whose_noise_is_rounded_away_is_refused(key):
    data = bv.Data(X, 1e6 + 100 * X + Y)
    for source in (bv.Bootstrap(data, data), bv.KFold(data)):
        with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
            assert np.isnan(bv.decompose(bv.Ridge(0), source, key=key, replicates=32).total)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        bv.risk(bv.Ridge(), bv.KFold(bv.Data(X, 4e6 + Y.round())), key=key)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_data_without_noise_is_not(key):
    line = bv.Data(X, 1 + X / 3)
    for test in (line, bv.Data(X, Y)):
        assert bv.decompose(bv.Polynomial(), bv.Bootstrap(line, test), key=key).variance < 1e-10
