"""Scoring predictions on rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import SAFE, aligned, finite_or_zero
from bvjax._base.namespace import xp
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._families.family import Family
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import dot
from bvjax._kernels.compiling import minor_jit
from bvjax._results.terms import Scoring
from bvjax._sources.source import Sampler

Mean = Callable[[Points, Array | None], Array]


def rows_per_block() -> int:
    return block_size(1024)


@minor_jit
def scoring_of(sampler: Sampler, loss: Family) -> Scoring:
    test = sampler.test
    known = (
        {"truth": test.y, "noise": sampler.noise(loss)} if sampler.knows_truth else {"y": test.y}
    )
    return Scoring(loss, test.weight, **known, groups=test.groups, is_sample=sampler.test_is_sample)


def deviances(loss: Family, mean: Mean, rows: Data) -> Array:
    """Each row's unit deviance: NaN if it has weight and its mean is out of range."""
    # Such rows may hold NaN, which would reach gradients through the branch not taken.
    return deviances_of(loss, mean(*jax.tree.map(finite_or_zero, (rows.x, rows.offset))), rows)


def deviances_of(loss: Family, mu: Array, rows: Data) -> Array:
    """`deviances`, given the means."""
    y, weight, mu = aligned(rows.y, rows.prior_weight, mu)
    live = (rows.weight > 0).reshape(y.shape)
    # A row of weight 0 is scored where it can be, for the derivative in that weight.
    is_absent = (weight == 0) & loss.outcomes.holds_mildly(y)
    y = xp.where((weight > 0) & loss.outcomes.holds(y) | is_absent, y, SAFE)
    is_scored = live & loss.means.holds(mu) | is_absent & loss.means.holds_mildly(mu)
    deviance = loss.unit_deviance(y, xp.where(is_scored, mu, SAFE))
    return xp.where(is_scored, deviance, xp.where(live, np.nan, 0))


def total_deviance(loss: Family, mean: Mean | Array, data: Data) -> Array:
    """Σ w·d, along the last axis of the means, or of what a function `mean` gives."""
    if not callable(mean):
        return dot(deviances_of(loss, mean, data), data.weight)

    def summand(rows: Data) -> Array:
        return jnp.multiply(*aligned(rows.weight, deviances(loss, mean, rows))).sum(axis=-1)

    return data.sum_blocks(summand, rows_per_block())
