"""Growing a regression tree, a whole level at a time.

Each column keeps its rows sorted by node and then by value. A node is then the same run of
positions in every column, running sums score every split at once, and a level costs the same
however many nodes it has. No column is binned.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import SAFE
from bvjax._base.pytree import Pytree, static
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels.blocks import once, running_sum


class Splits(Pytree):
    """For each level and node. A row beyond the threshold goes to the node after `child`."""

    column: Int[Array, "depth nodes"]
    threshold: Float[Array, "depth nodes"]  # infinite where the node is not split
    child: Int[Array, "depth nodes"]

    def leaves(self, x: Float[Array, "n p"]) -> Int[Array, " n"]:
        def descend(node: Array, level: Splits) -> tuple[Array, None]:
            return level.follow(x, node)[0], None

        return lax.scan(descend, jnp.zeros(len(x), jnp.int32), self)[0]

    def cut_at(self, depth: Array) -> Splits:
        """Those of the tree that stops at this depth."""
        is_split, nodes = jnp.arange(len(self.child))[:, None] < depth, self.child.shape[1]
        child = jnp.where(is_split, self.child, jnp.arange(nodes, dtype=jnp.int32)[None])
        return Splits(self.column, jnp.where(is_split, self.threshold, jnp.inf), child)

    def follow(self, x: Array, node: Array) -> tuple[Array, Array]:
        """On one level: each row's next node, and whether that is the second of two."""
        value = jnp.take_along_axis(x, _pick(self.column, node)[:, None], axis=1, mode="clip")[:, 0]
        is_beyond = value > _pick(self.threshold, node)
        return _pick(self.child, node) + is_beyond, is_beyond


class _Level(NamedTuple):
    order: Int[Array, "p n"]  # rows by their node on the last level, and then by value
    node: Int[Array, " n"]  # each row's node now
    is_beyond: Bool[Array, " n"]


