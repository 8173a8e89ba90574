"""bvjax against itself: the cost of a gradient, and of ten times the work."""

import jax
import jax.numpy as jnp
import numpy as np

import bvjax as bv
from benchmarks.case import KEY, Case
from benchmarks.cases import poisson


def _against(name, ours, other, replicates=1):
    return Case(ours, replicates, {name: lambda: (other, replicates)})


def risk_gradient(columns):
    """A ratio of 0.33 means a gradient at three times the cost of the value."""
    world, penalty = poisson.world(2000, columns), jnp.full(100, 10.0) if columns == 100 else 10.0

    def risk(penalty):
        return bv.risk(bv.GLM(bv.Poisson(), penalty=penalty), world, key=KEY, replicates=2000)

    return _against("the value", lambda: jax.grad(risk)(penalty), lambda: risk(penalty), 2000)


def tenfold(rows, replicates):
    """A Poisson study of 20 columns, with one of its sizes times ten."""

    def study(rows, replicates):
        world = poisson.world(rows, 20)
        return lambda: bv.decompose(bv.GLM(bv.Poisson()), world, key=KEY, replicates=replicates)

    return _against("a tenth of it", study(4000 * rows, 2000 * replicates), study(4000, 2000))


def territory_fit(rows):
    """One fit with a credibility factor of 20 rows a level. The peer is a tenth of the work."""
    import pandas as pd

    def fit_of(rows):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({"t": rng.integers(rows // 20, size=rows), "x": rng.normal(size=rows)})
        frame["a"], frame["y"] = (
            rng.choice(list("abcdef"), rows),
            rng.poisson(np.exp(np.sin(frame.t) / 2) / 5),
        )
        data = bv.Data.from_frame(frame, "y ~ x + a + cred(t)")
        return lambda: bv.GLM(bv.Poisson(), k=8).fit(data)

    return _against("a tenth of it", fit_of(rows), fit_of(rows // 10))
