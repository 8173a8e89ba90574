"""A linear model's design: dense columns, and factors of many levels held as codes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bvjax._core.arrays import NON_NEGATIVE, finite_or_zero
from bvjax._core.blocks import dot, inner, sum_blocks
from bvjax._core.pytree import Pytree, static

ROWS_PER_BLOCK = 2048


class Inputs(Pytree):
    """A design in its own units. The factor with the most `levels` comes first.

    A code equal to the number of levels is that of an unseen level, which has no effect.
    """

    dense: Float[Array, "n p"]
    codes: tuple[Int[Array, " n"], ...] = ()
    levels: tuple[int, ...] = static(default=())

    @property
    def rows_per_block(self) -> int:
        return _rows_per_block(self.levels)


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

    def times(self, coef: Array) -> Array:
        """The linear predictor, for coefficients along the last axis."""
        dense, effects = coef[..., : len(self.z)], coef[..., len(self.z) :]
        return dot(dense, self.z) + sum_of_effects(effects, self.codes, self.levels)

    def sums(self, values: Float[Array, " n"]) -> Array:
        """The transpose of `times`."""
        return jnp.concatenate([inner(values, self.z), self.level_sums(values)])

    def level_sums(self, values: Float[Array, " n"]) -> Array:
        pairs = zip(self.codes, self.levels, strict=True)
        return jnp.concatenate([values[:0], *(jax.ops.segment_sum(values, *p) for p in pairs)])


class Scaling(Pytree):
    """The coordinates that solvers work in: a constant, then centred and scaled columns.

    Without an intercept the constant is 0, so that its coefficient is aliased like any other.
    """

    centre: Float[Array, " p"]
    spread: Float[Array, " p"]
    grain: Float[Array, " p"]  # the rounding that a column's stored values carry, in spreads
    intercept: bool = static()

    @classmethod
    def of(cls, x: Array, weight: Array, intercept: bool, *, rescale: bool = True) -> "Scaling":
        """Coordinates in which the rows that have `weight` are of size about 1."""
        x, weight = jax.lax.stop_gradient((x, weight))
        weight = jnp.where(NON_NEGATIVE.holds(weight), weight, 0)
        rows, eps = (x, weight / jnp.where(weight.any(), weight.sum(), 1)), jnp.finfo(x.dtype).eps

        def means(*functions: Callable[[Array], Array]) -> list[Array]:
            def summand(block: tuple[Array, Array], fresh: Array) -> list[Array]:
                return [dot(block[1] * fresh, of(finite_or_zero(block[0]))) for of in functions]

            return sum_blocks(summand, rows, ROWS_PER_BLOCK)

        (mean,) = means(lambda x: x)
        centre = mean * intercept
        spread, fraction = means(lambda x: jnp.abs(x - centre), lambda x: x - jnp.floor(x))
        # A dummy stays 0 outside its level, so the rounding of other rows cannot drown it.
        centre = jnp.where(jnp.abs(centre) > spread, centre, 0)
        # A column that rounding alone keeps off its centre is left unscaled.
        varies = spread > 8 * eps * jnp.abs(centre)
        spread = jnp.where(varies & rescale, spread, 1)
        is_exact = (fraction == 0) & (jnp.abs(mean) < 2 / eps)
        return cls(centre, spread, jnp.where(is_exact, 0, eps * jnp.abs(mean) / spread), intercept)

    def columns(self, x: Inputs) -> Columns:
        scaled = finite_or_zero((finite_or_zero(x.dense) - self.centre) * (1 / self.spread))
        z = jnp.pad(scaled.T, ((1, 0), (0, 0)), constant_values=float(self.intercept))
        return Columns(z, x.codes, x.levels)

    def per_unit(self, values: Array) -> Array:
        """`values` over the spreads, which are 1 for any levels that follow the columns."""
        return values / jnp.pad(self.spread, (0, len(values) - len(self.spread)), constant_values=1)


class Standardized(Pytree):
    """A whole design in a solver's coordinates, which all its fits can share."""

    scaling: Scaling
    columns: Columns


def sum_of_effects(effects: Array, codes: tuple[Array, ...], levels: tuple[int, ...]) -> Array:
    """What the factors add to each row, given all their levels' effects along the last axis."""
    parts = jnp.split(effects, np.cumsum(levels, dtype=int), axis=-1)
    found = (
        jnp.take(part, own, axis=-1, fill_value=0) for part, own in zip(parts, codes, strict=False)
    )
    return sum(found, start=jnp.zeros((), effects.dtype))


def gram(z: Float[Array, "k n"], weight: Float[Array, " n"]) -> Float[Array, "k k"]:
    """Z·diag(weight)·Zᵀ. Under a `vmap` of the weights it is still one matrix product."""
    return inner(z * weight, z)


def _rows_per_block(levels: tuple[int, ...]) -> int:
    """Short sums stay accurate in float32, but each block pays for a pass over the levels."""
    return max(ROWS_PER_BLOCK, 2 * sum(levels))
