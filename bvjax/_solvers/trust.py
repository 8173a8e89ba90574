"""Rounding tolerances that the linear solvers share."""

import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import float_type

MOST_ROUNDING = 1e-3  # of η, as a share of what a fit can explain
_MOST_STORED_ROUNDING = 0.03  # as a share of the part of a column that others do not explain


def flatness() -> float:
    """A column depends on others if they explain all but this share of its length."""
    return max(4 * float(jnp.finfo(float_type()).eps), 1e-12)


def is_lost_in_rounding(whitened_rounding: Array, total_weight: Array) -> Array:
    """Whether a direction is hardly more than the rounding of stored values, given its square."""
    return whitened_rounding * total_weight > _MOST_STORED_ROUNDING**2


def is_cancelling(terms: Array, variation: Array) -> Array:
    """Whether columns' terms in η are so large that their rounding shows. Both are squared."""
    return jnp.finfo(terms.dtype).eps ** 2 * terms > MOST_ROUNDING**2 * variation
