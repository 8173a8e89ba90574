"""Poisson GLMs on simulated designs."""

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
from benchmarks.peers import by_numpy

_LEARNER = bv.GLM(bv.Poisson())
_FEW = 200


def _design(rows, columns):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, columns)), rng.normal(size=columns) * 0.5 / columns**0.5


def _with_constant(x):
    """In the order that BLAS likes best."""
    return np.ascontiguousarray(np.insert(x, 0, 1, axis=-1).mT).mT


def world(rows, columns):
    x, coef = _design(rows, columns)
    return bv.Simulation(lambda x: jnp.exp(x @ coef), x, family=bv.Poisson())


def fits(replicates, rows, columns, is_shared=True):
    """Fits alone, to given outcomes, under the caller's own `vmap`."""
    x, coef = _design(rows, columns)
    x = jnp.asarray(x) if is_shared else jax.random.normal(KEY, (replicates, rows, columns))
    outcomes = bv.Poisson().sample(KEY, jnp.exp(x @ coef) + jnp.zeros((replicates, 1)))

    def ours():
        fit = jax.vmap(lambda x, y: _LEARNER.fit(bv.Data(x, y)).coef, (None if is_shared else 0, 0))
        return fit(x, outcomes)

    def first(count):
        return _with_constant(np.asarray(x if is_shared else x[:count])), np.asarray(
            outcomes[:count]
        )

    def numpy(is_warm):
        design, few = first(_FEW)
        start = by_numpy.newton(design, few.mean(axis=0)) if is_warm else None
        pairs = list(zip([design] * len(few) if is_shared else design, few, strict=True))

        def loop():
            return np.array([by_numpy.newton(*pair, start) for pair in pairs])

        agree(ours()[:_FEW], loop()[:, 1:])
        return loop, len(few)

    def batched(peer, tensor, count, chunk):
        run = functools.partial(peer.poisson_fits, *map(tensor, first(count)), chunk)
        return run, lambda: agree(ours()[:count], np.asarray(run())[:, 1:])

    loops = {"NumPy loop": lambda: numpy(False)}
    loops |= {"(from the pooled fit)": lambda: numpy(True)} if is_shared else {}
    return Case(
        ours, replicates, host_peers(loops) | batched_peers(batched, rows * columns, replicates)
    )


def study(replicates, rows, columns):
    """Drawing, fitting, predicting and summing up, on one design."""
    (x, coef), source = _design(rows, columns), world(rows, columns)
    design, mean = _with_constant(x), np.exp(x @ coef)

    @functools.cache
    def sample():
        models, data = bv.replicate(_LEARNER, source, model_and_data, key=KEY, replicates=8)
        return models.coef, np.asarray(data.y)

    def numpy(start):
        agree(sample()[0], [by_numpy.newton(design, y, start)[1:] for y in sample()[1]])
        return lambda: by_numpy.poisson_study(
            lambda _: (design, mean), design, mean, _FEW, start
        ), _FEW

    def batched(peer, tensor, count, chunk):
        def check():
            theirs = peer.poisson_fits(tensor(design), tensor(sample()[1]), 8)
            agree(sample()[0], np.asarray(theirs)[:, 1:])

        return functools.partial(
            peer.poisson_study, tensor(design), tensor(mean), count, chunk
        ), check

    loops = {
        "NumPy loop": lambda: numpy(None),
        "(from the pooled fit)": lambda: numpy(by_numpy.newton(design, mean)),
    }
    return Case(
        lambda: bv.decompose(_LEARNER, source, key=KEY, replicates=replicates),
        replicates,
        host_peers(loops) | batched_peers(batched, design.size, replicates),
    )


def redrawn_study(replicates, rows, columns):
    test, coef = _design(rows, columns)
    source = bv.Simulation(
        lambda x: jnp.exp(x @ coef),
        lambda key, n: jax.random.normal(key, (n, columns)),
        n=rows,
        family=bv.Poisson(),
        test=test,
    )

    def draw(rng):
        x = rng.standard_normal((columns + 1, rows)).T
        x[:, 0] = 1
        return x, np.exp(x[:, 1:] @ coef)

    def numpy():
        models, data = bv.replicate(_LEARNER, source, model_and_data, key=KEY, replicates=8)
        pairs = zip(_with_constant(np.asarray(data.x)), np.asarray(data.y), strict=True)
        agree(models.coef, [by_numpy.newton(*pair)[1:] for pair in pairs])
        scored = _with_constant(test), np.exp(test @ coef)
        return lambda: by_numpy.poisson_study(draw, *scored, _FEW), _FEW

    return Case(
        lambda: bv.decompose(_LEARNER, source, key=KEY, replicates=replicates),
        replicates,
        {"NumPy loop": numpy},
    )
