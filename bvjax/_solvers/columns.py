"""A linear model's design: dense columns, and factors of many levels held as codes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from bvjax._base.arrays import NON_NEGATIVE, finite_or_zero
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._kernels.blocks import dot, inner, once, sum_short_blocks

ROWS_PER_BLOCK = 4096
_ROWS_TO_SAMPLE = 2**14


class Inputs(Pytree):
    """A design in its own units. The factor with the most `levels` comes first.

    A code equal to the number of levels is that of an unseen level, which has no effect.
    """

    dense: Float[Array, "n p"]
    codes: tuple[Int[Array, " n"], ...] = ()
    levels: tuple[int, ...] = static(default=())
    cells: Any = None  # another view of `dense`; where it is the only one used, XLA drops `dense`
    has_dummies: bool = static(default=False)

    @property
    def rows_per_block(self) -> int:
        return _rows_per_block(self.levels)

    def sample(self, weight: Array) -> tuple[Array, Array]:
        """Enough dense rows to show each column's size. The heaviest of a run stands for it."""
        if (every := len(weight) // _ROWS_TO_SAMPLE) < 2:
            return self.dense, weight
        runs = weight[: every * _ROWS_TO_SAMPLE].reshape(-1, every)
        rows = runs.argmax(axis=1) + every * jnp.arange(len(runs))
        return self.cells.take(rows) if self.cells else self.dense[rows], runs.sum(axis=1)


class Columns(Pytree):
    """A design in a solver's coordinates, with the rows of the data along the last axis.

    Its coefficients are those of the rows of `z`, and then those of each factor's levels.
    """

    z: Float[Array, "k n"]
    codes: tuple[Int[Array, " n"], ...]
    levels: tuple[int, ...] = static()

    @property
    def rows_per_block(self) -> int:
        return _rows_per_block(self.levels)

    @property
    def width(self) -> int:
        return len(self.z)

    def times(self, coef: Array) -> Array:
        """The linear predictor, for coefficients along the last axis."""
        effects = sum_of_effects(coef[..., len(self.z) :], self.codes, self.levels)
        return dot(self.rows_of(coef), self.z) + effects

    def times_exactly(self, coef: Array) -> Array:
        """`times` for terms that cancel. Their leading bits multiply and add without rounding."""
        info = jnp.finfo(coef.dtype)
        leading = evolve(self, z=jax.lax.reduce_precision(self.z, info.nexp, info.nmant // 2 - 1))
        size = jnp.frexp(jnp.abs(coef).max(axis=-1, keepdims=True))[1]
        step = jnp.ldexp(jnp.ones((), coef.dtype), size - info.nmant // 3 - 1)
        rough = jnp.round(coef / step) * step
        rest = leading.times(coef - rough) + dot(self.rows_of(coef), self.z - leading.z)
        return leading.times(rough) + rest

    def rows_of(self, coef: Array) -> Array:
        """The coefficients of the rows of `z`."""
        return coef[..., : len(self.z)]

    def sums(self, values: Float[Array, " n"]) -> Array:
        """The transpose of `times`."""
        return jnp.concatenate([dot(self.z, values), self.level_sums(values)])

    def moments(self, weight: Array, score: Array) -> tuple[Array, Array]:
        """Z·diag(weight)·Zᵀ and Z·score, over the dense columns."""
        return self.sum_blocks(lambda block, *rows: moments_of(block.z, *rows), weight, score)

    def sum_blocks(self, summand: Callable[..., PyTree], *values: Array) -> PyTree:
        """Sum `summand(columns, *values)` over blocks of rows. It must be linear in `values`."""

        def on_block(block: tuple[Any, ...], fresh: Array) -> PyTree:
            return summand(block[0], *(each * fresh for each in block[1:]))

        return sum_short_blocks(on_block, (self, *values), self.rows_per_block, axis=-1)

    def level_sums(self, values: Float[Array, " n"]) -> Array:
        pairs = zip(self.codes, self.levels, strict=True)
        return jnp.concatenate([values[:0], *(jax.ops.segment_sum(values, *p) for p in pairs)])


class Scaling(Pytree):
    """The coordinates that solvers work in: a constant, then centred and scaled columns.

    Without an intercept the constant is 0, so that its coefficient is aliased like any other.
    """

    centre: Float[Array, " p"]
    spread: Float[Array, " p"]
    rounding: Float[Array, " p"]  # the rounding that a column's stored values carry, in spreads
    intercept: bool = static()

    @classmethod
    def of(cls, inputs: Inputs, weight: Array, intercept: bool, *, rescale: bool = True) -> Scaling:
        """Coordinates in which the rows that have `weight` are of size about 1."""
        x, weight = inputs.sample(jnp.where(NON_NEGATIVE.holds(weight), weight, 0))
        x, weight = jax.lax.stop_gradient((x, weight))
        rows, eps = (x, weight / jnp.where(weight.any(), weight.sum(), 1)), jnp.finfo(x.dtype).eps

        def means(*functions: Callable[[Array], Array]) -> list[Array]:
            def summand(block: tuple[Array, Array], fresh: Array) -> list[Array]:
                return [dot(block[1] * fresh, of(finite_or_zero(block[0]))) for of in functions]

            return sum_short_blocks(summand, rows, ROWS_PER_BLOCK)

        (mean,) = means(lambda x: x)
        centre = mean * intercept
        spread, fraction = means(lambda x: jnp.abs(x - centre[None]), lambda x: x - jnp.floor(x))
        # A dummy stays 0 outside its level, so the rounding of other rows cannot drown it.
        centre = jnp.where(jnp.abs(centre) > spread, centre, 0)
        # A column that rounding alone keeps off its centre is left unscaled.
        varies = spread > 8 * eps * jnp.abs(centre)
        # A power of 2 scales without rounding.
        spread = once(jnp.ldexp(0.5, jnp.frexp(jnp.where(varies & rescale, spread, 1))[1]))
        is_exact = (fraction == 0) & (jnp.abs(mean) < 2 / eps)
        return cls(centre, spread, jnp.where(is_exact, 0, eps * jnp.abs(mean) / spread), intercept)

    def columns(self, x: Inputs) -> Columns:
        scaled = finite_or_zero(
            (finite_or_zero(x.dense) - self.centre[None]) * (1 / self.spread[None])
        )
        z = jnp.pad(scaled.T, ((1, 0), (0, 0)), constant_values=float(self.intercept))
        return Columns(z, x.codes, x.levels)

    def per_unit(self, values: Array) -> Array:
        """`values` over the spreads, which are 1 for any levels that follow the columns."""
        return values / jnp.pad(self.spread, (0, len(values) - len(self.spread)), constant_values=1)


class Standardized(Pytree):
    """A whole design in a solver's coordinates, which all its fits can share.

    A batch of fits is quickest with `dense`, and one fit with `columns`, which may be the same.
    """

    scaling: Scaling
    dense: Columns
    by_cell: Columns | None

    @classmethod
    def of(cls, x: Inputs, scaling: Scaling) -> Standardized:
        return cls(scaling, scaling.columns(x), x.cells and x.cells.columns(scaling))

    @property
    def columns(self) -> Columns:
        return self.by_cell or self.dense


def sum_of_effects(effects: Array, codes: tuple[Array, ...], levels: tuple[int, ...]) -> Array:
    """What the factors add to each row, given all their levels' effects along the last axis."""
    parts = jnp.split(effects, np.cumsum(levels, dtype=int), axis=-1)
    found = (
        jnp.take(part, own, axis=-1, fill_value=0) for part, own in zip(parts, codes, strict=False)
    )
    return sum(found, start=jnp.zeros((), effects.dtype))


def gram(z: Float[Array, "k n"], weight: Float[Array, " n"]) -> Float[Array, "k k"]:
    """Z·diag(weight)·Zᵀ. Under a `vmap` of the weights it is still one matrix product."""
    return inner(z * weight[None], z)


def moments_of(z: Array, weight: Array, score: Array) -> tuple[Array, Array]:
    """`gram` and Z·score from one product: the latter takes a row that symmetry can restore."""
    is_first = jnp.arange(len(z))[:, None] == 0
    product = inner(jnp.where(is_first, score, z * weight[None]), z)
    first = jnp.where(is_first.T, jnp.sum(weight * z[0] ** 2), product[:, 0])
    return jnp.where(is_first, first, product), product[0]


def _rows_per_block(levels: tuple[int, ...]) -> int:
    """Short sums stay accurate in float32, but each block pays for a pass over the levels."""
    return max(ROWS_PER_BLOCK, 2 * sum(levels))
