"""Splits from sums by node and value, for columns that have few distinct values.

Every value has a bin of its own, so the splits are those that sorted rows would give.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.pytree import Pytree, evolve
from bvjax._kernels.codes import sum_by_codes
from bvjax._kernels.sums import first_place, running_count, stored
from bvjax._solvers.trees.bins import RUN, BinCounts, Bins
from bvjax._solvers.trees.splits import Rule, Splits, as_good_as, parents, pick


class Histogram(Pytree):
    """The rows are in an `order` that has those with weight first, so that sums can stop early."""

    bins: Bins
    codes: Int[Array, "p n"]  # each entry's bin
    order: Int[Array, " n"]
    place: Int[Array, " n"]  # its inverse

    @classmethod
    def of(
        cls, x: Float[Array, "n p"], has_weight: Bool[Array, " n"], counts: BinCounts
    ) -> Histogram:
        bins, codes = Bins.of(x, counts)
        rows, before = jnp.arange(len(x), dtype=jnp.int32), running_count(has_weight)
        place = stored(jnp.where(has_weight, before - 1, before[-1] + rows - before))
        order = rows.at[place].set(rows, unique_indices=True)
        return cls(bins, stored(pick(codes, order, axis=1)), order, place)

    def grow(self, rule: Rule, keys: Array | None) -> tuple[Splits, Array]:
        """The splits and each row's leaf."""
        nodes, size = min(parents(rule.depth), rule.nodes), len(self.bins.values)
        unordered = rule.weight, rule.y, *(own for own, _ in rule.needs())
        weight, y, *counts = stored([pick(own, self.order) for own in unordered])
        used = jnp.max((weight > 0) * jnp.arange(1, len(y) + 1, dtype=jnp.float32))

        def sums_by(codes: Array, shift: Array, size: int, excess: Array) -> Array:
            values = [weight, weight * excess, *counts]
            return sum_by_codes(values, codes, shift, size, used.astype(jnp.int32))

        def deepen(node: Array, key: Array | None) -> tuple[Array, Splits]:
            centre, excess = jnp.zeros(nodes), y
            if y.dtype == jnp.float32:  # which keeps its digits only around each node's mean
                mass, total = sums_by(node[None], 0 * node, nodes, y)[:2]
                centre = total / jnp.where(mass > 0, mass, 1)
                excess = y - pick(centre, node)
            sums = sums_by(self.codes, node * size, nodes * size, excess).reshape(-1, nodes, size)
            splits, low = self._best_splits(rule, stored(sums), centre, key)
            by_code = evolve(splits, threshold=jnp.where(splits.threshold < jnp.inf, low, size))
            return by_code.follow(self.codes, node, nodes)[0], splits

        leaf, splits = lax.scan(deepen, jnp.zeros_like(self.order), keys, length=rule.depth)
        return splits, pick(leaf, self.place)

    def _best_splits(
        self, rule: Rule, sums: Float[Array, "sums nodes bins"], centre: Array, key: Array | None
    ) -> tuple[Splits, Array]:
        """The splits, and the last bin before each.

        The `sums` are of w, of w·(y − the node's `centre`), and of the rule's `needs`.
        """
        bins = self.bins
        weight, excess, *counts = zip(*bins.sums_on_both_sides(sums), strict=True)
        shift = (excess[0] + excess[1]) / (weight[0] + weight[1])  # what `centre` missed
        mean, is_present = centre[:, None] + shift, sums[0] > 0
        gain = rule.gains(weight, counts, excess[0] - shift * weight[0], mean)
        gain = jnp.where(is_present, gain, -1)
        if key is not None:
            is_drawn = rule.draw_columns(key, bins.any_by_column(gain >= 0))
            gain = jnp.where(bins.spread(is_drawn.T), gain, -1)

        best = gain.max(axis=1)
        low = first_place(gain >= as_good_as(best)[:, None])
        high = first_place(is_present & (jnp.arange(len(bins.values))[None] > low[:, None]))
        low, high, is_split = (
            jnp.pad(own, (0, rule.nodes - len(best))) for own in (low, high, best >= 0)
        )
        column = bins.column[low // RUN]
        return Splits.between(column, bins.values[low], bins.values[high], is_split), low
