"""Means over replicates, with their standard errors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import finite_or_zero, without_gradient
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree
from bvjax._base.status import OUT_OF_RANGE


class Estimate(Pytree):
    """A mean over replicates, with each group's share of its error to first order.

    The squares of the `errors` sum to the squared standard error, and estimates from the same
    replicates combine linearly, which is what pairs a comparison.
    """

    value: Float[Array, "..."]
    errors: Float[Array, "groups ..."]


class Estimates(Pytree):
    """How a learner's predictions scatter, over the replicates that did not fail."""

    centroid: Estimate | None  # its errors are in the natural parameter
    variance: Estimate | None  # the plug-in one
    train_error: Estimate | None
    heavy_tailed: Bool[Array, ""]
    status_counts: Int[Array, " causes"]  # replicates that succeeded, then by cause of failure
    # The plug-in variances among the "seeds" of one training set, and the "draws" of one design.
    within: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    # What more it takes to merge them with those of other replicates:
    count: Float[Array, " groups"] | None = None
    drift: Array | None = None  # the mean natural parameter, less the centroid's
    largest: Array | None = None  # distance of a replicate from the centroid
    # Where means are positive: the first two moments of the predictions about the centroid.
    powers: dict[str, Array] = dataclasses.field(default_factory=dict)

    @classmethod
    def certain(cls, centroid: Array, variance: Array, train_error: Array | None) -> Estimates:
        """Figures that were computed, not sampled."""
        figures = jax.tree.map(
            lambda value: Estimate(value, jnp.zeros((0, *value.shape))),
            (centroid, variance, train_error),
        )
        return cls(
            figures[0], figures[1], figures[2], jnp.array(False), jnp.zeros(OUT_OF_RANGE + 1, int)
        )


def mean_of_groups(
    sums: Float[Array, "groups learners ..."], count: Float[Array, "groups ..."]
) -> Estimate:
    """Each learner's mean, with the errors of a jackknife over groups of unequal size."""
    mean = sums.sum(axis=0, keepdims=True) / count.sum(axis=0, keepdims=True)
    if len(sums) == 1:  # which leaves no other to compare with
        return Estimate(mean[0], xp.zeros_like(sums).swapaxes(0, 1))
    errors = (sums - count * mean) / xp.sqrt(_jackknife_divisor(count)).astype(sums.dtype)
    return Estimate(mean[0], without_gradient(errors).swapaxes(0, 1))


def sums_of_groups(estimate: Estimate, count: Float[Array, "groups learners"]) -> Array:
    """The inverse of `mean_of_groups`."""
    count = count.reshape(*count.shape, *[1] * (estimate.value.ndim - 1))
    scatter = estimate.errors.swapaxes(0, 1) * xp.sqrt(finite_or_zero(_jackknife_divisor(count)))
    return finite_or_zero(count * estimate.value[None] + scatter.astype(count.dtype))


def _jackknife_divisor(count: Array) -> Array:
    """The square of what divides a group's deviation: infinite for an empty or only group."""
    size, groups = count.sum(axis=0, keepdims=True), (count > 0).sum(axis=0, keepdims=True)
    return xp.where((count > 0) & (count < size), count * (size - count) * groups, np.inf)
