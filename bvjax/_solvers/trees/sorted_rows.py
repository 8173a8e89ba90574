"""Splits from running sums over sorted rows.

Each column keeps its rows sorted by node and then by value. A node is then the same run of
positions in every column, and a level costs the same however many nodes it has.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.pytree import Pytree
from bvjax._kernels.sorting import argsort
from bvjax._kernels.sums import greatest, once, running_count, running_sum
from bvjax._solvers.trees.splits import Rule, Sides, Splits, as_good_as, parents, pick


class _Level(NamedTuple):
    order: Int[Array, "p n"]  # rows by their node on the last level, and then by value
    node: Int[Array, " n"]  # each row's node now
    is_beyond: Bool[Array, " n"]


class SortedRows(Pytree):
    order: Int[Array, "p n"]

    @classmethod
    def of(cls, x: Float[Array, "n p"]) -> SortedRows:
        return cls(jax.vmap(argsort)(x.T))

    def grow(self, rule: Rule, keys: Array | None) -> tuple[Splits, Array]:
        """The splits and each row's leaf."""

        def deepen(level: _Level, key: Array | None) -> tuple[_Level, Splits]:
            sizes = jax.ops.segment_sum(jnp.ones_like(level.node), level.node, rule.nodes)
            order = _partition(level, jnp.cumsum(sizes, dtype=jnp.int32) - sizes, sizes)
            splits = _best_splits(rule, order, level.node, sizes, key)
            return _Level(
                order, *splits.follow(rule.x.T, level.node, parents(rule.depth) + 1)
            ), splits

        is_dead = rule.copies == 0
        start = _Level(self.order, is_dead.astype(jnp.int32), is_dead)
        end, splits = lax.scan(deepen, start, keys, length=rule.depth)
        return splits, end.node


def _best_splits(rule: Rule, order: Array, node: Array, sizes: Array, key: Array | None) -> Splits:
    (width, rows), own = order.shape, pick(node, order[0])  # each position's node
    most, least = (
        functools.partial(reduce, segment_ids=own, num_segments=rule.nodes, indices_are_sorted=True)
        for reduce in (jax.ops.segment_max, jax.ops.segment_min)
    )
    values = jnp.take_along_axis(rule.x.T, order, axis=1, mode="clip")
    after = jnp.roll(values, -1, axis=1)
    gain = jnp.where(values < after, _gains(rule, order, node, own[None], sizes), -1)
    if key is not None:
        gain = jnp.where(pick(rule.draw_columns(key, most(gain.T) >= 0), own, axis=1), gain, -1)

    best = most(greatest(gain))
    is_best = gain >= pick(as_good_as(best), own)[None]
    column = jnp.where(is_best, jnp.arange(width, dtype=jnp.int32)[:, None], width).min(axis=0)
    chosen = least(column)
    position = least(
        jnp.where(column == pick(chosen, own), jnp.arange(rows, dtype=jnp.int32), rows)
    )
    low, high = (each.at[chosen, position].get(mode="clip") for each in (values, after))
    return Splits.between(chosen, low, high, best >= 0)


def _gains(rule: Rule, order: Array, node: Array, own: Array, sizes: Array) -> Array:
    """Those of splitting after each position."""

    def by_node(values: Array) -> Array:
        sums = jax.ops.segment_sum(values, node, rule.nodes)
        if values.dtype != jnp.float32:
            return sums
        # A long run of additions can be off by a percent. A second, around its mean, mends that.
        typical = sums / jnp.maximum(sizes, 1)
        return typical * sizes + once(
            jax.ops.segment_sum(values - pick(typical, node), node, rule.nodes)
        )

    weight = by_node(rule.weight)
    mean = by_node(rule.weight * rule.y) / jnp.where(weight > 0, weight, 1)
    before = jnp.arange(1, own.size + 1)[None] - pick(jnp.cumsum(sizes) - sizes, own)
    before = before.astype(mean.dtype)

    def running(values: Array) -> Array:
        """Sums within each node, of values that add up to 0 there, so nothing piles up."""
        return running_sum(pick(values, order))

    def both_sides(values: Array) -> Sides:
        whole = by_node(values)
        typical = whole / jnp.maximum(sizes, 1)
        left = running(values - pick(typical, node)) + before * pick(typical, own)
        return left, pick(whole, own) - left

    counts = [both_sides(values) for values, _ in rule.needs()]
    excess = running(rule.weight * (rule.y - pick(mean, node)))
    gain = rule.gains(both_sides(rule.weight), counts, excess, pick(mean, own))
    return jnp.where(before < pick(sizes, own), gain, -1)


def _partition(level: _Level, first: Array, sizes: Array) -> Array:
    """Move each column's rows into their new nodes, keeping their order."""
    order, (width, rows) = level.order, level.order.shape
    # A row's place is its rank among all rows that went its way, plus a shift for its node.
    went_beyond = jnp.zeros_like(sizes).at[level.node].max(level.is_beyond.astype(sizes.dtype))
    beyond_before = jnp.cumsum(sizes * went_beyond, dtype=jnp.int32) - sizes * went_beyond
    shift = jnp.where(went_beyond, first - beyond_before, beyond_before)
    packed = pick(2 * pick(shift, level.node) + level.is_beyond, order)
    rank = running_count(packed & 1)
    place = (packed >> 1) + jnp.where(
        packed & 1, rank - 1, jnp.arange(rows, dtype=jnp.int32)[None] - rank
    )
    place += rows * jnp.arange(width, dtype=jnp.int32)[:, None]
    moved = jnp.zeros(order.size, order.dtype).at[place.ravel()]
    return moved.set(order.ravel(), unique_indices=True, mode="promise_in_bounds").reshape(
        order.shape
    )
