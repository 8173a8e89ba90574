"""Streaming moments of predictions, in memory that does not depend on their number.

For any anchor a, E d(a, g) = d(a, c) + E d(c, g), where c is the centroid. So plain sums of
θ(g) − θ(a) and of d(a, g) give both the centroid and the variance. The anchor is itself a
prediction, which keeps the subtraction from cancelling.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import POSITIVE, REAL, SAFE, aligned, finite_or_zero, without_gradient
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve, select
from bvjax._base.status import OUT_OF_RANGE, Status
from bvjax._core.estimates import Estimate, Estimates, mean_of_groups, sums_of_groups
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import Block, fold_blocks, sum_blocks
from bvjax._kernels.sums import stored, sum_by_remainder, sum_of_few

# Replicate i belongs to group i mod GROUPS, whatever the chunks. Their scatter gives the errors.
GROUPS = 32
_MOST_POINTS_FOR_ALL_GROUPS = 2**16  # beyond it, half as many groups save memory
_FLOATS_PER_BLOCK = 2**17
_POWERS = {"first": 1, "second": 2}


class Replicate(Pytree):
    """What the fits of several learners to one training set gave."""

    status: Int[Array, " learners"]
    predictions: Float[Array, "learners points"]
    train_error: Float[Array, " learners"]
    within: dict[str, Float[Array, "learners points"]]

    def over(self, name: str, loss: Family) -> Replicate:
        """Collapse the first axis to its centroid, and keep the scatter as `within[name]`."""
        in_range = loss.means.holds(self.predictions)
        centroid = loss.centroid(predictions := jnp.where(in_range, self.predictions, SAFE))
        scatter = loss.unit_deviance(centroid[None], predictions).mean(axis=0)
        centroid = jnp.where(in_range.all(axis=0), centroid, jnp.nan)
        train_error, within = jax.tree.map(
            lambda own: own.mean(axis=0), (self.train_error, self.within)
        )
        return Replicate(self.status.max(axis=0), centroid, train_error, within | {name: scatter})


class Moments(Pytree):
    """Running sums over replicates, for several learners at once.

    In the methods, `share` is each point's weight, and sums to 1.
    """

    anchor: Float[Array, "learners points"]
    status_counts: Int[Array, "learners causes"]
    count: Float[Array, "groups learners"]
    natural: Float[Array, "groups learners points"]
    deviance: Float[Array, "groups learners points"]
    train_error: Float[Array, "groups learners"]
    farthest: Float[Array, "learners points"]  # the predictions farthest from the anchor
    within: dict[str, Float[Array, "groups learners points"]]
    powers: dict[str, Float[Array, "learners points"]]  # of the differences from the anchor

    @staticmethod
    def groups(points: int) -> int:
        return GROUPS if points <= _MOST_POINTS_FOR_ALL_GROUPS else GROUPS // 2

    @classmethod
    def empty(cls, loss: Family, learners: int, points: int, within: Iterable[str] = ()) -> Moments:
        groups = cls.groups(points)
        anchor = jnp.full((learners, points), SAFE, float)
        status_counts = jnp.zeros((learners, OUT_OF_RANGE + 1), int)
        count, sums = jnp.zeros((groups, learners)), jnp.zeros((groups, learners, points))
        powers = dict.fromkeys(_POWERS if loss.means == POSITIVE else (), sums[0])
        return cls(
            anchor,
            status_counts,
            count,
            sums,
            sums,
            count,
            anchor,
            dict.fromkeys(within, sums),
            powers,
        )

    @classmethod
    def from_estimates(cls, found: Estimates) -> Moments:
        """Moments that give these stacked, concrete estimates."""
        assert found.count is not None and found.centroid is not None
        count = found.count.T
        centroid = xp.where(xp.isfinite(found.centroid.value), found.centroid.value, SAFE)
        natural, deviance, train_error, within = jax.tree.map(
            lambda estimate: sums_of_groups(estimate, count),
            (
                evolve(found.centroid, value=found.drift),
                found.variance,
                found.train_error,
                found.within,
            ),
            is_leaf=lambda node: isinstance(node, Estimate),
        )
        powers = jax.tree.map(
            lambda own: finite_or_zero(own * count.sum(axis=0)[:, None]), found.powers
        )
        return cls(
            centroid,
            found.status_counts,
            count,
            natural,
            deviance,
            train_error,
            centroid,
            within,
            powers,
        )

    def rolled(self, first: int) -> Moments:
        """For replicates whose numbers were counted from `first`."""
        names = "count", "natural", "deviance", "train_error", "within"
        sums = {name: getattr(self, name) for name in names}
        return evolve(self, **jax.tree.map(lambda own: xp.roll(own, first, axis=0), sums))

    def add(
        self,
        loss: Family,
        share: Float[Array, " points"],
        first: Int[Array, ""],
        wanted: Bool[Array, " chunk"],
        chunk: Replicate,
        is_anchored: bool = False,
    ) -> Moments:
        """Add the `wanted` ones of a chunk of replicates, numbered from `first`."""
        # Unless they are stored, XLA's CPU sums each learner's predictions in a kernel of its own.
        status, predictions = chunk.status, stored(chunk.predictions)
        ok = wanted[:, None] & (status == Status.OK)
        # Masks double the cost of a squared error. One sum can show that none is needed.
        is_clean = loss == Gaussian() and ok.all() & REAL.holds_without_overflow(
            jnp.sum(predictions**2) ** 0.5
        )
        ok = _cond(is_clean, lambda: ok, lambda: ok & _in_range(loss, share, predictions))
        if not is_anchored:
            self = self._anchored(loss, share, ok, jax.lax.stop_gradient(predictions))
        sums = functools.partial(self._sums, loss, share, first, predictions)
        natural, deviance, powers = _cond(is_clean, lambda: sums(None), lambda: sums(ok))
        cause = jnp.where(wanted[:, None], cause_of(status, ok), -1)

        def add_scatter(sums: Array, scatter: Array) -> Array:
            return sums + self._by_group(first, jnp.where(ok[..., None], scatter, 0))

        # A replicate that carries the variance lies in the group that has gained the most.
        gains = _weighted_sum(deviance - self.deviance, share)
        members = (gains.argmax(axis=0)[None] - first) % len(gains)
        members = jnp.minimum(members + jnp.arange(0, len(ok), len(gains))[:, None], len(ok) - 1)
        suspects = jnp.where(
            _pick(ok, members)[..., None], _pick(predictions, members), self.anchor
        )
        return evolve(
            self._with_farthest(loss, share, suspects),
            status_counts=self.status_counts + count_causes(cause),
            count=self.count + self._by_group(first, ok.astype(share.dtype), is_cheap=True),
            natural=natural,
            deviance=deviance,
            powers=powers,
            train_error=self.train_error
            + self._by_group(first, jnp.where(ok, chunk.train_error, 0), is_cheap=True),
            within=jax.tree.map(add_scatter, self.within, chunk.within),
        )

    def merged(self, loss: Family, share: Array) -> Moments:
        """Those of all the replicates, given moments that are stacked."""
        has_any = self.status_counts[..., Status.OK] > 0
        anchor = _pick(self.anchor, has_any.argmax(axis=0))
        sums = jax.tree.map(sum_of_few, self._moved_to(loss, anchor[None]))
        suspects = (xp.where(has_any[..., None], own, anchor[None]) for own in self._extremes)
        whole = evolve(sums, anchor=anchor, farthest=anchor)
        return whole._with_farthest(loss, share, xp.concatenate(list(suspects)))

    def estimates(self, loss: Family, share: Array) -> Estimates:
        """The spread of each learner, stacked."""

        def mean(sums: Array) -> Estimate:
            return mean_of_groups(sums, self.count[..., None])

        natural = mean(self.natural)
        centroid = loss.from_natural_gap(natural.value, self.anchor)
        variance = mean((centred := self._moved_to(loss, centroid)).deviance)
        distances = loss.unit_deviance(centroid[None], xp.stack(self._extremes))
        largest = _weighted_sum(distances, share).max(axis=0)
        return Estimates(
            Estimate(centroid, natural.errors),
            variance,
            jax.tree.map(lambda sums: mean_of_groups(sums, self.count), self.train_error),
            is_heavy_tailed(largest, self.count.T, variance.value, share),
            self.status_counts,
            jax.tree.map(mean, self.within),
            count=self.count.T,
            drift=without_gradient(natural.value - loss.natural_gap(centroid, self.anchor)),
            largest=without_gradient(largest),
            powers=jax.tree.map(lambda own: own / self.count.sum(axis=0)[:, None], centred.powers),
        )

    @property
    def _extremes(self) -> tuple[Array, Array]:
        return self.anchor, self.farthest

    def _anchored(self, loss: Family, share: Array, ok: Array, predictions: Array) -> Moments:
        """Anchor each learner at its first replicate not to fail, once there is one."""
        found, is_first = (
            _pick(predictions, ok.argmax(axis=0)),
            self.status_counts[:, Status.OK] == 0,
        )
        is_new = (is_first & ok.any(axis=0))[:, None] & _is_scored(loss, share, found)
        anchor, farthest = select(is_new, (found, found), (self.anchor, self.farthest))
        return evolve(self, anchor=anchor, farthest=farthest)

    def _sums(
        self, loss: Family, share: Array, first: Array, predictions: Array, ok: Array | None
    ) -> list[Any]:
        """`natural`, `deviance` and `powers`, with those that are `ok` added, by default all."""
        most = _points_per_block(predictions)
        is_cheap = loss == Gaussian() and len(share) <= most

        def add_block(sums: list[Any], block: Block) -> list[Any]:
            values, anchor, weight = block.of((predictions, self.anchor[None], share))
            if ok is not None:  # a failure adds 0
                values = jnp.where(ok[..., None] & _is_scored(loss, weight, values), values, anchor)
            parts = loss.natural_gap(values, anchor), loss.unit_deviance(anchor, values)
            grouped = (self._by_group(first, part, is_cheap=is_cheap) for part in parts)
            powers = {
                name: sum_by_remainder((values - anchor) ** _POWERS[name], 0, 1, is_cheap=True)[0]
                for name in self.powers
            }
            return jax.tree.map(block.add, sums, [*grouped, powers])

        return fold_blocks(add_block, [self.natural, self.deviance, self.powers], len(share), most)

    def _with_farthest(self, loss: Family, share: Array, suspects: Array) -> Moments:
        suspects = xp.concatenate([self.farthest[None], without_gradient(suspects)])
        distances = _weighted_sum(loss.unit_deviance(self.anchor[None], suspects), share)
        return evolve(self, farthest=_pick(suspects, distances.argmax(axis=0)))

    def _by_group(self, first: Array, values: Array, *, is_cheap: bool = False) -> Array:
        return sum_by_remainder(values, first, len(self.count), is_cheap=is_cheap)

    def _moved_to(self, loss: Family, anchor: Array) -> Moments:
        """d(b, g) = d(b, a) + d(a, g) + 2(a − b)(θ(g) − θ(a)) moves the anchor from a to b."""
        count, old, new = (
            self.count[..., None],
            *(v[..., None, :, :] for v in (self.anchor, anchor)),
        )
        cross = 2 * (loss.as_mean(old) - loss.as_mean(new)) * self.natural
        if powers := self.powers:
            shift, size = self.anchor - anchor, count.sum(axis=-3)
            first = powers["first"] + size * shift
            powers = {
                "first": first,
                "second": powers["second"] + shift * (powers["first"] + first),
            }
        return evolve(
            self,
            anchor=anchor,
            powers=powers,
            natural=self.natural + count * loss.natural_gap(old, new),
            deviance=self.deviance + cross + count * loss.unit_deviance(new, old),
        )


def is_heavy_tailed(largest: Array, count: Array, variance: Array, share: Array) -> Array:
    limit = 1.5 * xp.sqrt(count.sum(axis=-1)) * _weighted_sum(variance, share)
    return (largest > limit) & (largest > 0)


def cause_of(status: Array, in_range: Array) -> Array:
    """How a replicate ends: as its fit did, unless it then cannot be scored."""
    return jnp.where((status == Status.OK) & ~in_range, OUT_OF_RANGE, status)


def count_causes(cause: Int[Array, "chunk ..."]) -> Int[Array, "... causes"]:
    """How many replicates end in each way. A cause of −1 is not counted."""
    return jnp.equal(*aligned(cause[..., None], jnp.arange(OUT_OF_RANGE + 1))).sum(axis=0)


def _in_range(loss: Family, share: Array, predictions: Array) -> Array:
    """Whether each replicate's predictions can be scored, at all the points that count."""

    def count_outside(block: tuple[Array, Array], fresh: Array) -> Array:
        share, values = aligned(*block)
        return jnp.where(loss.means.holds(values), 0, share).sum(axis=-1)

    return sum_blocks(count_outside, (share, predictions), _points_per_block(predictions), -1) == 0


def _cond[T](condition: Array | bool, shortcut: Callable[[], T], usual: Callable[[], T]) -> T:
    return usual() if condition is False else jax.lax.cond(condition, shortcut, usual)


def _is_scored(loss: Family, share: Array, predictions: Array) -> Array:
    """A point of weight 0 is scored where it can be, for the derivative in that weight."""
    share, predictions = aligned(share, predictions)
    return (share > 0) | loss.means.holds_without_overflow(predictions)


def _points_per_block(predictions: Array) -> int:
    return max(block_size(_FLOATS_PER_BLOCK) // math.prod(predictions.shape[:-1]), 1024)


def _weighted_sum(values: Array, share: Array) -> Array:
    values, share = aligned(values, share)
    return xp.where(share > 0, values * share, 0).sum(axis=-1)


def _pick(values: Array, replicates: Array) -> Array:
    """The values of chosen replicates, where the last axis of `replicates` is the learners'."""
    return values[replicates, np.arange(replicates.shape[-1])]
