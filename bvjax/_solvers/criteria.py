"""Leave-one-out predictions and the marginal likelihood, from one linear fit.

Both come from log|H|, whose derivative in a row's curvature is that row's xᵀH⁻¹x.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._base.pytree import evolve
from bvjax._families.families import Gamma
from bvjax._families.family import Family
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot
from bvjax._kernels.tangents import only_change
from bvjax._solvers.hessian import Hessian, Inverse
from bvjax._solvers.problem import Problem, Solution

_DISPERSION_STEPS = 16


class _Optimum(NamedTuple):
    y: Array
    weight: Array
    eta: Array
    hessian: Hessian

    @classmethod
    def of(cls, problem: Problem, solution: Solution) -> _Optimum:
        columns = solution.scaling.columns(problem.x)
        rows = problem.at(problem.data, columns.times(solution.coef), absent=True)
        return cls(*rows, problem.hessian(solution.scaling, columns, solution.coef))


def leave_one_out(problem: Problem, solution: Solution) -> Array:
    """Each row's mean after one Newton step without it; NaN where no other row places it."""
    y, weight, eta, hessian = _Optimum.of(problem, solution)

    def in_curvature(curvature: Array) -> tuple[Array, Inverse]:
        return _log_determinant(problem, solution, evolve(hessian, weight=curvature))

    variance, inverse = jax.grad(in_curvature, has_aux=True)(hessian.weight)
    rest = 1 - hessian.weight * variance
    is_placed = has_digits(rest) & ~inverse.doubtful.any()
    step = weight * problem.likelihood.score(y, eta) * variance / jnp.where(is_placed, rest, 1)
    return jnp.where(is_placed, problem.likelihood.mean(eta + step), jnp.nan)


def has_digits(rest: Array) -> Array:
    """Whether 1 − leverage is more than its rounding."""
    return rest > jnp.finfo(rest.dtype).eps ** 0.6


def reml(problem: Problem, solution: Solution) -> Array:
    """The negative log marginal likelihood, by Laplace's approximation."""
    (y, weight, eta, hessian), scaling = _Optimum.of(problem, solution), solution.scaling
    family, l2, data = problem.likelihood.family, hessian.l2, problem.data
    of_hessian, inverse = _log_determinant(problem, solution, hessian)
    kept = jnp.pad(inverse.kept, (0, len(l2) - len(inverse.kept)), constant_values=True)
    is_penalized, is_free = kept & (l2 > 0), kept & (l2 == 0)

    of_penalty = jnp.log(jnp.where(is_penalized, l2, 1)).sum()
    if hessian.coupling is not None:
        gain = is_penalized * lax.rsqrt(jnp.where(is_penalized, l2, 1))
        of_penalty += _log_determinant_near_identity(hessian.coupling * jnp.outer(gain, gain))
    # The flat prior of the free coefficients is in the columns' own units.
    of_hessian += 2 * dot(is_free[1 : len(inverse.kept)], jnp.log(scaling.spread))

    deviance = dot(weight, family.unit_deviance(y, problem.likelihood.mean(eta)))
    deviance += 2 * problem.penalty.scaled(scaling).value(solution.coef)
    rows = y, jnp.where(data.copies > 0, data.prior_weight, 1), data.copies
    value = _profiled(family, deviance, is_free.sum(), rows) + (of_hessian - of_penalty) / 2
    return jnp.where(inverse.doubtful.any(), jnp.nan, value)


def _profiled(family: Family, deviance: Array, free: Array, rows: tuple[Array, ...]) -> Array:
    """The part that depends on the dispersion, at its least."""
    y, weight, copies = rows

    def rest(log_dispersion: Array) -> Array:
        saturated = family.saturated_log_likelihood(y, jnp.exp(log_dispersion) / weight)
        return -jnp.sum(copies * saturated) - free / 2 * (log_dispersion + jnp.log(2 * jnp.pi))

    def improve(_: Array, log_dispersion: Array) -> Array:
        return jnp.log(deviance / 2 / jax.grad(rest)(log_dispersion))

    best = jnp.zeros(())
    if not family.has_unit_dispersion:
        # Only for Gamma is `rest` not straight, so that one step would not be exact.
        steps = _DISPERSION_STEPS if family == Gamma() else 1
        best = lax.fori_loop(0, steps, improve, jnp.log(deviance / copies.sum()))
    return deviance / 2 * jnp.exp(-best) + rest(best)


def _log_determinant(
    problem: Problem, solution: Solution, hessian: Hessian
) -> tuple[Array, Inverse]:
    """Its value comes from a factor, and its derivatives from log det(I + whitened change)."""
    zeros = (jnp.zeros_like(hessian.weight), jnp.zeros_like(hessian.l2))
    size = solution.aliased.size
    quadratic = hessian.quadratic(*zeros)
    fixed, first = lax.stop_gradient((hessian, quadratic))
    inverse = fixed.resolve(first, ~solution.aliased, *zeros, problem.method.is_careful)
    whitening = inverse.whitening[:size]
    if hessian.columns.table is None:  # whose columns may be nearly collinear
        matrix = hessian.quadratic(*zeros, inverse.whitening).matrix
    else:
        matrix = dot(whitening.T, dot(quadratic.matrix, whitening))
    if hessian.coupling is not None:
        matrix += dot(whitening.T, dot(hessian.coupling, whitening))
    value = 2 * jnp.log(jnp.where(inverse.kept, diagonal(inverse.root), 1)).sum()
    if hessian.columns.levels:  # the derivatives of an empty sum can break the export to XLA
        value += jnp.log(quadratic.diagonal[size:]).sum()
    return value + _log_determinant_near_identity(only_change(matrix)), inverse


def _log_determinant_near_identity(change: Array) -> Array:
    """log|I + change| at a change of 0, with right derivatives to the third order."""
    return diagonal(change).sum() + jnp.sum(change * (dot(change, change) / 3 - change / 2))
