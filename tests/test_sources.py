import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import agrees, close, mean_agrees, regression, trees_close

import bvjax as bv

GRID = np.linspace(-1, 1, 12)


def uniform(key, n):
    return jax.random.uniform(key, (n,), minval=-1)


def the_data(model, data):
    return data


def training_sets(source, key, replicates=200, learner=None, **options):
    learner = learner or bv.Polynomial(0)
    return bv.replicate(learner, source, the_data, key=key, replicates=replicates, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "source",
    [
        bv.Simulation(jnp.exp, uniform, n=12, family=bv.Tweedie(1.5)),
        bv.Bootstrap(bv.Data(GRID, GRID), bv.Data(GRID, GRID)),
    ],
    ids=["simulation", "bootstrap"],
)
def test_a_replicate_depends_only_on_the_key_and_its_index(source, key):
    many = training_sets(source, key)
    few = training_sets(source, key, 7, bv.Ridge(), chunk=2)
    trees_close(few, jax.tree.map(lambda leaf: leaf[:7], many))
    assert len(np.unique(many.y * many.weight, axis=0)) > 190


@pytest.mark.thorough
@pytest.mark.parametrize("x", [GRID, uniform], ids=["fixed", "redrawn"])
@pytest.mark.parametrize("kind", [float, np.array, jnp.array, "nested"])
def test_a_changed_variable_is_never_stale(x, kind, key):
    def truth(x):
        if kind == "nested":
            return jax.jit(
                lambda x: np.full(3, level).mean() * x**0 + jnp.dot(np.zeros(3), np.ones(3))
            )(x)
        return kind(level) + 0 * x

    world = bv.Simulation(truth, x, n=12, dispersion=0)
    for level in (1.0, 2.0):
        close(
            bv.decompose(bv.Polynomial(0), world, key=key, replicates=4).pointwise.centroid, level
        )


@pytest.mark.thorough
def test_a_partial_carries_values_that_compile_nothing(key, compiles_nothing):
    def bias2(slope):
        world = bv.Simulation(
            jax.tree_util.Partial(jnp.multiply, slope), uniform, n=12, dispersion=0
        )
        return bv.decompose(bv.Polynomial(0), world, key=key, replicates=4).bias2

    one, two = jnp.array(1.0), jnp.array(2.0)
    expected = 4 * float(bias2(one))
    with compiles_nothing():
        close(bias2(two), expected)
    close(jax.grad(bias2)(two), expected)


def test_a_larger_sample_lowers_the_variance(key):
    world = bv.Simulation(lambda x: 0 * x, uniform, n=5, weight=2)
    agrees(
        bv.sweep(bv.Polynomial(0), world, {"n": [5, 50]}, key=key),
        "variance",
        np.array([0.1, 0.01]),
    )


def test_offsets_reach_the_fit_and_the_scored_points(key):
    test = bv.Data([0.5, np.nan], [0, 0], weight=[3, 0], offset=[0.25, 0])
    world = bv.Simulation(lambda x: x**2, GRID, dispersion=1e-20, offset=GRID**2, test=test)
    assert bv.decompose(bv.Polynomial(0), world, key=key, replicates=4).total < 1e-18


@pytest.mark.thorough
def test_a_resampled_fit_equals_the_fit_on_repeated_rows(key):
    x, _, y, weight = regression(bv.Gamma())
    learner, data = bv.GLM(bv.Gamma()), bv.Data(x, y, weight)
    summaries, counts = bv.replicate(
        learner,
        bv.Bootstrap(data, data),
        lambda m, d: (m.summary(d), d.count),
        key=key,
        replicates=4,
    )
    repeated = data.take(np.repeat(np.arange(len(y)), counts[3]))
    expected = learner.fit(repeated).summary(repeated)
    trees_close(jax.tree.map(lambda leaf: leaf[3], summaries), expected, 1e-7)


def test_the_bootstrap_draws_whole_groups_that_have_weight(key):
    data = bv.Data(GRID, GRID, weight=GRID < 0.5, groups=list("aaabbccccddd"))
    counts = np.asarray(training_sets(bv.Bootstrap(data, data), key, 2000).weight)
    close(counts, np.repeat(counts[:, [0, 3, 5, 9]], [3, 2, 4, 3], axis=1))
    close(counts[:, [0, 3, 5]].sum(axis=1), 3)
    mean_agrees(counts[:, :9], 1)


@pytest.mark.thorough
def test_a_fitted_model_as_the_truth(key):
    x, _, y, weight = regression(bv.Gaussian())
    data, learner = bv.Data(x, y, weight), bv.Ridge(0)
    model = learner.fit(data)
    dispersion = model.summary(data).dispersion
    result = bv.exact(learner, bv.Simulation.from_model(model, data))
    close([result.noise, result.variance], dispersion * np.array([120, 4]) / weight.sum())
    close(result.pointwise.truth, model.predict(x))
    other = bv.Simulation.from_model(model, data, dispersion=3, test=bv.Data(x[:5], y[:5]))
    close(bv.exact(learner, other).noise, 3)


@pytest.mark.thorough
def test_claim_sizes_resample_their_ratios_by_weight(key):
    rng = np.random.default_rng(0)
    weight = np.repeat([1.0, 9.0], 300)
    data = bv.Data(np.zeros((600, 0)), rng.lognormal(0, 1.5 / np.sqrt(weight)), weight)
    learner = bv.GLM(bv.Gamma())
    model = learner.fit(data)
    world = bv.Simulation.from_model(model, data)
    drawn = np.asarray(training_sets(world, key, learner=learner).y / np.exp(model.intercept))
    ratios = np.asarray(data.y).reshape(2, 300)
    ratios = ratios / ratios.mean(axis=1, keepdims=True)
    for part, own in zip(np.split(drawn, 2, axis=1), ratios, strict=True):
        close(np.unique(part), np.sort(own))
    expected = np.average(bv.Gamma().deviance(ratios.ravel(), 1), weights=weight)
    close(bv.decompose(learner, world, key=key, replicates=200).noise, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"truth": 3}, "`truth` must be a function"),
        ({"truth": lambda x: x[:, None]}, r"`truth\(x\)` has shape \(12, 1\)"),
        ({"truth": jnp.log}, r"`truth\(x\)` must be finite"),
        ({"family": bv.Poisson()}, r"above 0 under Poisson"),
        ({"x": uniform}, "pass `n`"),
        ({"x": lambda key, n: uniform(key, 5), "n": 12}, "must give n rows"),
        ({"n": 5}, "fixed design `x` has 12 rows"),
        ({"dispersion": -1}, "`dispersion` must be"),
        ({"weight": GRID}, "`weight` must be"),
        ({"test": np.ones((3, 2))}, "same columns"),
        ({"test": [np.nan]}, "`test` must be finite"),
        ({"family": bv.Binomial(), "weight": 2.5}, "must be whole"),
    ],
)
def test_bad_simulations_are_named(arguments, message, key):
    with pytest.raises(ValueError, match=message):
        bv.decompose(
            bv.Ridge(), bv.Simulation(**{"truth": jnp.sin, "x": GRID} | arguments), key=key
        )
