"""Derivatives of `risk`, and of the terms, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, regression

import bvjax as bv

X, MEAN, Y, WEIGHT = regression(bv.Gamma(), rows=40)
DATA = bv.Data(X, Y, WEIGHT)
GAMMA = bv.GLM(bv.Gamma(), penalty=[1, 2, 3], l1=[0, 0, 50])
SOURCES = {
    "simulation": bv.Simulation(lambda x: 2 + jnp.exp(x[:, 0]), X, dispersion=0.2),
    "bootstrap": bv.Bootstrap(DATA, bv.Data(-X, Y)),
    "kfold": bv.KFold(DATA, repeats=2),
}


def along_a_line(function, inputs):
    """`function` of one number, which moves every float leaf that is not 0."""
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), inputs)
    return lambda t: function(*jax.tree.map(lambda a, d: a * (1 + t * d), inputs, direction))


def check_two_orders(function, h=1e-3):
    """One program gives the value, the slope in both modes, and the curvature."""
    both = jax.jit(lambda t: jax.jvp(jax.value_and_grad(function), (t,), (1.0,)))
    (_, slope), (forward, curvature) = both(0.0)
    differences = (np.array(both(h)[0]) - np.array(both(-h)[0])) / (2 * h)
    close(slope, differences[0], 1e-4, 1e-4)
    close(forward, slope, 1e-8)
    close(curvature, differences[1], 1e-3, 1e-5)
    return curvature


@pytest.mark.thorough
@pytest.mark.parametrize("name", SOURCES)
def test_risk_is_the_total_and_has_two_derivatives(name, key):
    options = {"key": key, "replicates": 20, "chunk": 4}
    total = bv.decompose(GAMMA, SOURCES[name], **options).total
    close(bv.risk(GAMMA, SOURCES[name], **options), total, 1e-8)
    check_two_orders(along_a_line(lambda *a: bv.risk(*a, **options), (GAMMA, SOURCES[name])))


@pytest.mark.thorough
@pytest.mark.parametrize("verb", ["risk", "decompose", "exact"])
def test_every_term_has_two_derivatives_in_either_mode(verb, key):
    def terms(learner, world):
        if verb == "risk":
            return bv.risk(learner, world, key=key, replicates=20, chunk=8)
        options = {} if verb == "exact" else {"key": key, "replicates": 20, "chunk": 8}
        result = getattr(bv, verb)(learner, world, **options)
        return result.noise + 3 * result.bias2 + 30 * result.variance + 2 * result.train_error

    world = bv.Simulation(lambda x: x[:, 0] ** 2, X, weight=WEIGHT, dispersion=0.3)
    function = along_a_line(terms, (bv.Ridge(4), world))
    curvature = check_two_orders(function)
    close(jax.jit(jax.grad(jax.grad(function)))(0.0), curvature, 1e-7, 1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize("verb", ["replicate", "the caller's", "sweep"])
def test_loops_over_fits_keep_second_derivatives(verb, key):
    options = {"key": key, "replicates": 6, "chunk": 3}

    def figure(data):
        source = bv.Bootstrap(data, DATA)
        if verb == "the caller's":
            outcomes = jnp.stack([data.y, data.y**2])
            coef = jax.lax.map(lambda y: bv.Ridge().fit(bv.Data(data.x, y)).coef, outcomes)
            return jnp.sum(coef**2)
        if verb == "replicate":
            return jnp.sum(bv.replicate(bv.Ridge(), source, **options).coef ** 2)
        curve = bv.sweep(bv.GLM(bv.Gamma()), source, {"penalty": [1, 9]}, **options)
        return jnp.sum(curve.total + 30 * curve.variance)

    check_two_orders(along_a_line(figure, (DATA,)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "learner",
    [
        bv.GLM(bv.Tweedie(1.5)),
        *(bv.GLM(bv.Binomial(), link=link) for link in ("probit", "cloglog")),
    ],
    ids=["tweedie", "probit", "cloglog"],
)
def test_gradients_under_links_that_are_not_canonical(learner, key):
    x, _, y, weight = regression(learner.family)
    source = bv.KFold(bv.Data(x, y, weight))
    both = jax.value_and_grad(lambda p: bv.risk(learner.replace(penalty=p), source, key=key))
    close(both(5.0)[1], (both(5.01)[0] - both(4.99)[0]) / 0.02, 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "verb", [bv.risk, lambda *a, **k: bv.decompose(*a, **k).variance], ids=["risk", "terms"]
)
def test_memory_under_grad_does_not_grow_with_replicates(verb, key):
    world = bv.Simulation(lambda x: x[:, 0], X)

    def scratch(replicates):
        slope = jax.grad(
            lambda p: verb(bv.Ridge(p), world, key=key, replicates=replicates, chunk=256)
        )
        return jax.jit(slope).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10**6) < 1.1 * scratch(10**3)


@pytest.mark.thorough
def test_a_failure_gives_nan_and_not_a_flat_gradient(key):
    world = bv.Simulation(lambda x: 0.1 + 0 * x[:, 0], X[:5], family=bv.Poisson())
    both = jax.value_and_grad(
        lambda p: bv.risk(bv.GLM(bv.Poisson(), penalty=p), world, key=key, replicates=12)
    )
    with pytest.warns(RuntimeWarning, match="risk is NaN.*SEPARATED"):
        assert np.isnan(both(1.0)).all()


def test_what_has_no_gradient_or_no_total_is_named(key):
    def risk(scale, loss=None):
        world = bv.Simulation(lambda x: scale + x, X[:, 0], family=bv.Poisson())
        return bv.risk(bv.Polynomial(), world, key=key, loss=loss)

    with pytest.raises(ValueError, match="discrete"):
        jax.grad(risk)(9.0)
    with pytest.raises(ValueError, match="explainable"):
        risk(9.0, bv.Gamma())
