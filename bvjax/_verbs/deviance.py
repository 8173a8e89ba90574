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
from bvjax._families.classes import as_rows, sums_to_one
from bvjax._families.family import Family
from bvjax._families.scales import LogProbabilities, Scale, Votes
from bvjax._kernels.backend import block_size
from bvjax._kernels.compiling import one_off_jit
from bvjax._kernels.sums import stored
from bvjax._results.terms import Scoring
from bvjax._sources.source import Sampler

Mean = Callable[[Points, Array | None], Array]


def rows_per_block() -> int:
    return block_size(1024)


@one_off_jit
def scoring_of(sampler: Sampler, loss: Family) -> Scoring:
    test = sampler.test
    if not sampler.knows_truth:
        return scoring_at(loss, test, None, test.y, None, sampler.test_is_sample)
    observed = sampler.observed(loss.public)
    is_sample = sampler.test_is_sample or observed is not None
    return scoring_at(
        loss,
        test,
        test.y,
        None if observed is None else observed.y,
        sampler.noise(loss.public),
        is_sample,
    )


def scoring_at(
    loss: Family,
    rows: Data,
    truth: Array | None,
    y: Array | None,
    noise: Array | None,
    is_sample: bool,
) -> Scoring:
    if loss.width:
        truth, y = jax.tree.map(lambda own: finite_or_zero(as_rows(own, loss.width)), (truth, y))
        noise = jax.tree.map(
            lambda own: jnp.where(rows.weight > 0, own, finite_or_zero(own)), noise
        )
    return Scoring(loss, rows.weight, truth, noise, y, rows.groups, is_sample)


def require_numbers(loss: Family, means: Array, rows: Data) -> Array:
    if not loss.width and means.shape[-1] != len(rows):
        raise ValueError(
            f"The model predicts {means.shape[-1]} numbers for each row, but {loss} scores one. "
            "Check the shape that `apply` gives; for classes, pass loss=bv.Categorical(classes)."
        )
    return means


def deviances(loss: Family, mean: Mean, rows: Data) -> Array:
    """Each row's unit deviance: NaN if it has weight and its mean is out of range."""
    # Such rows may hold NaN, which would reach gradients through the branch not taken.
    means = mean(*jax.tree.map(finite_or_zero, (rows.x, rows.offset)))
    return deviances_of(loss, require_numbers(loss, means, rows), rows)


def deviances_of(loss: Family, mu: Array, rows: Data) -> Array:
    """`deviances`, given the means."""
    if isinstance(loss, Scale):
        return _of_vectors(loss, mu, rows)
    y, weight, mu = aligned(rows.y, rows.prior_weight, mu)
    live = (rows.weight > 0).reshape(y.shape)
    # A row of weight 0 is scored where it can be, for the derivative in that weight.
    is_absent = (weight == 0) & loss.outcomes.holds_without_overflow(y)
    y = xp.where((weight > 0) & loss.outcomes.holds(y) | is_absent, y, SAFE)
    is_scored = live & loss.means.holds(mu) | is_absent & loss.means.holds_without_overflow(mu)
    deviance = loss.unit_deviance(y, xp.where(is_scored, mu, SAFE))
    return xp.where(is_scored, deviance, xp.where(live, np.nan, 0))


def _of_vectors(scale: Scale, values: Array, rows: Data) -> Array:
    y, values = aligned(finite_or_zero(as_rows(rows.y, scale.width)), values)
    is_scored = xp.isfinite(values).all(axis=-1)
    if isinstance(scale, LogProbabilities | Votes):
        is_scored &= sums_to_one(y)
    deviance = scale.deviance_from(y, finite_or_zero(values))
    return xp.where(is_scored, deviance, xp.where(aligned(rows.weight, deviance)[0] > 0, np.nan, 0))


def total_deviance(loss: Family, mean: Mean | Array, data: Data) -> Array:
    """Σ w·d, along the last axis of the means, or of what a function `mean` gives."""

    def weighted_sum(rows: Data, each: Array) -> Array:
        return stored(jnp.multiply(*aligned(rows.weight, each))).sum(axis=-1)

    if not callable(mean):
        return weighted_sum(data, deviances_of(loss, mean, data))
    return data.sum_blocks(
        lambda rows: weighted_sum(rows, deviances(loss, mean, rows)), rows_per_block()
    )
