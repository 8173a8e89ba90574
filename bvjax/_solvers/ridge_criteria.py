"""Ridge's criteria where the general ones are slow: at many penalties, and on wide designs."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from bvjax._base.pytree import Pytree
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, inner
from bvjax._kernels.tangents import only_change
from bvjax._solvers import ridge
from bvjax._solvers.centred import CentredRows
from bvjax._solvers.criteria import has_digits
from bvjax._solvers.factor import factorize
from bvjax._solvers.problem import Problem


class Spectrum(Pytree):
    """One decomposition, after which any penalty costs little. Only that has a gradient."""

    u: Float[Array, "n r"]
    squares: Float[Array, " r"]  # of the singular values
    along: Float[Array, " r"]  # the outcomes, on `u`
    residual: Float[Array, " n"]  # and what they leave
    rest: Float[Array, " n"]  # 1 − leverage, without a penalty
    is_live: Array
    freedom: Array

    @classmethod
    def of(cls, problem: Problem) -> Spectrum:
        own = _centred(lax.stop_gradient(problem))
        u, values, _, _ = ridge.svd(own.rows, jnp.sum(own.rows**2, axis=0))
        u, is_live = u * (values > 0)[None], own.root > 0
        along, rest = dot(own.target, u), 1 - own.constant**2 - jnp.sum(u**2, axis=1)
        # A row that is interpolated must leave nothing, or a tiny penalty would divide roundings.
        residual, rest = (
            jnp.where(has_digits(rest), each, 0) for each in (own.target - dot(u, along), rest)
        )
        freedom = problem.data.copies.sum() - problem.intercept
        return cls(u, values**2, along, residual, rest, is_live, freedom)

    def leave_one_out(self, penalty: Array) -> Array:
        """The sum of squares."""
        shrinkage = penalty / (self.squares + penalty)
        residual = self.residual + dot(self.u, shrinkage * self.along)
        rest = jnp.where(self.is_live, self.rest + dot(self.u**2, shrinkage), 1)
        return jnp.sum((self.is_live * residual / rest) ** 2)

    def reml(self, penalty: Array) -> Array:
        """Less a constant."""
        deviance = jnp.sum(self.residual**2) + dot(
            self.along**2, penalty / (self.squares + penalty)
        )
        return (self.freedom * jnp.log(deviance) + jnp.log1p(self.squares / penalty).sum()) / 2


def residuals_left_out(problem: Problem, penalty: Array) -> Array:
    """(K⁻¹y)ᵢ / K⁻¹ᵢᵢ, for the rows' penalized Gram matrix K. It holds at a penalty of 0 too."""
    own = _centred(problem)
    typical = lax.stop_gradient(jnp.sum(own.rows**2) / len(own.rows))
    matrix = own.gram(typical) + penalty * jnp.eye(len(own.rows))
    factor = factorize(lax.stop_gradient(matrix))
    inverse = inner(factor.whitening, factor.whitening)
    change = dot(only_change(matrix), inverse)
    inverse -= dot(inverse, change - dot(change, change))  # right to the second order
    gain = diagonal(inverse) - own.constant**2 / (typical + penalty)
    residuals = dot(inverse, own.target) / (gain * jnp.where(own.root > 0, own.root, 1))
    return jnp.where(factor.clear.all(), residuals, jnp.nan)


def _centred(problem: Problem) -> CentredRows:
    return CentredRows.of(ridge.scaling_of(problem).columns(problem.x).z, *ridge.target_of(problem))