class Grower(Pytree):
    """Finite rows, and the rules for splitting them."""

    x: Float[Array, "n p"]
    y: Float[Array, " n"]
    weight: Float[Array, " n"]
    copies: Int[Array, " n"]
    family: Family = static()
    depth: int = static()
    min_leaf: int = static()
    tried: int = static()  # how many columns, drawn at random, each node may split on

    @property
    def nodes(self) -> int:
        """The most that one level can have. The last holds the rows of weight 0."""
        return min(2**self.depth, len(self.y)) + 1

    def grow(self, order: Int[Array, "p n"], key: Array | None) -> tuple[Splits, Array]:
        """The splits and each row's leaf, given each column's rows in order."""

        def deepen(level: _Level, key: Array | None) -> tuple[_Level, Splits]:
            sizes = self._by_node(jnp.ones_like(level.node), level.node)
            order = _partition(level, jnp.cumsum(sizes, dtype=jnp.int32) - sizes, sizes)
            splits = self._best_splits(order, level.node, sizes, key)
            return _Level(order, *splits.follow(self.x, level.node)), splits

        is_dead = self.copies == 0
        keys = None if key is None else jax.random.split(key, self.depth)
        start = _Level(order, is_dead.astype(jnp.int32), is_dead)
        end, splits = lax.scan(deepen, start, keys, length=self.depth)
        return splits, end.node

    def _best_splits(self, order: Array, node: Array, sizes: Array, key: Array | None) -> Splits:
        (width, rows), own = order.shape, _pick(node, order[0])  # each position's node
        values = jnp.take_along_axis(self.x.T, order, axis=1, mode="clip")
        after = jnp.roll(values, -1, axis=1)
        gain = self._gains(order, node, own, sizes)
        gain = jnp.where(values < after, gain, -1)
        if key is not None:
            gain = jnp.where(_pick(self._draw_columns(key, gain, own), own, axis=1), gain, -1)

        # Of splits that are equal but for rounding, the first column's wins.
        best = jax.ops.segment_max(_greatest(gain), own, self.nodes, indices_are_sorted=True)
        least = _pick(jnp.maximum(best, 0), own) * (1 - jnp.finfo(gain.dtype).eps ** 0.7)
        is_best = gain >= least[None]
        column = jnp.where(is_best, jnp.arange(width, dtype=jnp.int32)[:, None], width).min(axis=0)
        chosen = jax.ops.segment_min(column, own, self.nodes, indices_are_sorted=True)
        positions = jnp.where(column == _pick(chosen, own), jnp.arange(rows, dtype=jnp.int32), rows)
        position = jax.ops.segment_min(positions, own, self.nodes, indices_are_sorted=True)

        is_split, chosen = best >= 0, jnp.where(best >= 0, chosen, 0)
        low, high = (each.at[chosen, position].get(mode="clip") for each in (values, after))
        middle = low / 2 + high / 2
        threshold = jnp.where(is_split, jnp.where(middle < high, middle, low), jnp.inf)
        children = 1 + is_split.astype(jnp.int32)
        return Splits(chosen, threshold, jnp.cumsum(children, dtype=jnp.int32) - children)

    def _gains(self, order: Array, node: Array, own: Array, sizes: Array) -> Array:
        """The fall in deviance from splitting after each position, or −1 where that is barred."""
        weight = self._by_node(self.weight, node)
        mean = self._by_node(self.weight * self.y, node) / jnp.where(weight > 0, weight, 1)
        own = own[None]  # against every column's order
        before = jnp.arange(1, own.size + 1)[None] - _pick(jnp.cumsum(sizes) - sizes, own)
        before = before.astype(mean.dtype)

        def running(values: Array) -> Array:
            """Sums within each node, of values that add up to 0 there, so nothing piles up."""
            return running_sum(_pick(values, order))

        def both_sides(values: Array) -> tuple[Array, Array]:
            whole = self._by_node(values, node)
            typical = whole / jnp.maximum(sizes, 1)
            left = running(values - _pick(typical, node)) + before * _pick(typical, own)
            return left, _pick(whole, own) - left

        left, right = both_sides(self.weight)
        allowed = (before < _pick(sizes, own)) & (left > 0) & (right > 0)
        # Each side needs enough rows, and an outcome off each end of the family's range.
        ends = (self.family.means.low, self.family.means.high)
        needs = [(self.copies * (self.y != end), 1) for end in ends if math.isfinite(end)]
        for counts, least in needs + [(self.copies, self.min_leaf)] * (self.min_leaf > 1):
            allowed &= jnp.minimum(*both_sides(counts.astype(mean.dtype))) > least - 0.5

        excess = running(self.weight * (self.y - _pick(mean, node)))
        if self.family == Gaussian():
            return jnp.where(allowed, excess / left * (excess / right * _pick(weight, own)), -1)
        parent = _pick(jnp.where(self.family.means.holds(mean), mean, SAFE), own)
        sides = [(left, parent + excess / left), (right, parent - excess / right)]
        gain = sum(size * self.family.unit_deviance(side, parent) for size, side in sides)
        return jnp.where(allowed & (gain >= 0), gain, -1)

    def _draw_columns(self, key: Array, gain: Array, own: Array) -> Bool[Array, "p nodes"]:
        """For each node, `tried` of the columns on which it can be split at all."""
        can_split = jax.ops.segment_max(gain.T, own, self.nodes, indices_are_sorted=True) >= 0
        lots = jnp.where(can_split, jax.random.uniform(key, can_split.shape), -1)
        return (lots >= lax.top_k(lots, self.tried)[0][:, -1:]).T

    def _by_node(self, values: Array, node: Array) -> Array:
        return jax.ops.segment_sum(values, node, self.nodes)


def _partition(level: _Level, first: Array, sizes: Array) -> Array:
    """Move each column's rows into their new nodes, keeping their order."""
    order, (width, rows) = level.order, level.order.shape
    # A row's place is its rank among all rows that went its way, plus a shift for its node.
    went_beyond = jnp.zeros_like(sizes).at[level.node].max(level.is_beyond.astype(sizes.dtype))
    beyond_before = jnp.cumsum(sizes * went_beyond, dtype=jnp.int32) - sizes * went_beyond
    shift = jnp.where(went_beyond, first - beyond_before, beyond_before)
    packed = _pick(2 * _pick(shift, level.node) + level.is_beyond, order)
    rank = running_sum((packed & 1).astype(jnp.float32)).astype(jnp.int32)
    place = (packed >> 1) + jnp.where(
        packed & 1, rank - 1, jnp.arange(rows, dtype=jnp.int32)[None] - rank
    )
    place += rows * jnp.arange(width, dtype=jnp.int32)[:, None]
    moved = jnp.zeros(order.size, order.dtype).at[place.ravel()]
    return moved.set(order.ravel(), unique_indices=True, mode="promise_in_bounds").reshape(
        order.shape
    )


def _greatest(rows: Array) -> Array:
    """`rows.max(axis=0)`, which XLA's CPU does ten times slower for a few long rows."""
    return functools.reduce(jnp.maximum, once(rows)) if len(rows) <= 32 else rows.max(axis=0)


def _pick(values: Array, places: Array, axis: int = 0) -> Array:
    return jnp.take(values, places, axis=axis, mode="clip")
