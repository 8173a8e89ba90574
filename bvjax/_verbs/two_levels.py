"""`credibility_risk`: Brady and Brockmeier's formula for two levels."""

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import NON_NEGATIVE, POSITIVE, PROPORTION, Numbers, as_setting
from bvjax._core.estimates import Estimates
from bvjax._families.families import Gaussian
from bvjax._kernels.entry import entry_point
from bvjax._results.decomposition import Decomposition, summarize
from bvjax._results.terms import Scoring, Statistics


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
    return summarize(_statistics(*jnp.broadcast_arrays(*settings)))


@jax.jit
def _statistics(z: Array, n: Array, within: Array, between: Array) -> Statistics:
    if z.ndim:
        return jax.vmap(_statistics)(z, n, within, between)
    truth, ones = jnp.sqrt(between) * jnp.array([-1, 1]), jnp.ones(2)
    variance = (2 * within * z + (within + between) * (1 - z) ** 2) / n
    scoring = Scoring(Gaussian(), ones, truth, within * ones, ddof=0)
    return Statistics(scoring, Estimates.certain(z * truth, variance * ones, None))
