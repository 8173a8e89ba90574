"""Many GLM fits on one design, for the price of two matrix products a pass.

Every replicate starts at the fit to the pooled data, in coordinates where the pooled Hessian is
the identity, and BFGS learns the rest. That needs no Hessian of its own. A replicate is accepted
only if its gradient vanishes and its curvature is near the pooled one; Newton's method takes the
others, and so gives every diagnosis. The levels of one coded factor follow each step, and then take
a Newton step of their own.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._kernels.blocks import dot, total, vmap_axes
from bvjax._kernels.linalg import diagonal
from bvjax._solvers import lasso
from bvjax._solvers.batch_gradient import batch_gradient, in_float32
from bvjax._solvers.columns import Columns, Inputs, Standardized
from bvjax._solvers.newton import newton
from bvjax._solvers.pooled import LEAST_CURVATURE, PooledFit, Preconditioner
from bvjax._solvers.problem import Penalty, Problem, Solution

_MAX_PASSES = 24
_SWEEPS_PER_PASS = 8


class _Search(NamedTuple):
    """BFGS, with replicates along the last axis. All but `coef` is in whitened coordinates."""

    coef: Float[Array, "k+levels r"]
    step: Float[Array, "k r"]  # the one that led to `coef`
    gradient: Float[Array, "k r"]  # before that step
    inverse: Float[Array, "k k r"]
    error: Float[Array, " r"]  # the distance left, in tolerances; NaN once abandoned
    passes: Int[Array, ""]


def solve_batch(
    problem: Problem, varies: Data[Inputs], design: Standardized, pooled_fit: PooledFit
) -> Solution:
    """Solve a batch whose leaves have a leading axis where `varies`. Its scaling is left out."""
    is_valid = functools.partial(Data.is_valid, family=problem.likelihood.family, with_x=False)
    eligible = jax.vmap(is_valid, [vmap_axes(varies)])(problem.data)

    def solve_one(index: Array) -> Solution:
        rows = jax.tree.map(lambda leaf, each: leaf[index] if each else leaf, problem.data, varies)
        guess = pooled_fit.solution if design.columns.levels else None
        return evolve(newton(evolve(problem, data=rows), design, guess)[0], scaling=None)

    if (preconditioner := pooled_fit.preconditioner) is None:
        return lax.map(solve_one, jnp.arange(len(eligible)))
    penalty = problem.penalty.scaled(design.scaling)
    eligible &= preconditioner.is_clear & ~(penalty.l1.any() & bool(design.columns.levels))
    if varies.prior_weight or varies.count:
        eligible &= preconditioner.holds_for(problem.data, penalty.l2[: design.dense.width])

    standardized = Problem(
        problem.data.with_x(design.dense),
        penalty,
        problem.likelihood,
        problem.intercept,
        problem.method,
    )
    end = _search(standardized, pooled_fit.solution.coef, preconditioner, eligible)
    each = evolve(pooled_fit.solution, coef=None, scaling=None, iterations=end.passes)
    each = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(eligible), *leaf.shape)), each)
    fits, pending = evolve(each, coef=end.coef.T), ~(end.error <= 1)
    if not problem.method.is_careful:
        return fits.abandoned(pending | pooled_fit.solution.null.any())
    return _replace_where(pending, solve_one, fits)


def _search(
    problem: Problem[Columns], start: Array, preconditioner: Preconditioner, eligible: Array
) -> _Search:
    whitening, root, size = (
        preconditioner.factor.whitening,
        preconditioner.factor.root,
        len(preconditioner.matrix),
    )
    curvature = jnp.abs(diagonal(preconditioner.matrix))
    # How much rounding in the gradient grows in a step.
    gain = jnp.sqrt(dot(curvature, whitening**2).max())

    narrowed, zeros = in_float32(problem), jnp.zeros((size, len(eligible)))

    def advance(search: _Search, is_single: Array | bool) -> _Search:
        single, double = (
            functools.partial(batch_gradient, own, search.coef) for own in (narrowed, problem)
        )
        gradient, level_curvature = (
            single() if is_single is True else lax.cond(is_single, single, double)
        )
        accuracy = jnp.where(is_single, 2e-6, 1e-8)
        eps = jnp.where(is_single, float(np.finfo("f4").eps), float(np.finfo("f8").eps))
        smoothly = functools.partial(
            _quasi_newton_step, search, gradient, preconditioner.directions
        )
        if len(level_curvature):
            moved, distance = _with_level_steps(
                *smoothly(), gradient[size:], level_curvature, problem
            )
        elif problem.method.has_l1:
            by_lasso = functools.partial(
                _proximal_step, search, gradient, preconditioner, problem.penalty
            )
            moved, distance = lax.cond(problem.penalty.l1.any(), by_lasso, smoothly)
        else:
            moved, distance = smoothly()
        # Sizes are root mean squares of η, weighted by the pooled curvature.
        slopes = search.coef[:size]
        unit = _norm(dot(root.T, slopes)[1:]) + problem.likelihood.is_unitless * root[0, 0]
        rounding = gain * unit + 8 * jnp.sqrt(dot(curvature, slopes**2))
        error = distance / (accuracy * unit + eps * rounding + 1e-30)
        sound = jnp.isfinite(error) & ~jnp.isnan(search.error)
        return moved._replace(
            coef=jnp.where(sound, moved.coef, search.coef),
            step=jnp.where(sound, moved.step, 0),
            error=jnp.where(sound, error, jnp.nan),
            passes=search.passes + 1,
        )

    def converge(search: _Search, is_single: Array | bool) -> _Search:
        most = search.passes // 2 + _MAX_PASSES
        if start.dtype != jnp.float32:  # on nearly collinear columns, float32 would not get close
            most = jnp.where(is_single & ~(gain < 1e4), 0, most)
        return lax.while_loop(
            lambda search: (search.error > 1).any() & (search.passes < most),
            lambda search: advance(search, is_single),
            search._replace(step=zeros, error=jnp.where(eligible, jnp.inf, jnp.nan)),
        )

    identity = jnp.eye(size)[:, :, None] + zeros[None]
    search = _Search(start[:, None] + zeros[:1], zeros, zeros, identity, zeros[0], jnp.int32(0))
    if start.dtype == jnp.float32:
        return converge(search, True)
    # Float32 is twice as fast, so it goes first. No secant may span two precisions, and what
    # overflowed in float32 gets a second chance.
    return lax.fori_loop(0, 2, lambda turn, search: converge(search, turn == 0), search)


def _with_level_steps(
    search: _Search, distance: Array, gradient: Array, curvature: Array, problem: Problem[Columns]
) -> tuple[_Search, Array]:
    longest = 1 if problem.likelihood.is_unitless else jnp.inf
    step = jnp.clip(-gradient / curvature, -longest, longest)
    moved = search._replace(coef=search.coef.at[-len(step) :].add(step))
    return moved, jnp.hypot(distance, _norm(gradient * lax.rsqrt(curvature)))


def _proximal_step(
    search: _Search, gradient: Array, preconditioner: Preconditioner, penalty: Penalty
) -> tuple[_Search, Array]:
    """With `l1`: coordinate descent on the pooled Hessian, and the distance that was left."""
    l1 = jnp.where(preconditioner.factor.clear, penalty.l1, jnp.inf)
    coef = lasso.sweep(preconditioner.matrix, l1, search.coef, gradient, _SWEEPS_PER_PASS)
    # The least subgradient, unlike a step, is not small merely because descent is slow.
    price = penalty.l1[:, None]
    at_zero = gradient - jnp.clip(gradient, -price, price)
    least = jnp.where(search.coef == 0, at_zero, gradient + price * jnp.sign(search.coef))
    return search._replace(coef=coef), _norm(dot(preconditioner.factor.whitening.T, least))


def _quasi_newton_step(search: _Search, gradient: Array, whitening: Array) -> tuple[_Search, Array]:
    """The next point, and the distance that was left."""
    inverse, step = _update(search, gradient := dot(whitening.T, gradient))
    # Curvature that collapses is the mark of separation, and may be as low where no step has been.
    growth = jnp.sum(jnp.diagonal(inverse) - 1, axis=-1)
    doubt = jnp.where(growth < 1 / LEAST_CURVATURE, jnp.maximum(growth, 1), jnp.nan)
    coef = search.coef + dot(whitening, step)
    moved = search._replace(coef=coef, step=step, gradient=gradient, inverse=inverse)
    return moved, _norm(step) * doubt


def _update(search: _Search, gradient: Array) -> tuple[Array, Array]:
    """The BFGS update and its step. A last step that was lost in rounding teaches nothing."""
    last, change = search.step, gradient - search.gradient
    image = total(search.inverse * gradient[:, None])
    mapped = image + last  # the inverse applied to the change, as last = −inverse·old gradient
    curvature = total(last * change)
    rho = jnp.where((curvature > 0) & (search.error > 1), 1 / curvature, 0)
    length = (1 + rho * total(change * mapped)) / 2
    other = finite_or_zero(rho[None] * (length[None] * last - mapped))
    step = -(image + last * total(other * gradient)[None] + other * total(last * gradient)[None])
    return search.inverse + last[:, None] * other[None] + other[:, None] * last[None], step


def _norm(vectors: Array) -> Array:
    return jnp.sqrt(total(vectors**2))


def _replace_where(pending: Array, solve: Callable[[Array], Solution], batch: Solution) -> Solution:
    """Solve the pending replicates one at a time, so that each pays only for itself."""

    def replace_next(state: tuple[Array, Solution]) -> tuple[Array, Solution]:
        pending, batch = state
        index = pending.argmax()
        batch = jax.tree.map(lambda leaves, leaf: leaves.at[index].set(leaf), batch, solve(index))
        return pending.at[index].set(False), batch

    def replace_all() -> Solution:
        return lax.while_loop(lambda state: state[0].any(), replace_next, (pending, batch))[1]

    # Without the branch, XLA hoists work out of the loop even when it never runs.
    return lax.cond(pending.any(), replace_all, lambda: batch)
