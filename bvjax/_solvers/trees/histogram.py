"""Splits from sums by node and value, for columns that have few distinct values.

Every value has a bin of its own, so the splits are those that sorted rows would give.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from bvjax._base.pytree import Pytree, evolve, static
from bvjax._kernels.codes import crossable, sum_by_codes
from bvjax._kernels.sums import first_place, stored
from bvjax._solvers.trees.bins import RUN, Bins
from bvjax._solvers.trees.splits import Rule, Splits, as_good_as, parents, pick

_MOST_CELLS = 2048
_LEAST_ROWS_PER_CELL = 8  # in each node


class _Crossing(NamedTuple):
    """Columns of few values are read together, since each code takes a pass over the rows."""

    group: np.ndarray  # of each column
    stride: np.ndarray  # of each column's rank, in its group's cells
    first: np.ndarray  # each group's first cell, and then the number of cells
    cells: np.ndarray  # pairs with `bins`: a cell adds to one bin of each of its columns
    bins: np.ndarray

    @classmethod
    def of(cls, bins: Bins, most: int) -> _Crossing:
        group, stride = np.zeros((2, len(bins.sizes)), np.int32)
        first, pairs, first_bin = [0], [], bins.first
        for number, columns in enumerate(map(list, crossable(bins.sizes, most))):
            sizes = np.array([bins.sizes[column] for column in columns])
            group[columns], stride[columns] = number, sizes.prod() // sizes.cumprod()
            ranks = np.arange(sizes.prod()) // stride[columns, None] % sizes[:, None]
            cells = first[-1] + np.arange(ranks.shape[1])
            pairs += [
                (cells, first_bin[own] + rank) for own, rank in zip(columns, ranks, strict=True)
            ]
            first.append(first[-1] + len(cells))
        return cls(group, stride, np.array(first, np.int32), *np.hstack(pairs, dtype=np.int32))


class Histogram(Pytree):
    bins: Bins
    ranks: Int[Array, "p n"]
    cells: Int[Array, "groups n"]
    most_cells: int = static()  # in a group

    @classmethod
    def of(cls, x: Float[Array, "n p"], sizes: tuple[int, ...], depth: int) -> Histogram:
        bins, ranks = Bins.of(x, sizes)
        most = min(len(x) // parents(depth) // _LEAST_ROWS_PER_CELL, _MOST_CELLS)
        crossing = _Crossing.of(bins, most)
        cells = jnp.tile(crossing.first[:-1, None], len(x))
        cells = cells.at[crossing.group].add(ranks * crossing.stride[:, None])
        return cls(bins, ranks, stored(cells), most)

    def grow(self, rule: Rule, keys: Array | None) -> tuple[Splits, Array]:
        """The splits and each row's leaf."""
        nodes, counts = min(parents(rule.depth), rule.nodes), [own for own, _ in rule.needs()]

        def deepen(node: Array, key: Array | None) -> tuple[Array, Splits]:
            centre, excess = jnp.zeros(nodes), rule.weight * rule.y
            if excess.dtype == jnp.float32:  # which keeps its digits only around each node's mean
                mass, total = sum_by_codes([rule.weight, excess], node[None], 0 * node, nodes).T
                centre = total / jnp.where(mass > 0, mass, 1)
                excess = rule.weight * (rule.y - pick(centre, node))
            sums = self._sums_by_bin([rule.weight, excess, *counts], node, nodes)
            splits, low = self._best_splits(rule, stored(sums), centre, key)
            rank = low - pick(self.bins.first, splits.column)
            by_rank = evolve(
                splits, threshold=jnp.where(splits.threshold < jnp.inf, rank, len(node))
            )
            return by_rank.follow(self.ranks, node, nodes)[0], splits

        leaf, splits = lax.scan(deepen, jnp.zeros_like(self.ranks[0]), keys, length=rule.depth)
        return splits, leaf

    def _sums_by_bin(
        self, values: list[Array], node: Array, nodes: int
    ) -> Float[Array, "values nodes bins"]:
        crossing = _Crossing.of(self.bins, self.most_cells)
        size = int(crossing.first[-1])
        by_cell = sum_by_codes(values, self.cells, node * size, nodes * size)
        by_cell = stored(by_cell.reshape(nodes, size, -1).transpose(1, 2, 0).reshape(size, -1))
        entries = stored(pick(by_cell, crossing.cells))
        by_bin = jax.ops.segment_sum(entries, crossing.bins, len(self.bins.values))
        return by_bin.T.reshape(len(values), nodes, -1)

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
        column = pick(bins.column, low // RUN)
        return Splits.between(column, bins.values[low], bins.values[high], is_split), low
