"""Products with a design, which cost by its terms and not by its dummy columns.

A factor adds table[code] to the linear predictor. So its gradient is a sum by code, and its part
of a Hessian a cross-tabulation.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from bvjax._base.pytree import Pytree, evolve, static
from bvjax._kernels.blocks import sum_short_blocks
from bvjax._kernels.codes import sum_of_effects
from bvjax._kernels.sums import dot, inner

ROWS_PER_BLOCK = 4096
_MOST_ROWS_PER_CROSS_TABLE = {4: 2**14, 8: 2**16}  # by the bytes of a float, for its accuracy


class CrossProducts(NamedTuple):
    """The parts of Zᵀ·diag(weight)·Z and Zᵀ·score."""

    matrix: Float[Array, "k k"]
    gradient: Float[Array, " k"]
    level_weight: Float[Array, " levels"]
    level_gradient: Float[Array, " levels"]
    coupling: Float[Array, "largest k"]  # of the largest factor's levels with the columns


class Columns(Pytree):
    """A design in a solver's coordinates, with the rows of the data along the last axis.

    Its coefficients are those of `width` columns, and then those of its factors' `levels`. Without
    a `table`, the columns are the rows of `z`. With one, the first `tabled` codes number cells, and
    the table takes the columns' coefficients to those of `z` and of the cells.
    """

    z: Float[Array, "q n"]
    codes: tuple[Int[Array, " n"], ...]
    sizes: tuple[int, ...] = static()  # of each code; a row beyond it gets no effect
    table: Float[Array, "q+cells k"] | None = None
    tabled: int = static(default=0)

    @property
    def width(self) -> int:
        return len(self.z) if self.table is None else self.table.shape[1]

    @property
    def levels(self) -> tuple[int, ...]:
        return self.sizes[self.tabled :]

    @property
    def rows_per_block(self) -> int:
        """Short sums stay accurate in float32, but each block pays for a pass over the levels."""
        return max(ROWS_PER_BLOCK, 2 * sum(self.sizes))

    @property
    def by_cell(self) -> Columns:
        """The design with a coefficient for each cell, as `expand` gives."""
        return Columns(self.z, self.codes, self.sizes)

    def expand(self, coef: Array) -> Array:
        if self.table is None:
            return coef
        own, levels = jnp.split(coef, [self.width], axis=-1)
        return jnp.concatenate([inner(own, self.table), levels], axis=-1)

    def collect(self, sums: Array) -> Array:
        """The transpose of `expand`."""
        if self.table is None:
            return sums
        own, levels = jnp.split(sums, [len(self.table)], axis=-1)
        return jnp.concatenate([dot(own, self.table), levels], axis=-1)

    def without_levels(self) -> Columns:
        return evolve(self, codes=self.codes[: self.tabled], sizes=self.sizes[: self.tabled])

    def with_z(self, z: Array) -> Columns:
        """Other columns, beside the same levels."""
        return Columns(z, self.codes[self.tabled :], self.levels)

    def take(self, rows: Array) -> Columns:
        return evolve(self, z=self.z[:, rows], codes=tuple(code[rows] for code in self.codes))

    def times(self, coef: Array) -> Array:
        """The linear predictor, for coefficients along the last axis."""
        slopes, *effects = parts_of(self.expand(coef), (len(self.z), *self.sizes))
        return dot(slopes, self.z) + sum_of_effects(effects, self.codes)

    def times_exactly(self, coef: Array) -> Array:
        """`times` for terms that cancel. Their leading bits multiply and add without rounding."""
        info = jnp.finfo(coef.dtype)
        leading = evolve(self, z=jax.lax.reduce_precision(self.z, info.nexp, info.nmant // 2 - 1))
        size = jnp.frexp(jnp.abs(coef).max(axis=-1, keepdims=True))[1]
        step = jnp.ldexp(jnp.ones((), coef.dtype), size - info.nmant // 3 - 1)
        rough, slopes = jnp.round(coef / step) * step, self.expand(coef)[..., : len(self.z)]
        rest = leading.times(coef - rough) + dot(slopes, self.z - leading.z)
        return leading.times(rough) + rest

    def sums(self, values: Float[Array, " n"]) -> Array:
        """The transpose of `times`."""
        by_code = (
            jax.ops.segment_sum(values, *own) for own in zip(self.codes, self.sizes, strict=True)
        )
        return self.collect(jnp.concatenate([dot(self.z, values), *by_code]))

    def sum_blocks(self, summand: Callable[..., PyTree], *values: Array, least: int = 0) -> PyTree:
        """Sum `summand(columns, *values)` over blocks of rows. It must be linear in `values`."""

        def on_block(block: PyTree, fresh: Array) -> PyTree:
            z, codes, *own = block
            return summand(evolve(self, z=z, codes=codes), *(each * fresh for each in own))

        rows = self.z, self.codes, *values
        return sum_short_blocks(on_block, rows, max(self.rows_per_block, least), axis=-1)

    def cross_products(self, weight: Array, score: Array) -> CrossProducts:
        crossed = self.tabled + bool(self.levels)  # later factors meet nothing but themselves
        pairs = list(itertools.combinations(range(crossed), 2))

        def summand(block: Columns, weight: Array, score: Array) -> PyTree:
            each = jnp.vstack([weight, score, block.z * weight[None]]).T
            by_code = [
                jax.ops.segment_sum(each if i < crossed else each[:, :2], *own)
                for i, own in enumerate(zip(block.codes, self.sizes, strict=True))
            ]
            across = {(i, j): block._cross_table(i, j, weight) for i, j in pairs}
            return _gram_and_sums(block.z, weight, score), by_code, across

        entries = sum(self.sizes[i] * self.sizes[j] for i, j in pairs)
        least = min(entries, _MOST_ROWS_PER_CROSS_TABLE[weight.dtype.itemsize])
        sums, by_code, across = self.by_cell.sum_blocks(summand, weight, score, least=least)
        (matrix, gradient), by_level = sums, by_code[self.tabled :]
        levels = jnp.vstack([jnp.zeros((0, 2), weight.dtype), *(own[:, :2] for own in by_level)])
        coupling = by_level[0][:, 2:] if by_level else jnp.zeros((0, self.width), weight.dtype)
        if self.table is not None:
            matrix, gradient = self._through_table(matrix, gradient, by_code[: self.tabled], across)
        if self.table is not None and by_level:
            by_cell = (across[i, self.tabled].T for i in range(self.tabled))
            coupling = dot(jnp.hstack([coupling, *by_cell]), self.table)
        return CrossProducts(matrix, gradient, levels[:, 0], levels[:, 1], coupling)

    def _cross_table(self, i: int, j: int, weight: Array) -> Array:
        """By one index, which is quicker than two. Only code j may lie beyond its size."""
        shape = (self.sizes[j], self.sizes[i])
        places = self.codes[j] * self.sizes[i] + self.codes[i]
        return jax.ops.segment_sum(weight, places, math.prod(shape)).reshape(shape).T

    def _through_table(
        self,
        matrix: Array,
        gradient: Array,
        by_cell: list[Array],
        across: dict[tuple[int, int], Array],
    ) -> tuple[Array, Array]:
        """tableᵀ·A·table, given the blocks of A on and above its diagonal; and the gradient."""
        assert self.table is not None
        ends = np.cumsum([len(self.z), *self.sizes[: self.tabled]])
        cells = jnp.vstack(by_cell)
        half = [dot(jnp.vstack([matrix / 2, cells[:, 2:]]).T, self.table)]
        for i, own in enumerate(by_cell):
            half.append(own[:, :1] / 2 * self.table[ends[i] : ends[i + 1]])
            if later := [across[i, j] for j in range(i + 1, self.tabled)]:
                half[-1] += dot(jnp.hstack(later), self.table[ends[i + 1] :])
        upper = dot(self.table.T, jnp.vstack(half))
        return upper + upper.T, dot(jnp.append(gradient, cells[:, 1]), self.table)


def parts_of(values: Array, sizes: Sequence[int]) -> list[Array]:
    """Runs of these sizes along the last axis."""
    return jnp.split(values, np.cumsum(sizes, dtype=int), axis=-1)[:-1]


def gram(z: Float[Array, "k n"], weight: Float[Array, " n"]) -> Float[Array, "k k"]:
    """Z·diag(weight)·Zᵀ. Under a `vmap` of the weights it is still one matrix product."""
    return inner(z * weight[None], z)


def _gram_and_sums(z: Array, weight: Array, score: Array) -> tuple[Array, Array]:
    """`gram` and Z·score from one product: the latter takes a row that symmetry can restore."""
    is_first = jnp.arange(len(z))[:, None] == 0
    product = inner(jnp.where(is_first, score, z * weight[None]), z)
    first = jnp.where(is_first.T, jnp.sum(weight * z[0] ** 2), product[:, 0])
    return jnp.where(is_first, first, product), product[0]
