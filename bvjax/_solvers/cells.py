"""Dummy columns by the cell: rows that share their factors' levels share all those columns.

A portfolio has far fewer cells than rows, so one fit need never read the dummies row by row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from bvjax._base.pytree import Pytree, evolve, static
from bvjax._kernels.blocks import dot, inner, sum_short_blocks
from bvjax._solvers.columns import Columns, Inputs, Scaling, gram


class Cells(Pytree):
    """Another view of a dense design: `table[cell]`, with `loose` in the columns at `places`."""

    table: Float[Array, "cells p"]
    cell: Int[Array, " n"]
    loose: Float[Array, "n q"]
    places: tuple[int, ...] = static()

    def take(self, rows: Array) -> Float[Array, "rows p"]:
        return self.table[self.cell[rows]].at[:, np.array(self.places, int)].set(self.loose[rows])

    def columns(self, scaling: Scaling) -> CellColumns:
        places = np.array(self.places, int)
        own = jax.tree.map(lambda values: values[places], scaling)
        rows = (0, *(place + 1 for place in self.places))
        table = scaling.columns(Inputs(self.table)).z.at[np.array(rows)].set(0)
        return CellColumns(own.columns(Inputs(self.loose)).z, (), (), table, self.cell, rows)


class CellColumns(Columns):
    """Here `z` holds only the `rows` of the design that vary within a cell, and the constant."""

    table: Float[Array, "k cells"]
    cell: Int[Array, " n"]
    rows: tuple[int, ...] = static()

    @property
    def width(self) -> int:
        return len(self.table)

    def times(self, coef: Array) -> Array:
        by_cell = jnp.take(dot(coef, self.table), self.cell, axis=-1, mode="clip")
        return dot(self.rows_of(coef), self.z) + by_cell

    def rows_of(self, coef: Array) -> Array:
        return coef[..., np.array(self.rows)]

    def sums(self, values: Array) -> Array:
        by_cell = dot(self.table, self._by_cell(values))
        return by_cell.at[np.array(self.rows)].set(dot(self.z, values))

    def moments(self, weight: Array, score: Array) -> tuple[Array, Array]:
        def summand(block: Any, weight: Array, score: Array) -> list[Array]:
            each = jnp.vstack([weight, score, block.z * weight[None]])
            return [block._by_cell(each.T), inner(each, block.z)]

        by_cell, within = self.sum_blocks(summand, weight, score)
        rows, across = np.array(self.rows), dot(self.table, by_cell[:, 1:])
        cross = jnp.zeros((self.width, self.width)).at[:, rows].set(across[:, 1:])
        matrix = gram(self.table, by_cell[:, 0]) + cross + cross.T
        return matrix.at[np.ix_(rows, rows)].set(within[2:]), across[:, 0].at[rows].set(within[1])

    def sum_blocks(self, summand: Callable[..., PyTree], *values: Array) -> PyTree:
        def on_block(block: tuple[Array, ...], fresh: Array) -> PyTree:
            z, cell, *own = block
            return summand(evolve(self, z=z, cell=cell), *(each * fresh for each in own))

        most = max(self.rows_per_block, 2 * self.table.shape[1])
        return sum_short_blocks(on_block, (self.z, self.cell, *values), most, axis=-1)

    def _by_cell(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.cell, self.table.shape[1], mode="promise_in_bounds")
