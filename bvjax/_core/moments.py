"""Streaming moments of predictions, in memory that does not depend on their number.

For any anchor a, E d(a, g) = d(a, c) + E d(c, g), where c is the centroid. So plain sums of
θ(g) − θ(a) and of d(a, g) give both the centroid and the variance. The anchor is itself a
prediction, which keeps the subtraction from cancelling.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._core.arrays import SAFE
from bvjax._core.blocks import dot
from bvjax._core.family import Family
from bvjax._core.pytree import Pytree, evolve, select
from bvjax._core.status import OUT_OF_RANGE, Status

# Replicate i belongs to group i mod GROUPS, whatever the chunks. Their scatter gives the errors.
GROUPS = 32


class Estimate(Pytree):
    """A mean over replicates, with each group's share of its error to first order.

    The squares of the `errors` sum to the squared standard error, and estimates from the same
    replicates combine linearly, which is what pairs a comparison.
    """

    value: Float[Array, "*points"]
    errors: Float[Array, "groups *points"]


class Spread(Pytree):
    """How a learner's predictions scatter, over the replicates that did not fail."""

    centroid: Estimate  # its errors are in the natural parameter
    variance: Estimate  # the plug-in one
    train_error: Estimate | None
    heavy_tailed: Bool[Array, ""]
    outcomes: Int[Array, " causes"]  # replicates by cause of failure, the first being none


class Tally(Pytree):
    """Running sums over replicates. `share` is each point's weight, and sums to 1."""

    anchor: Float[Array, " points"]
    outcomes: Int[Array, " causes"]
    count: Float[Array, " groups"]
    natural: Float[Array, "groups points"]
    deviance: Float[Array, "groups points"]
    train_error: Float[Array, " groups"]
    farthest: Float[Array, " points"]
    farthest_distance: Float[Array, ""]

    @classmethod
    def empty(cls, points: int) -> "Tally":
        anchor, sums = jnp.full(points, SAFE, float), jnp.zeros((GROUPS, points))
        outcomes, groups = jnp.zeros(OUT_OF_RANGE + 1, int), jnp.zeros(GROUPS)
        return cls(anchor, outcomes, groups, sums, sums, groups, anchor, -jnp.ones(()))

    def add(
        self,
        loss: Family,
        share: Float[Array, " points"],
        first: Int[Array, ""],
        wanted: Bool[Array, " chunk"],
        status: Int[Array, " chunk"],
        predictions: Float[Array, "chunk points"],
        train_error: Float[Array, " chunk"],
    ) -> "Tally":
        """Add the `wanted` ones of a chunk of replicates, numbered from `first`."""
        predictions = jnp.where(share > 0, predictions, SAFE)
        outside = dot(jnp.where(loss.means.holds(predictions), 0, 1).astype(share.dtype), share) > 0
        cause = jnp.where((status == Status.OK) & outside, OUT_OF_RANGE, status)
        ok = wanted & (cause == Status.OK)

        is_first = (self.outcomes[Status.OK] == 0) & ok.any()
        anchor = jnp.where(is_first, jax.lax.stop_gradient(predictions[ok.argmax()]), self.anchor)
        predictions = jnp.where(ok[:, None], predictions, anchor)  # so a failure adds 0
        deviance = loss.unit_deviance(anchor, predictions)
        distance = jnp.where(ok, dot(deviance, share), -1)
        is_farther = distance.max() > self.farthest_distance
        causes = (cause[:, None] == jnp.arange(len(self.outcomes))) & wanted[:, None]
        return Tally(
            anchor,
            self.outcomes + causes.sum(axis=0),
            _add_by_group(self.count, first, ok.astype(share.dtype)),
            _add_by_group(self.natural, first, loss.natural_gap(predictions, anchor)),
            _add_by_group(self.deviance, first, deviance),
            _add_by_group(self.train_error, first, jnp.where(ok, train_error, 0)),
            jnp.where(is_farther, predictions[distance.argmax()], self.farthest),
            jnp.maximum(distance.max(), self.farthest_distance),
        )

    def merge(self, loss: Family, share: Array, other: "Tally") -> "Tally":
        """The tally of both sets of replicates."""
        self, other = select(self.count.any(), (self, other), (other, self))
        other_anchor = jnp.where(other.count.any(), other.anchor, self.anchor)
        other_farthest = jnp.where(other.count.any(), other.farthest, self.anchor)
        candidates = jnp.stack([self.farthest, other_anchor, other_farthest])
        distance = dot(loss.unit_deviance(self.anchor, candidates), share)
        moved = evolve(other, anchor=other_anchor)._anchored_at(loss, self.anchor)
        return evolve(
            jax.tree.map(jnp.add, self, moved),
            anchor=self.anchor,
            farthest=candidates[distance.argmax()],
            farthest_distance=distance.max(),
        )

    def spread(self, loss: Family, share: Array) -> Spread:
        total = self.count.sum()
        centroid = loss.from_natural_gap(self.natural.sum(axis=0) / total, self.anchor)
        natural = self._estimate(self.natural)
        variance = self._estimate(self._anchored_at(loss, centroid).deviance)

        suspects = jnp.stack([self.anchor, self.farthest])
        largest = dot(loss.unit_deviance(centroid, suspects), share).max()
        heavy_tailed = largest > 1.5 * jnp.sqrt(total) * dot(variance.value, share)
        train_error = self._estimate(self.train_error)
        centre = Estimate(centroid, natural.errors)
        return Spread(centre, variance, train_error, heavy_tailed & (largest > 0), self.outcomes)

    def _anchored_at(self, loss: Family, anchor: Array) -> "Tally":
        """d(b, g) = d(b, a) + d(a, g) + 2(a − b)(θ(g) − θ(a)) moves the anchor from a to b."""
        count = self.count[:, None]
        cross = 2 * (self.anchor - anchor) * self.natural
        return evolve(
            self,
            anchor=anchor,
            natural=self.natural + count * loss.natural_gap(self.anchor, anchor),
            deviance=self.deviance + cross + count * loss.unit_deviance(anchor, self.anchor),
        )

    def _estimate(self, sums: Array) -> Estimate:
        """The mean, with the errors of a jackknife over groups of unequal size."""
        total, groups = self.count.sum(), (self.count > 0).sum()
        mean = sums.sum(axis=0) / total
        pairs = jnp.where(self.count > 0, self.count * (total - self.count) * groups, jnp.inf)
        errors = (sums.T - self.count * mean[..., None]) / jnp.sqrt(pairs)
        return Estimate(mean, jax.lax.stop_gradient(errors.T))


def _add_by_group(sums: Array, first: Array, values: Array) -> Array:
    """Add each of `values` to its replicate's group. `first` is a multiple of their number."""
    size = len(values)
    if size > GROUPS:
        padded = jnp.pad(values, [(0, -size % GROUPS)] + [(0, 0)] * (values.ndim - 1))
        values = padded.reshape(-1, *sums.shape).sum(axis=0)
    if size % GROUPS == 0:
        return sums + values
    return sums.at[(first + jnp.arange(len(values))) % GROUPS].add(values, unique_indices=True)
