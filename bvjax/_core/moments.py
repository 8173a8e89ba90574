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
        count = GROUPS if points <= _MOST_POINTS_FOR_ALL_GROUPS else GROUPS // 2
        anchor, sums = jnp.full(points, SAFE, float), jnp.zeros((count, points))
        outcomes, groups = jnp.zeros(OUT_OF_RANGE + 1, int), jnp.zeros(count)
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
        fitted = wanted & (status == Status.OK)
        anchor = self._anchor(loss, share, fitted, jax.lax.stop_gradient(predictions))

        def measure(block: tuple[Array, Array, Array], fresh: Array) -> Array:
            predictions, anchor, share = block
            inside = loss.means.holds(predictions)
            deviance = loss.unit_deviance(anchor, predictions)
            return dot(jnp.where(inside, deviance, jnp.where(share > 0, jnp.inf, 0)), share * fresh)

        most = max(_CELLS_PER_BLOCK // len(wanted), 1024)
        constants = jax.lax.stop_gradient((predictions, anchor, share))
        distance = sum_blocks(measure, constants, most, axis=-1)
        ok = fitted & jnp.isfinite(distance)
        cause = jnp.where(fitted & ~ok, OUT_OF_RANGE, status)
        causes = (cause[:, None] == jnp.arange(len(self.outcomes))) & wanted[:, None]

        def add_block(sums: tuple[Array, Array], block: Block) -> tuple[Array, Array]:
            values, base, weight = block.of((predictions, anchor, share))
            values = jnp.where(ok[:, None] & (weight > 0), values, base)  # adds 0
            natural, deviance = loss.natural_gap(values, base), loss.unit_deviance(base, values)
            natural, deviance = (
                self._by_group(first, v, fuse=is_light) for v in (natural, deviance)
            )
            return block.add(sums[0], natural), block.add(sums[1], deviance)

        is_light = loss == Gaussian() and len(share) <= most
        distance = jnp.where(ok, distance, -1)
        farthest = jnp.where(share > 0, constants[0][distance.argmax()], SAFE)
        return Tally(
            anchor,
            self.outcomes + causes.sum(axis=0),
            self.count + self._by_group(first, ok.astype(share.dtype)),
            *fold_blocks(add_block, (self.natural, self.deviance), len(share), most),
            self.train_error + self._by_group(first, jnp.where(ok, train_error, 0)),
            jnp.where(distance.max() > self.farthest_distance, farthest, self.farthest),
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

    def _anchor(self, loss: Family, share: Array, fitted: Array, predictions: Array) -> Array:
        """The predictions of the first replicate not to fail, once there has been one."""

        def try_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index = state[0]
            inside = loss.means.holds(predictions[index])
            found = fitted[index] & (inside | (share == 0)).all()
            return index + 1, found, jnp.where(found & (share > 0), predictions[index], SAFE)

        start = (jnp.int32(0), self.count.any(), self.anchor)
        return jax.lax.while_loop(lambda s: ~s[1] & (s[0] < len(fitted)), try_next, start)[2]

    def _by_group(self, first: Array, values: Array, *, fuse: bool = False) -> Array:
        """Each group's sum over a chunk of replicates. `first` is a multiple of their number."""
        size, groups = len(values), len(self.count)
        if fuse and size % groups == 0 and size <= 32 * groups:
            # Sums of slices fuse with what makes the values, which pays only if that is light.
            return functools.reduce(jnp.add, jnp.split(values, size // groups))
        members = (first + jnp.arange(size)) % groups == jnp.arange(groups)[:, None]
        return dot(members.astype(values.dtype), values)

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
