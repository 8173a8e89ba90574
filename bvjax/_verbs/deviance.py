"""Scoring predictions on rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import SAFE, aligned, finite_or_zero
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._families.family import Family
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import dot
from bvjax._results.terms import Scoring
from bvjax._sources.source import Sampler

Mean = Callable[[Points, Array | None], Array]


def rows_per_block() -> int:
    return block_size(1024)


def scoring_of(sampler: Sampler, loss: Family) -> Scoring:
    test = sampler.test
    known = (
        {"truth": test.y, "noise": sampler.noise(loss)} if sampler.knows_truth else {"y": test.y}
    )
    return Scoring(loss, test.weight, **known, groups=test.groups, is_sample=sampler.test_is_sample)


def deviances(loss: Family, mean: Mean, rows: Data) -> Array:
    """Each row's unit deviance: NaN if it has weight and its mean is out of range."""
    # Such rows may hold NaN, which would reach gradients through the branch not taken.
    return _deviances(loss, mean(*jax.tree.map(finite_or_zero, (rows.x, rows.offset))), rows)


def _deviances(loss: Family, mu: Array, rows: Data) -> Array:
    y, weight, mu = aligned(rows.y, rows.prior_weight, mu)
    live = (rows.weight > 0).reshape(y.shape)
    # A row of weight 0 is scored where it can be, for the derivative in that weight.
    is_absent = (weight == 0) & loss.outcomes.holds_mildly(y)
    y = jnp.where((weight > 0) & loss.outcomes.holds(y) | is_absent, y, SAFE)
    is_scored = live & loss.means.holds(mu) | is_absent & loss.means.holds_mildly(mu)
    deviance = loss.unit_deviance(y, jnp.where(is_scored, mu, SAFE))
    return jnp.where(is_scored, deviance, jnp.where(live, jnp.nan, 0))


def total_deviance(loss: Family, mean: Mean | Array, data: Data) -> Array:
    """Σ w·d, along the last axis of the means, or of what a function `mean` gives."""
    if not callable(mean):
        return dot(_deviances(loss, mean, data), data.weight)

    def summand(rows: Data) -> Array:
        return jnp.multiply(*aligned(rows.weight, deviances(loss, mean, rows))).sum(axis=-1)

    return data.sum_blocks(summand, rows_per_block())
