"""One Newton step: to the minimum of a GLM's local quadratic model, with any `l1`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from bvjax._kernels.sums import dot
from bvjax._solvers import lasso
from bvjax._solvers.hessian import Hessian, Inverse, Quadratic
from bvjax._solvers.objective import Objective


class Step(NamedTuple):
    change: Array  # in the coefficients
    move: Array  # in η
    is_partial: Array  # so that its being short does not show convergence
    is_settled: Array  # no coefficient meets or leaves 0 by the lasso's choice
    dependent: Array  # the columns without `l1` that the model cannot place
    hessian: Hessian
    matrix: Array  # that Hessian over the dense columns
    inverse: Inverse


def newton_step(objective: Objective, coef: Array, eta: Array, kept: Array, fisher: Array) -> Step:
    """The step in the `kept` columns, by the observed curvature or else by `fisher`'s."""
    likelihood, penalty, size = objective.likelihood, objective.penalty, len(kept)
    curvature = likelihood.expected_curvature(eta)
    if not likelihood.is_canonical:
        curvature = jnp.where(fisher, curvature, likelihood.observed_curvature(objective.y, eta))
    hessian = Hessian(objective.columns, objective.weight * curvature, penalty.l2)
    score = objective.weight * likelihood.score(objective.y, eta)
    of_penalty = penalty.gradient(coef)

    quadratic = hessian.quadratic(score, of_penalty)
    active = kept & penalty.is_smooth_at(coef)[:size]
    inverse = hessian.resolve(quadratic, active, score, of_penalty, objective.method.is_careful)
    change = quadratic.step(jnp.zeros(size)) - dot(inverse.whitening, inverse.gradient)
    if not hessian.inverts_exactly:
        left = objective.columns.sums(score) + of_penalty + hessian.times(change)
        change -= hessian.solve(inverse, left)

    l1, dependent = penalty.l1[:size], (active & ~inverse.kept) | inverse.doubtful
    smooth = change, jnp.array(False), jnp.array(True)
    change, is_partial, is_settled = smooth
    if objective.method.has_l1:
        change, is_partial, is_settled = lax.cond(
            l1.any(),
            lambda: _with_lasso(smooth[0], coef[:size], l1, dependent, quadratic, inverse),
            lambda: smooth,
        )
    flags = is_partial, is_settled, dependent & (l1 == 0)
    return Step(change, objective.move(change), *flags, hessian, quadratic.matrix, inverse)


def _with_lasso(
    smooth: Array, coef: Array, l1: Array, dependent: Array, quadratic: Quadratic, inverse: Inverse
) -> tuple[Array, Array, Array]:
    """The lasso's own step until the signs settle, and then the more accurate `smooth` one."""
    size, eps = len(coef), jnp.finfo(coef.dtype).eps
    prices = jnp.where((l1 > 0) | inverse.kept, l1, jnp.inf)
    best = lasso.minimize(quadratic.matrix, prices, coef, quadratic.gradient - l1 * jnp.sign(coef))
    is_settled = (((jnp.sign(best) == jnp.sign(coef)) & ~dependent) | (l1 == 0)).all()
    is_rough = eps**0.75 * inverse.cancellation().max() > 1
    # Along a flat direction the penalty can fall, though η does not move.
    is_rough |= dot(l1, jnp.abs(best)) < dot(l1, jnp.abs(coef)) * (1 - 8 * jnp.sqrt(eps))

    zeros_at = lasso.distance_to_zero(l1, coef, smooth[:size])
    length = jnp.minimum(zeros_at.min(), 1)
    smooth *= length
    smooth = smooth.at[:size].set(jnp.where(zeros_at <= length, -coef, smooth[:size]))
    change = jnp.where(is_settled, smooth, quadratic.step(best - coef))
    return change, jnp.where(is_settled, length < 1, is_rough), is_settled
