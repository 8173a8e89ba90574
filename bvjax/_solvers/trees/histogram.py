"""Splits from sums by node and value, for columns that have few distinct values.

Every value has a bin of its own, so the splits are those that sorted rows would give.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from bvjax._base.pytree import Pytree, evolve
from bvjax._kernels.blocks import running_sum, stored, sums_on_both_sides
from bvjax._kernels.codes import as_vectors, sum_by_codes
from bvjax._solvers.trees.sorted_rows import SortedRows
from bvjax._solvers.trees.splits import Rule, Splits, as_good_as, parents, pick


class Histogram(Pytree):
    values: Float[Array, "p bins"]  # each column's, in order
    rank: Int[Array, "p n"]  # of each row's value among them

    @classmethod
    def of(cls, x: Float[Array, "n p"], bins: int) -> Histogram:
        """No column may have more distinct values than `bins`."""
        order, columns = SortedRows.of(x).order, jnp.arange(x.shape[1])[:, None]
        ordered = lax.stop_gradient(x).T[columns, order]
        is_new = jnp.pad(ordered[:, 1:] > ordered[:, :-1], ((0, 0), (1, 0)))
        rank = running_sum(is_new.astype(jnp.float32)).astype(jnp.int32)
        values = jnp.zeros((len(rank), bins), x.dtype).at[columns, rank].set(ordered)
        return cls(values, jnp.zeros_like(rank).at[columns, order].set(rank, unique_indices=True))

    def grow(self, rule: Rule, keys: Array | None) -> tuple[Splits, Array]:
        """The splits and each row's leaf."""

        nodes, counts = min(parents(rule.depth), rule.nodes), [own for own, _ in rule.needs()]
        plain = as_vectors([rule.weight, rule.weight * rule.y, *counts])

        def deepen(node: Array, key: Array | None) -> tuple[Array, Splits]:
            centre, vectors, bins = jnp.zeros(nodes), plain, self.values.shape[1]
            if plain.dtype == jnp.float32:  # which keeps its digits only around each node's mean
                weight, total = sum_by_codes(plain, node[None], 0 * node, nodes)[0].T[:2]
                centre = total / jnp.where(weight > 0, weight, 1)
                centred = rule.weight * (rule.y - pick(centre, node))
                vectors = as_vectors([rule.weight, centred, *counts])
            sums = sum_by_codes(vectors, self.rank, node * bins, nodes * bins)[
                ..., : 2 + len(counts)
            ]
            sums = sums.reshape(len(sums), nodes, bins, -1).transpose(3, 1, 0, 2)
            splits, low = self._best_splits(rule, stored(sums), centre, key)
            by_rank = evolve(splits, threshold=jnp.where(splits.threshold < jnp.inf, low, bins))
            return by_rank.follow(self.rank, node, nodes)[0], splits

        leaf, splits = lax.scan(deepen, jnp.zeros_like(self.rank[0]), keys, length=rule.depth)
        return splits, leaf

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
