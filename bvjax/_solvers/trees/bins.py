"""A bin for each distinct value of each column, all along one axis."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.pytree import Pytree, static
from bvjax._kernels.sums import dot, running_count, stored
from bvjax._solvers.trees.sorted_rows import SortedRows
from bvjax._solvers.trees.splits import Sides, pick

RUN = 16  # bins. Each column has a whole number of runs


class Bins(Pytree):
    values: Float[Array, " bins"]  # ascending within each column
    sizes: tuple[int, ...] = static()  # bounds on the columns' numbers of distinct values

    @classmethod
    def of(cls, x: Float[Array, "n p"], sizes: tuple[int, ...]) -> tuple[Bins, Int[Array, "p n"]]:
        """The bins, and the rank of each entry of `x` among those of its column."""
        order, columns = SortedRows.of(x).order, np.arange(len(sizes), dtype=np.int32)[:, None]
        ordered = stored(lax.stop_gradient(x).T[columns, order])
        rank = stored(running_count(jnp.pad(ordered[:, 1:] > ordered[:, :-1], ((0, 0), (1, 0)))))
        blank = cls(jnp.zeros(RUN * runs_for(sizes).sum(), x.dtype), sizes)
        values = blank.values.at[rank + blank.first[:, None]].set(ordered)
        return cls(values, sizes), rank.at[columns, order].set(rank, unique_indices=True)

    @property
    def first(self) -> np.ndarray:
        """Each column's first bin."""
        counts = runs_for(self.sizes)
        return RUN * (counts.cumsum() - counts).astype(np.int32)

    @property
    def column(self) -> np.ndarray:
        """That of each run."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), runs_for(self.sizes))

    @property
    def _is_run(self) -> np.ndarray:
        """For each column, which of as many runs as the longest has are its own."""
        counts = runs_for(self.sizes)
        return np.arange(counts.max()) < counts[:, None]

    def sums_on_both_sides(self, values: Float[Array, "... bins"]) -> Sides:
        """Within a column: up to each bin, and after it. A small sum keeps its digits."""
        ones, by_run = jnp.ones((RUN, RUN), values.dtype), self._by_run(values)
        left, right = dot(by_run, jnp.triu(ones)), dot(by_run, jnp.tril(ones, -1))
        totals = jnp.pad(self._by_column(left[..., -1]), [(0, 0)] * values.ndim + [(1, 1)])
        before = jnp.cumsum(totals[..., :-2], axis=-1)
        after = lax.cumsum(totals[..., 2:], axis=values.ndim, reverse=True)
        places = np.flatnonzero(self._is_run)

        def plus(part: Array, others: Array) -> Array:
            others = stored(pick(others.reshape(*values.shape[:-1], -1), places, axis=-1))
            return (part + others[..., None]).reshape(values.shape)

        return plus(left, before), plus(right, after)

    def any_by_column(self, flags: Bool[Array, "... bins"]) -> Bool[Array, "... p"]:
        return self._by_column(self._by_run(flags).any(axis=-1)).any(axis=-1)

    def spread(self, values: Float[Array, "... p"]) -> Float[Array, "... bins"]:
        return jnp.repeat(pick(values, self.column, axis=-1), RUN, axis=-1)

    def _by_run(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], -1, RUN)

    def _by_column(self, of_runs: Array) -> Array:
        is_run = self._is_run
        runs = np.where(is_run, is_run.cumsum().reshape(is_run.shape) - 1, is_run.size)
        return jnp.take(stored(of_runs), runs, axis=-1, fill_value=0)


def runs_for(sizes: tuple[int, ...]) -> np.ndarray:
    return -(-np.array(sizes) // RUN)
