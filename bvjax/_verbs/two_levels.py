"""`credibility_risk`: Brady and Brockmeier's formula for two levels."""

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._core.arrays import NON_NEGATIVE, POSITIVE, PROPORTION, Numbers, as_setting
from bvjax._core.entry import entry_point
from bvjax._core.families import Gaussian
from bvjax._core.moments import Spread
from bvjax._results.decomposition import Decomposition, conclude
from bvjax._results.terms import Evidence, Scoring


@entry_point
def credibility_risk(z: Numbers, n: Numbers, within: Numbers, between: Numbers) -> Decomposition:
    """The squared error of credibility `z` on `n` rows from two equally likely levels.

    The levels' means are ±√between, and `within` is the noise variance. With k = within / between,
    the total is least at z = (n + 1) / (n + 1 + k). Arrays broadcast, and give leading axes.
    """
    settings = (
        as_setting(z, "z", PROPORTION),
        as_setting(n, "n", POSITIVE),
        as_setting(within, "within", NON_NEGATIVE),
        as_setting(between, "between", NON_NEGATIVE),
    )
    return conclude(_evidence(*jnp.broadcast_arrays(*settings)))


@jax.jit
def _evidence(z: Array, n: Array, within: Array, between: Array) -> Evidence:
    if z.ndim:
        return jax.vmap(_evidence)(z, n, within, between)
    truth, ones = jnp.sqrt(between) * jnp.array([-1, 1]), jnp.ones(2)
    variance = (2 * within * z + (within + between) * (1 - z) ** 2) / n
    scoring = Scoring(Gaussian(), ones, truth, within * ones, ddof=0)
    return Evidence(scoring, Spread.certain(z * truth, variance * ones, None))
