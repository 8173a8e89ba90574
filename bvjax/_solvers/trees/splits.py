"""A tree's splits, and the rule that chooses them."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import SAFE
from bvjax._base.pytree import Pytree, static
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels.sums import once, stored

_MOST_NODES_TO_TRY = 9  # each on every row, in whole vectors, which is quicker than looking up

Sides = tuple[Array, Array]  # sums to the left and right of each place where a node could split


class Splits(Pytree):
    """For each level and node. A row beyond the threshold goes to the node after `child`."""

    column: Int[Array, "depth nodes"]
    threshold: Float[Array, "depth nodes"]  # infinite where the node is not split
    child: Int[Array, "depth nodes"]

    @classmethod
    def between(cls, column: Array, low: Array, high: Array, is_split: Array) -> Splits:
        """One level, whose nodes split halfway between two values."""
        middle, children = low / 2 + high / 2, 1 + is_split.astype(jnp.int32)
        threshold = jnp.where(is_split, jnp.where(middle < high, middle, low), jnp.inf)
        column = jnp.where(is_split, column, 0).astype(jnp.int32)
        return stored(cls(column, threshold, jnp.cumsum(children, dtype=jnp.int32) - children))

    def leaves(self, x: Float[Array, "n p"]) -> Int[Array, " n"]:
        def descend(node: Array, level: Splits) -> tuple[Array, None]:
            return level.follow(columns, node, parents(len(self.child)))[0], None

        columns = once(x.T)  # XLA takes a bare transpose anew for each tree of an ensemble
        node = jnp.zeros(len(x), jnp.int32)
        if parents(depth := len(self.child)) > _MOST_NODES_TO_TRY:
            return lax.scan(descend, node, self)[0]
        for level in range(depth):  # written out, a level tries only the nodes that it can have
            own = jax.tree.map(operator.itemgetter(level), self)
            node = stored(own.follow(columns, node, 2**level)[0])
        return node

    def cut_at(self, depth: Array) -> Splits:
        """Those of the tree that stops at this depth."""
        is_split, nodes = jnp.arange(len(self.child))[:, None] < depth, self.child.shape[1]
        child = jnp.where(is_split, self.child, jnp.arange(nodes, dtype=jnp.int32)[None])
        return Splits(self.column, jnp.where(is_split, self.threshold, jnp.inf), child)

    def follow(self, columns: Float[Array, "p n"], node: Array, nodes: int) -> tuple[Array, Array]:
        """On a level of at most so many `nodes`: each row's next, and if that is a second child."""
        self, rows = stored(self), jnp.arange(len(node), dtype=jnp.int32)
        if nodes <= _MOST_NODES_TO_TRY:
            is_in = [node == own for own in range(min(nodes, len(self.child)))]
            beyond = (
                own & (columns[self.column[i]] > self.threshold[i]) for i, own in enumerate(is_in)
            )
            is_beyond = functools.reduce(jnp.logical_or, beyond)
            child = sum(jnp.where(own, self.child[i], 0) for i, own in enumerate(is_in))
            return child + is_beyond, is_beyond
        places = columns.at[pick(self.column, node), rows]
        value = places.get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_beyond = value > pick(self.threshold, node)
        return pick(self.child, node) + is_beyond, is_beyond


class Rule(Pytree):
    """Finite rows, and how they may be split."""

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
        """The most that one level can have. One more may hold the rows of weight 0."""
        return min(2**self.depth, len(self.y)) + 1

    def needs(self) -> list[tuple[Array, int]]:
        """Counts, with the least for a side: of rows, and of outcomes off each end of the range."""
        ends = (self.family.means.low, self.family.means.high)
        needs = [(self.copies * (self.y != end), 1) for end in ends if math.isfinite(end)]
        needs += [(self.copies, self.min_leaf)] * (self.min_leaf > 1)
        return [(counts.astype(self.y.dtype), least) for counts, least in needs]

    def gains(self, weight: Sides, counts: Sequence[Sides], excess: Array, mean: Array) -> Array:
        """The fall in deviance, or −1 where a split is barred.

        `excess` is Σ w·(y − the node's `mean`) on the left, and `counts` are those of `needs`.
        """
        left, right = weight
        allowed = (left > 0) & (right > 0)
        for sides, (_, least) in zip(counts, self.needs(), strict=True):
            allowed &= jnp.minimum(*sides) > least - 0.5
        if self.family == Gaussian():
            return jnp.where(allowed, excess / left * (excess / right * (left + right)), -1)
        parent = jnp.where(self.family.means.holds(mean), mean, SAFE)
        children = [(left, parent + excess / left), (right, parent - excess / right)]
        gain = sum(size * self.family.unit_deviance(own, parent) for size, own in children)
        return jnp.where(allowed & (gain >= 0), gain, -1)

    def draw_columns(self, key: Array, can_split: Bool[Array, "nodes p"]) -> Bool[Array, "p nodes"]:
        """For each node, `tried` of the columns on which it can be split at all."""
        lots = jax.random.uniform(key, (self.nodes, can_split.shape[1]))[: len(can_split)]
        lots = jnp.where(can_split, lots, -1)
        return (lots >= lax.top_k(lots, self.tried)[0][:, -1:]).T


def parents(depth: int) -> int:
    """The most nodes with weight on a level that is split."""
    return 2 ** max(depth - 1, 0)


def as_good_as(best: Array) -> Array:
    """The least gain that equals `best` but for rounding. Of such splits, the first wins."""
    return jnp.maximum(best, 0) * (1 - jnp.finfo(best.dtype).eps ** 0.7)


def pick(values: ArrayLike, places: ArrayLike, axis: int = 0) -> Array:
    return jnp.take(values, places, axis=axis, mode="clip")
