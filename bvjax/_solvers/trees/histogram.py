"""Splits from sums by node and value, for columns that have few distinct values.

Every value has a bin of its own, so the splits are those that sorted rows would give.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.pytree import Pytree, evolve
from bvjax._kernels.blocks import running_count, stored, sums_on_both_sides
from bvjax._kernels.codes import as_vectors, sum_by_codes
from bvjax._solvers.trees.sorted_rows import SortedRows
from bvjax._solvers.trees.splits import Rule, Splits, as_good_as, parents, pick


class Histogram(Pytree):
    """The rows are in an `order` that has those with weight first, so that sums can stop early."""

    values: Float[Array, "p bins"]  # each column's, ascending
    rank: Int[Array, "p n"]  # of each row's value among them
    order: Int[Array, " n"]
    place: Int[Array, " n"]  # its inverse

    @classmethod
    def of(cls, x: Float[Array, "n p"], has_weight: Bool[Array, " n"], bins: int) -> Histogram:
        """No column may have more distinct values than `bins`."""
        by_value, columns = SortedRows.of(x).order, jnp.arange(x.shape[1])[:, None]
        ordered = stored(lax.stop_gradient(x).T[columns, by_value])
        rank = running_count(jnp.pad(ordered[:, 1:] > ordered[:, :-1], ((0, 0), (1, 0))))
        values = jnp.zeros((len(rank), bins), x.dtype).at[columns, rank].set(ordered)
        rows, before = jnp.arange(len(x), dtype=jnp.int32), running_count(has_weight)
        place = stored(jnp.where(has_weight, before - 1, before[-1] + rows - before))
        rank = jnp.zeros_like(rank).at[columns, place[by_value]].set(rank, unique_indices=True)
        return cls(values, rank, rows.at[place].set(rows, unique_indices=True), place)

    def grow(self, rule: Rule, keys: Array | None) -> tuple[Splits, Array]:
        """The splits and each row's leaf."""
        nodes, bins = min(parents(rule.depth), rule.nodes), self.values.shape[1]
        unordered = rule.weight, rule.y, *(own for own, _ in rule.needs())
        weight, y, *counts = stored([pick(own, self.order) for own in unordered])
        used = jnp.max((weight > 0) * jnp.arange(1, len(y) + 1, dtype=jnp.int32))
        plain = as_vectors([weight, weight * y, *counts])

        def deepen(node: Array, key: Array | None) -> tuple[Array, Splits]:
            centre, vectors = jnp.zeros(nodes), plain
            if plain.dtype == jnp.float32:  # which keeps its digits only around each node's mean
                size, total = sum_by_codes(plain, node[None], 0 * node, nodes, used)[0].T[:2]
                centre = total / jnp.where(size > 0, size, 1)
                vectors = as_vectors([weight, weight * (y - pick(centre, node)), *counts])
            sums = sum_by_codes(vectors, self.rank, node * bins, nodes * bins, used)
            sums = sums.reshape(len(sums), nodes, bins, -1).transpose(3, 1, 0, 2)[: len(unordered)]
            splits, low = self._best_splits(rule, stored(sums), centre, key)
            by_rank = evolve(splits, threshold=jnp.where(splits.threshold < jnp.inf, low, bins))
            return by_rank.follow(self.rank, node, nodes)[0], splits

        leaf, splits = lax.scan(deepen, jnp.zeros_like(self.order), keys, length=rule.depth)
        return splits, pick(leaf, self.place)

    def _best_splits(
        self, rule: Rule, sums: Float[Array, "sums nodes p bins"], centre: Array, key: Array | None
    ) -> tuple[Splits, Array]:
        """The splits, and the rank of the last value before each.

        The `sums` are of w, of w·(y − the node's `centre`), and of the rule's `needs`.
        """
        bins, (left, right) = sums.shape[-1], sums_on_both_sides(sums)
        weight, excess, *counts = zip(left, right, strict=True)
        shift = (excess[0] + excess[1]) / (weight[0] + weight[1])  # what `centre` missed
        mean, is_present = centre[:, None, None] + shift, sums[0] > 0
        gain = rule.gains(weight, counts, excess[0] - shift * weight[0], mean)
        gain = jnp.where(is_present, gain, -1)
        if key is not None:
            gain = jnp.where(rule.draw_columns(key, (gain >= 0).any(axis=2)).T[..., None], gain, -1)

        best = (gain := gain.reshape(len(gain), -1)).max(axis=1)
        column, low = jnp.divmod((gain >= as_good_as(best)[:, None]).argmax(axis=1), bins)
        is_later = jnp.arange(bins)[None] > low[:, None]
        high = (is_present[jnp.arange(len(best)), column] & is_later).argmax(axis=1)
        column, low, high, is_split = (
            jnp.pad(own, (0, rule.nodes - len(best))) for own in (column, low, high, best >= 0)
        )
        splits = Splits.between(
            column, self.values[column, low], self.values[column, high], is_split
        )
        return splits, low.astype(jnp.int32)
