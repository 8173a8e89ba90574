"""The derivative in a weight of 0 is the one-sided one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, regression

import bvjax as bv
from bvjax._core.moments import Moments, Replicate

X, _, Y, WEIGHT = regression(bv.Gamma(), rows=20, columns=1)
X, WEIGHT = np.r_[X[5], X[1:, 0]], np.r_[0, WEIGHT[1:]]  # a tie, so that a tree gains no split
LEARNERS = {
    "glm": bv.GLM(bv.Gamma(), penalty=1),
    "ridge": bv.Ridge(),
    "wide": bv.Ridge(basis=lambda x: jnp.cos(jnp.outer(x + 2, jnp.arange(30)))),
    "polynomial": bv.Polynomial(2),
    "tree": bv.Tree(2),
    "boosting": bv.Boosting(bv.Ridge(), 3, family=bv.Poisson()),
    "custom": bv.Custom(
        lambda data, key: jnp.average(data.y, weights=data.weight), lambda c, x: c + 0 * x
    ),
}


def agrees_one_sidedly(function):
    step = 1e-7 * (WEIGHT == 0)
    expected = (function(WEIGHT + 2 * step) - function(WEIGHT + step)) / 1e-7
    assert abs(expected) > 1e-6
    close(jax.grad(function)(WEIGHT)[0], expected, 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("learner", LEARNERS.values(), ids=LEARNERS)
def test_of_a_fit(learner):
    agrees_one_sidedly(lambda weight: learner.fit(bv.Data(X, Y, weight)).predict(X[:2]).sum())


@pytest.mark.parametrize("level", [0, 3], ids=["seen", "new"])
def test_of_credibility(level):
    codes, learner = np.r_[level, np.arange(19) % 3], bv.Credibility(4, k=2)
    agrees_one_sidedly(lambda weight: learner.fit(bv.Data(codes, Y, weight)).premiums.sum())


@pytest.mark.thorough
@pytest.mark.parametrize("term", ["risk", "total", "variance"])
def test_of_a_scored_row(term, key):
    def figure(weight):
        source = bv.Bootstrap(bv.Data(X, Y), bv.Data(X, Y, weight))
        verb = bv.risk if term == "risk" else bv.decompose
        found = verb(bv.Polynomial(), source, key=key, replicates=4, loss=bv.Gamma())
        return found if term == "risk" else getattr(found, term)

    agrees_one_sidedly(figure)


@pytest.mark.thorough
def test_of_a_design_point():
    agrees_one_sidedly(
        lambda weight: bv.exact(bv.Ridge(), bv.Simulation(jnp.sin, X, weight=weight, test=X)).total
    )


def test_a_huge_prediction_at_a_point_of_weight_0_changes_nothing(float32):
    predictions = np.random.default_rng(0).normal(size=(64, 3)).astype("f4")
    huge = jnp.asarray(predictions * np.float32([1, 1, 1e25]))
    moments = Moments.empty(bv.Gaussian(), 1, 3).add(
        bv.Gaussian(),
        share := jnp.array([0.5, 0.5, 0]),
        jnp.int32(0),
        jnp.ones(64, bool),
        Replicate(jnp.zeros((64, 1), int), huge[:, None], jnp.zeros((64, 1)), {}),
    )
    variance = moments.estimates(bv.Gaussian(), share).variance.value[0]
    close(variance @ share, predictions[:, :2].var(axis=0).mean(), 1e-5)
