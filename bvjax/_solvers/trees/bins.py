"""A bin for each distinct value of each column, all along one axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.pytree import Pytree
from bvjax._kernels.sums import dot, running_count, stored
from bvjax._solvers.trees.sorted_rows import SortedRows
from bvjax._solvers.trees.splits import Sides, pick

RUN = 16  # bins. Each column has a whole number of runs


class BinCounts(NamedTuple):
    """Bounds, in runs: on those of any column, and on all beyond each column's first."""

    most: int
    extra: int


class Bins(Pytree):
    values: Float[Array, " bins"]  # ascending within each column
    column: Int[Array, " runs"]
    runs: Int[Array, "p most"]  # each column's, and then one past the last of all
    place: Int[Array, " runs"]  # of each run in the flattened `runs`

    @classmethod
    def of(cls, x: Float[Array, "n p"], counts: BinCounts) -> tuple[Bins, Int[Array, "p n"]]:
        """The bins, and that of each entry of `x`."""
        order, columns = SortedRows.of(x).order, jnp.arange(x.shape[1], dtype=jnp.int32)
        ordered = stored(lax.stop_gradient(x).T[columns[:, None], order])
        rank = running_count(jnp.pad(ordered[:, 1:] > ordered[:, :-1], ((0, 0), (1, 0))))
        sizes, count = rank[:, -1] // RUN + 1, len(columns) + counts.extra
        first = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
        every, within = (jnp.arange(own, dtype=jnp.int32) for own in (count, counts.most))
        column = jnp.repeat(columns, sizes, total_repeat_length=count)
        runs = jnp.where(within[None] < sizes[:, None], first[:, None] + within[None], count)
        bins = stored(rank + RUN * first[:, None])
        values = jnp.zeros(count * RUN, x.dtype).at[bins].set(ordered)
        self = cls(values, column, runs, column * counts.most + every - first[column])
        return self, bins.at[columns[:, None], order].set(bins, unique_indices=True)

    def sums_on_both_sides(self, values: Float[Array, "... bins"]) -> Sides:
        """Within a column: up to each bin, and after it. A small sum keeps its digits."""
        ones, by_run = jnp.ones((RUN, RUN), values.dtype), self._by_run(values)
        left, right = dot(by_run, jnp.triu(ones)), dot(by_run, jnp.tril(ones, -1))
        totals = jnp.pad(self._by_column(left[..., -1]), [(0, 0)] * values.ndim + [(1, 1)])
        before = jnp.cumsum(totals[..., :-2], axis=-1)
        after = lax.cumsum(totals[..., 2:], axis=values.ndim, reverse=True)

        def plus(part: Array, others: Array) -> Array:
            others = stored(pick(others.reshape(*values.shape[:-1], -1), self.place, axis=-1))
            return (part + others[..., None]).reshape(values.shape)

        return plus(left, before), plus(right, after)

    def any_by_column(self, flags: Bool[Array, "... bins"]) -> Bool[Array, "... p"]:
        return self._by_column(self._by_run(flags).any(axis=-1)).any(axis=-1)

    def spread(self, values: Float[Array, "... p"]) -> Float[Array, "... bins"]:
        return jnp.repeat(pick(values, self.column, axis=-1), RUN, axis=-1)

    def _by_run(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], -1, RUN)

    def _by_column(self, of_runs: Array) -> Array:
        return jnp.take(stored(of_runs), self.runs, axis=-1, fill_value=0)
