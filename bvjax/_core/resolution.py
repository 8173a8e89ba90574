"""Whether outcomes are so far from 0 that rounding would show in what a study measures."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import SAFE, is_traced
from bvjax._core.data import Data
from bvjax._families.family import Family
from bvjax._kernels.blocks import weighted_mean

_FAR = 100  # standard deviations of the outcomes
_MOST_ROUNDING = 0.02  # of means, as a share of the variance that is to be measured


def rounding_shows(rounding: Array, noise: Array, rows: Array) -> Array:
    """Whether a deviance from `rounding` is felt beside the variance of a mean of so many rows."""
    return rounding > _MOST_ROUNDING * noise / rows


def is_far_from_zero(data: Data) -> bool:
    """A quick look on the host, which spares usual data a compilation."""
    if is_traced(data):
        return False
    y = np.asarray(data.y, float)[np.asarray(data.prior_weight) > 0]
    return bool(abs(y.mean()) > _FAR * y.std())


@jax.jit
def is_rounded_away(loss: Family, data: Data, noise: Array | None = None) -> Array:
    """`rounding_shows` for real data. If its `noise` is not known, all its scatter counts."""
    data, noise = jax.lax.stop_gradient((data, noise))
    y = jnp.where(data.weight > 0, data.y, SAFE)
    mean = weighted_mean(y, data.share)
    variance = jnp.sum(data.share * (y - mean) ** 2)
    noise = variance / loss.variance_function(mean) if noise is None else noise
    varies = ((data.weight > 0) & (y != y[data.weight.argmax()])).any()
    is_far = varies & (mean**2 > _FAR**2 * variance)
    return is_far & rounding_shows(loss.rounding(mean), noise, data.copies.sum())
