"""The coordinates that solvers work in."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from bvjax._base.arrays import NON_NEGATIVE, aligned, finite_or_zero
from bvjax._base.pytree import Pytree, static
from bvjax._kernels.codes import sum_of_effects
from bvjax._kernels.sums import dot, inner, once, weighted_rows
from bvjax._solvers.columns import Columns, parts_of
from bvjax._solvers.inputs import Inputs


class Scaling(Pytree):
    """A constant, then centred and scaled columns.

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
        x, total, eps = finite_or_zero(x), weight.sum(), jnp.finfo(x.dtype).eps
        share = weight / jnp.where(total > 0, total, 1)
        # Around one row, so that the mean of a constant column is exact.
        row = x[share.argmax()]
        mean = row + weighted_rows(share, x - row[None])
        centre = mean * intercept
        spread = weighted_rows(share, jnp.abs(x - centre[None]))
        fraction = weighted_rows(share, x - jnp.floor(x))
        # A dummy stays 0 outside its level, so the rounding of other rows cannot drown it.
        centre = jnp.where(jnp.abs(centre) > spread, centre, 0)
        # A column that rounding alone keeps off its centre is left unscaled.
        varies = spread > 8 * eps * jnp.abs(centre)
        # A power of 2 scales without rounding.
        spread = once(jnp.ldexp(0.5, jnp.frexp(jnp.where(varies & rescale, spread, 1))[1]))
        is_exact = (fraction == 0) & (jnp.abs(mean) < 2 / eps)
        return cls(centre, spread, jnp.where(is_exact, 0, eps * jnp.abs(mean) / spread), intercept)

    def columns(self, x: Inputs) -> Columns:
        if not x.crossing:
            return Columns(self._rows(x.dense(), slice(None)), x.level_codes, x.levels)
        (codes, sizes), raw, places = x.cells(), x.table(), x.loose_places
        by_cell = finite_or_zero((raw - self.centre[None]) / self.spread[None])
        of_z = np.append(0, places + 1)[:, None] == np.arange(x.width + 1)
        table = jnp.vstack([of_z, jnp.pad(by_cell, ((0, 0), (1, 0)))])
        z = self._rows(x.loose, places)
        return Columns(z, codes + x.level_codes, sizes + x.levels, table, len(sizes))

    def predictor(self, x: Inputs, coef: Float[Array, "... k+levels"]) -> Float[Array, "... n"]:
        """`columns(x).times(coef)`, for rows that are read only once."""
        x = x.for_one_reading()
        slopes = jnp.divide(*aligned(coef[..., 1 : 1 + x.width], self.spread))
        places, loose, centre = x.loose_places if x.dummies else slice(None), x.loose, self.centre
        if loose.dtype != jnp.float64:  # which is precise enough to spare a centred copy
            loose, centre = loose - centre[None, places], centre.at[places].set(0)
        eta = (coef[..., 0] - dot(slopes, centre))[..., None] + inner(slopes[..., places], loose)
        effects = x.effects(slopes) + parts_of(coef[..., 1 + x.width :], x.levels)
        return eta + sum_of_effects(effects, x.codes)

    def per_unit(self, values: Array) -> Array:
        """`values` over the spreads, which are 1 for any levels that follow the columns."""
        return values / jnp.pad(self.spread, (0, len(values) - len(self.spread)), constant_values=1)

    def _rows(self, x: Array, places: np.ndarray | slice) -> Array:
        scaled = (finite_or_zero(x) - self.centre[None, places]) * (1 / self.spread[None, places])
        padding = (1, 0), (0, 0)
        return jnp.pad(finite_or_zero(scaled).T, padding, constant_values=float(self.intercept))


class Standardized(Pytree):
    """A whole design in a solver's coordinates, which all its fits can share."""

    scaling: Scaling
    columns: Columns

    @classmethod
    def of(cls, x: Inputs, scaling: Scaling) -> Standardized:
        return cls(scaling, scaling.columns(x))
