"""The penalized deviance that linear learners minimize, and its derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._core.arrays import NON_NEGATIVE, SAFE, finite_or_zero
from bvjax._core.blocks import dot, inner, sum_blocks
from bvjax._core.data import Data
from bvjax._core.design import Points, values_of
from bvjax._core.links import Likelihood
from bvjax._core.pytree import Pytree, static

ROWS_PER_BLOCK = 2048


class Scaling(Pytree):
    """The coordinates that solvers work in: a constant, then centred and scaled columns.

    Without an intercept the constant is 0, so that its coefficient is aliased like any other.
    """

    centre: Float[Array, " p"]
    spread: Float[Array, " p"]
    intercept: bool = static()

    def columns(self, x: Points) -> Float[Array, "p+1 n"]:
        """One row for each column, so that sums over the data run along memory."""
        scaled = finite_or_zero((finite_or_zero(values_of(x)) - self.centre) * (1 / self.spread))
        return jnp.pad(scaled.T, ((1, 0), (0, 0)), constant_values=float(self.intercept))

    def penalties(self, penalty: Float[Array, " p"]) -> Float[Array, " p+1"]:
        return jnp.pad(penalty / self.spread / self.spread, (1, 0))


class Standardized(Pytree):
    """A whole design in a solver's coordinates, which all its fits can share."""

    scaling: Scaling
    z: Float[Array, "p+1 n"]


class Solution(Pytree):
    """Coefficients of `scaling.columns`. They are 0 where the fit failed."""

    coef: Float[Array, " p+1"]
    scaling: Scaling
    aliased: Bool[Array, " p+1"]
    blamed: Bool[Array, " p+1"]
    iterations: Int[Array, ""]
    status: Int[Array, ""]


class Problem(Pytree):
    """Minimize ½ Σ w·d(y, μ) + ½ Σ penalty·β², where `data.x` is a plain matrix."""

    data: Data
    penalty: Float[Array, " p"]
    likelihood: Likelihood = static()
    intercept: bool = static()

    def is_valid(self) -> Array:
        return self.data.is_valid(self.likelihood.family) & NON_NEGATIVE.holds(self.penalty).all()

    def scaling(self, weight: Array, *, rescale: bool = True) -> Scaling:
        """Coordinates in which the rows that have `weight` are of size about 1."""
        x, weight = jax.lax.stop_gradient((self.data.x, weight))
        weight = jnp.where(NON_NEGATIVE.holds(weight), weight, 0)
        rows = (x, weight / jnp.where(weight.any(), weight.sum(), 1))

        def mean(of: Callable[[Array], Array]) -> Array:
            def summand(block: tuple[Array, Array], fresh: Array) -> Array:
                return dot(block[1] * fresh, of(finite_or_zero(block[0])))

            return sum_blocks(summand, rows, ROWS_PER_BLOCK)

        centre = mean(lambda x: x) if self.intercept else jnp.zeros_like(self.penalty)
        spread = mean(lambda x: jnp.abs(x - centre)) if rescale else jnp.ones_like(centre)
        # A column that rounding alone keeps off its centre is left unscaled.
        varies = spread > 8 * jnp.finfo(centre.dtype).eps * jnp.abs(centre)
        return Scaling(centre, jnp.where(varies, spread, 1), self.intercept)

    def standardize(self) -> Standardized:
        scaling = self.scaling(self.data.weight)
        return Standardized(scaling, scaling.columns(self.data.x))

    def gradient(self, scaling: Scaling, coef: Array) -> Array:
        def summand(rows: Data) -> Array:
            y, weight, eta = self.at(rows, dot(coef, z := scaling.columns(rows.x)))
            return inner(weight * self.likelihood.score(y, eta), z)

        sums = self.data.sum_blocks(summand, ROWS_PER_BLOCK)
        return sums + scaling.penalties(self.penalty) * coef

    def hessian(self, scaling: Scaling, coef: Array, *, expected: bool = False) -> Array:
        def summand(rows: Data) -> Array:
            y, weight, eta = self.at(rows, dot(coef, z := scaling.columns(rows.x)))
            if expected:
                return gram(z, weight * self.likelihood.expected_curvature(eta))
            return gram(z, weight * self.likelihood.observed_curvature(y, eta))

        sums = self.data.sum_blocks(summand, ROWS_PER_BLOCK)
        return sums + jnp.diag(scaling.penalties(self.penalty))

    def at(self, rows: Data, product: Array) -> tuple[Array, Array, Array]:
        """The outcomes, weights and η of some rows, made harmless where the weight is 0."""
        live, eta = rows.weight > 0, product if rows.offset is None else product + rows.offset
        harmless = self.likelihood.start(jnp.asarray(SAFE, eta.dtype))
        weight = jnp.where(live, rows.weight, 0)
        return jnp.where(live, rows.y, SAFE), weight, jnp.where(live, eta, harmless)


def gram(z: Float[Array, "k n"], weight: Float[Array, " n"]) -> Float[Array, "k k"]:
    """Z·diag(weight)·Zᵀ. Under a `vmap` of the weights it is still one matrix product."""
    return inner(z * weight, z)
