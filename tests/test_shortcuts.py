"""Each quick method gives what the plain one does, and gives way where it could not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, regression

import bvjax as bv
from bvjax._kernels.bits import fold_in, integers
from bvjax._kernels.sorting import argsort
from bvjax._kernels.unroll import with_unrolled_hashes
from bvjax._solvers import quick


def rewritten(function, argument):
    traced = jax.make_jaxpr(function)(argument)
    program = with_unrolled_hashes(traced.jaxpr)
    assert str(program) != str(traced.jaxpr)
    return jax.jit(lambda value: jax.core.eval_jaxpr(program, traced.consts, value)[0])(argument)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_random_bits_are_those_of_jax(dtype, key):
    def bits(key):
        return jax.random.bits(key, (7, 3), dtype)

    np.testing.assert_array_equal(rewritten(bits, key), bits(key))


def test_keys_are_those_of_jax(key):
    ours, theirs = (
        jax.vmap(fold, (None, 0))(key, np.arange(50)) for fold in (fold_in, jax.random.fold_in)
    )
    assert (ours == theirs).all()
    assert (fold_in(key, np.arange(50)) == jax.random.split(key, 50)).all()


@pytest.mark.parametrize("bound", [1, 7, 65_536, 678_013])
def test_integers_are_those_of_jax(bound, key):
    ours = jax.jit(integers, static_argnums=1)(key, 999, np.int32(bound))
    np.testing.assert_array_equal(ours, jax.random.randint(key, (999,), 0, bound, "int32"))


def test_a_redrawn_truth_keeps_its_gradient(key):
    def mean_outcome(a):
        truth = jax.tree_util.Partial(lambda a, x: jnp.sin(a * x), a)
        world = bv.Simulation(truth, lambda key, n: jax.random.normal(key, (n,)), n=9, dispersion=0)
        rows = bv.replicate(bv.Polynomial(), world, lambda _, rows: rows, key=key, replicates=3)
        return rows.y.mean(), rows.x

    slope, x = jax.grad(mean_outcome, has_aux=True)(0.7)
    close(slope, np.mean(x * np.cos(0.7 * x)))


def test_values_that_differ_in_their_last_bits_are_sorted():
    values = np.r_[1 + np.arange(9)[::-1] * 2.0**-52, -3, -0.0, 0]
    assert (np.diff(values[jax.jit(argsort)(values)]) >= 0).all()


@pytest.mark.thorough
@pytest.mark.parametrize("family", [bv.Gamma(), bv.Gaussian(), bv.Binomial()], ids=repr)
def test_only_plain_fits_skip_the_safeguards(family, precision):
    x, _, y, weight = regression(family, rows=300)
    learner, twins = bv.GLM(family), np.c_[x[:, :2], x[:, 0] + 1e-3 * x[:, 2]]
    attempt = jax.jit(lambda x: quick.attempt(learner.pose(bv.Data(x, y, weight))[1]))
    fit, is_sound = attempt(x + 100)
    assert is_sound
    assert not attempt(twins)[1]
    expected = learner.fit(bv.Data(x + 100, y, weight)).coef
    close(fit.coef[1:] / fit.scaling.spread, expected, 0, 3 * precision)


@pytest.mark.thorough
@pytest.mark.parametrize("gap", [1, 1e-6], ids=["plain", "nearly collinear"])
def test_a_ridge_sweep_equals_its_single_fits(gap, key):
    def draw(key, n):
        x = jax.random.normal(key, (n, 3))
        return x.at[:, 1].set(x[:, 0] + gap * x[:, 1]) + 5

    world = bv.Simulation(lambda x: x[:, 0], draw, n=25, test=draw(key, 4))
    run, penalties = {"key": key, "replicates": 6}, [0, 0.5, 30]
    swept = bv.sweep(bv.Ridge(), world, {"penalty": penalties}, **run)
    for result, penalty in zip(swept, penalties, strict=True):
        at_test, error = bv.replicate(
            bv.Ridge(penalty), world, jax.tree_util.Partial(scores, world.test), **run
        )
        close(
            [result.variance, result.train_error],
            [at_test.var(0, ddof=1).mean(), error.mean()],
            1e-7,
        )


def scores(test, model, data):
    return model.predict(test), jnp.mean((model.predict(data.x) - data.y) ** 2)
