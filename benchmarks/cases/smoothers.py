"""Learners under squared error, each on a design of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bvjax as bv
from benchmarks.case import (
    KEY,
    Case,
    agree,
    batched_peers,
    host_peers,
    model_and_data,
)
from benchmarks.peers import by_library, by_numpy, dense


def _sine(rows, test, dispersion):
    return bv.Simulation(
        lambda x: jnp.sin(jnp.pi * x),
        lambda key, n: jax.random.uniform(key, (n,), minval=-1),
        n=rows,
        dispersion=dispersion,
        test=test,
    )


def _sample(learner, world, points, replicates=8):
    """A few training sets, and our predictions from them."""
    models, data = bv.replicate(learner, world, model_and_data, key=KEY, replicates=replicates)
    return np.asarray(data.x, float), np.asarray(data.y, float), models.predict(points)


def polynomial_sweep(replicates, rows=30, degree=10, points=100):
    test, over = np.linspace(-1, 1, points), {"degree": range(1, degree + 1)}
    world = _sine(rows, test, 0.25)
    checked = degree if jax.config.jax_enable_x64 else 3  # the peers square the condition number
    sample = functools.cache(lambda: _sample(bv.Polynomial(checked), world, test))

    def numpy():
        x, y, ours = sample()
        agree(ours, by_numpy.polynomial_predictions(x, y, test, checked)[0][:, -1])
        work = (lambda x: np.sin(np.pi * x), rows, 0.5, test, degree, 20_000)
        return lambda: by_numpy.polynomial_sweep(*work), 20_000

    def batched(peer, tensor, count, chunk):
        def check():
            x, y, ours = sample()
            theirs = dense.polynomial_fits(peer.xp, *map(tensor, (x, y, test)), checked)[0]
            agree(ours, theirs[:, -1].tolist())

        return functools.partial(
            peer.polynomial_sweep, rows, tensor(test), degree, count, chunk
        ), check

    return Case(
        lambda: bv.sweep(bv.Polynomial(), world, over, key=KEY, replicates=replicates),
        replicates,
        host_peers({"batched NumPy": numpy})
        | batched_peers(batched, 2 * degree * points, replicates),
    )


def _plane(rows, columns, points=100):
    rng = np.random.default_rng(0)
    coef, test = rng.normal(size=columns) / columns**0.5, rng.normal(size=(points, columns))
    world = bv.Simulation(
        lambda x: x @ coef, lambda key, n: jax.random.normal(key, (n, columns)), n=rows, test=test
    )
    return world, coef, test


def ridge_study(replicates, rows, columns, penalty=3.0):
    (world, coef, test), learner = _plane(rows, columns), bv.Ridge(penalty)

    def batched(peer, tensor, count, chunk):
        def check():
            x, y, ours = _sample(learner, world, test)
            arrays = map(tensor, (x[0], y[0], test))
            agree(
                ours[0],
                dense.ridge_terms(peer.xp, *arrays, penalty, peer.cholesky_solve)[0].tolist(),
            )

        work = tensor(coef), rows, tensor(test), penalty, count, chunk
        return functools.partial(peer.ridge_study, *work), check

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates),
        replicates,
        batched_peers(batched, 2 * rows * columns, replicates),
    )


def ridge_sweep(replicates, rows=200, columns=20):
    (world, coef, test), penalties = _plane(rows, columns), np.geomspace(0.01, 1000, 50)

    def numpy():
        x, y, ours = _sample(bv.Ridge(penalties[30]), world, test)
        agree(ours, by_numpy.ridge_predictions(x, y, test, penalties)[0][:, 30])
        return lambda: by_numpy.ridge_sweep(coef, rows, test, penalties, 1000), 1000

    return Case(
        lambda: bv.sweep(bv.Ridge(), world, {"penalty": penalties}, key=KEY, replicates=replicates),
        replicates,
        {"batched NumPy": numpy},
    )


def loess_study(replicates, rows=500, points=100, span=0.75):
    """Drawing, fitting, and predicting at the training and the test points."""
    test, learner = np.linspace(-0.9, 0.9, points), bv.Loess(span)
    world = _sine(rows, test, 1.0)

    def peer(surface):
        x, y, ours = _sample(learner, world, test, 50)

        def loop(surface=surface):
            return [by_library.loess(*own, test, span, surface) for own in zip(x, y, strict=True)]

        agree(ours, loop("direct"))
        return loop, 50

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates),
        replicates,
        {f"R, {way}": functools.partial(peer, way) for way in ("interpolate", "direct")},
    )


def tree_study(learner, estimators, replicates, rows=2000, columns=10):
    """The first of `estimators` makes the same model, which is checked."""
    test = np.random.default_rng(0).normal(size=(500, columns))
    world = bv.Simulation(
        lambda x: jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2],
        lambda key, n: jax.random.normal(key, (n, columns), jnp.float32),  # as scikit-learn has it
        n=rows,
        test=test,
    )

    def peer(make):
        models, data = bv.replicate(learner, world, model_and_data, key=KEY, replicates=2)
        x, y = np.asarray(data.x[0]), np.asarray(data.y[0])
        is_same = make is next(iter(estimators.values())) and not isinstance(learner, bv.Bagging)
        if (
            is_same and jax.config.jax_enable_x64
        ):  # a forest's draws differ, and rounding moves splits
            agree(models.predict(x)[0], make().fit(x, y).predict(x))
        return lambda: make().fit(x, y).predict(np.r_[x, test]), 1

    return Case(
        lambda: bv.decompose(learner, world, key=KEY, replicates=replicates),
        replicates,
        {name: functools.partial(peer, make) for name, make in estimators.items()},
    )
