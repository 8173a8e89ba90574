"""Streaming moments of predictions, in memory that does not depend on their number.

For any anchor a, E d(a, g) = d(a, c) + E d(c, g), where c is the centroid. So plain sums of
θ(g) − θ(a) and of d(a, g) give both the centroid and the variance. The anchor is itself a
prediction, which keeps the subtraction from cancelling.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._core.arrays import SAFE
from bvjax._core.blocks import Block, dot, fold_blocks, sum_blocks
from bvjax._core.families import Gaussian
from bvjax._core.family import Family
from bvjax._core.pytree import Pytree, evolve, select
from bvjax._core.status import OUT_OF_RANGE, Status

# Replicate i belongs to group i mod GROUPS, whatever the chunks. Their scatter gives the errors.
GROUPS = 32
_MOST_POINTS_FOR_ALL_GROUPS = 2**16  # beyond it, half as many groups save memory
_CELLS_PER_BLOCK = 2**17


class Estimate(Pytree):
    """A mean over replicates, with each group's share of its error to first order.

    The squares of the `errors` sum to the squared standard error, and estimates from the same
    replicates combine linearly, which is what pairs a comparison.
    """

    value: Float[Array, "..."]
    errors: Float[Array, "groups ..."]


class Spread(Pytree):
    """How a learner's predictions scatter, over the replicates that did not fail."""

    centroid: Estimate  # its errors are in the natural parameter
    variance: Estimate  # the plug-in one
    train_error: Estimate | None
    heavy_tailed: Bool[Array, ""]
    outcomes: Int[Array, " causes"]  # replicates by cause of failure, the first being none


class Tally(Pytree):
    """Running sums over replicates, for several learners at once.

    In the methods, `share` is each point's weight, and sums to 1.
    """

    anchor: Float[Array, "learners points"]
    outcomes: Int[Array, "learners causes"]
    count: Float[Array, "groups learners"]
    natural: Float[Array, "groups learners points"]
    deviance: Float[Array, "groups learners points"]
    train_error: Float[Array, "groups learners"]
    farthest: Float[Array, "learners points"]  # the predictions farthest from the anchor
    farthest_distance: Float[Array, " learners"]

    @classmethod
    def empty(cls, learners: int, points: int) -> "Tally":
        groups = GROUPS if points <= _MOST_POINTS_FOR_ALL_GROUPS else GROUPS // 2
        anchor = jnp.full((learners, points), SAFE, float)
        outcomes = jnp.zeros((learners, OUT_OF_RANGE + 1), int)
        count, sums = jnp.zeros((groups, learners)), jnp.zeros((groups, learners, points))
        return cls(anchor, outcomes, count, sums, sums, count, anchor, -jnp.ones(learners))

    def add(
        self,
        loss: Family,
        share: Float[Array, " points"],
        first: Int[Array, ""],
        wanted: Bool[Array, " chunk"],
        status: Int[Array, "chunk learners"],
        predictions: Float[Array, "chunk learners points"],
        train_error: Float[Array, "chunk learners"],
    ) -> "Tally":
        """Add the `wanted` ones of a chunk of replicates, numbered from `first`."""
        constant, wanted = jax.lax.stop_gradient(predictions), wanted[:, None]
        fitted, most = wanted & (status == Status.OK), max(_CELLS_PER_BLOCK // status.size, 1024)
        anchor = self._anchor(loss, share, fitted, constant)
        distance = _distance(loss, jax.lax.stop_gradient(share), anchor, constant, most)
        ok = fitted & jnp.isfinite(distance)
        cause = jnp.where(wanted, jnp.where(fitted & ~ok, OUT_OF_RANGE, status), -1)

        def add_block(sums: list[Array], block: Block) -> list[Array]:
            values, base, weight = block.of((predictions, anchor, share))
            values = jnp.where(ok[..., None] & (weight > 0), values, base)  # so a failure adds 0
            is_light = loss == Gaussian() and len(share) <= most
            parts = loss.natural_gap(values, base), loss.unit_deviance(base, values)
            return [
                block.add(whole, self._by_group(first, part, fuse=is_light))
                for whole, part in zip(sums, parts, strict=True)
            ]

        natural, deviance = fold_blocks(add_block, [self.natural, self.deviance], len(share), most)
        distance = jnp.where(ok, distance, -1)
        is_farther = (distance.max(axis=0) > self.farthest_distance)[:, None] & (share > 0)
        return Tally(
            anchor,
            self.outcomes + jnp.sum(cause[..., None] == jnp.arange(OUT_OF_RANGE + 1), axis=0),
            self.count + self._by_group(first, ok.astype(share.dtype)),
            natural,
            deviance,
            self.train_error + self._by_group(first, jnp.where(ok, train_error, 0)),
            jnp.where(is_farther, _pick(constant, distance.argmax(axis=0)), self.farthest),
            jnp.maximum(distance.max(axis=0), self.farthest_distance),
        )

    def merge(self, loss: Family, share: Array, other: "Tally") -> "Tally":
        """The tally of both sets of replicates."""
        return jax.vmap(lambda a, b: a._merge(loss, share, b), [_LEARNERS] * 2, _LEARNERS)(
            self, other
        )

    def spread(self, loss: Family, share: Array) -> Spread:
        """The spread of each learner, stacked."""
        return jax.vmap(lambda one: one._spread(loss, share), [_LEARNERS])(self)

    def _merge(self, loss: Family, share: Array, other: "Tally") -> "Tally":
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

    def _spread(self, loss: Family, share: Array) -> Spread:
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

    def _anchor(self, loss: Family, share: Array, fitted: Array, predictions: Array) -> Array:
        """The predictions of the first replicate not to fail, once there has been one."""

        def search() -> Array:
            usable = fitted & (loss.means.holds(predictions) | (share == 0)).all(axis=-1)
            is_new = (usable.any(axis=0) & ~anchored)[:, None] & (share > 0)
            return jnp.where(is_new, _pick(predictions, usable.argmax(axis=0)), self.anchor)

        anchored = self.count.any(axis=0)
        return jax.lax.cond(anchored.all(), lambda: self.anchor, search)

    def _by_group(self, first: Array, values: Array, *, fuse: bool = False) -> Array:
        """Each group's sum over a chunk of replicates. `first` is a multiple of their number."""
        size, groups = len(values), len(self.count)
        if fuse and size % groups == 0 and size <= 32 * groups:
            # Sums of slices fuse with what makes the values, which pays only if that is light.
            return functools.reduce(jnp.add, jnp.split(values, size // groups))
        members = (first + jnp.arange(size)) % groups == jnp.arange(groups)[:, None]
        return jnp.tensordot(members.astype(values.dtype), values, 1, precision="highest")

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


_LEARNERS = Tally(0, 0, 1, 1, 1, 1, 0, 0)  # type: ignore[arg-type]


def _distance(loss: Family, share: Array, anchor: Array, predictions: Array, most: int) -> Array:
    """Each replicate's mean deviance from the anchor; not finite if it leaves the loss's range."""

    def summand(block: tuple[Array, Array, Array], fresh: Array) -> Array:
        share, anchor, predictions = block
        deviance, outside = (
            loss.unit_deviance(anchor, predictions),
            jnp.where(share > 0, jnp.inf, 0),
        )
        return jnp.where(loss.means.holds(predictions), deviance * (share * fresh), outside).sum(
            axis=-1
        )

    return sum_blocks(summand, (share, anchor, predictions), most, axis=-1)


def _pick(predictions: Array, replicates: Array) -> Array:
    """One replicate's predictions for each learner."""
    return predictions[replicates, jnp.arange(len(replicates))]
