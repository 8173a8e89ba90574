"""Many GLM fits on one design, without a Hessian for each.

Every replicate starts at the fit to the pooled data, and a quasi-Newton method goes on from the
pooled Hessian. A replicate is accepted only if its gradient vanishes and its curvature is near the
pooled one. Newton's method takes the others, and so gives every diagnosis.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._kernels.batching import in_any_replicate, replace_where, vmap_axes
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot
from bvjax._solvers.batch_gradient import Batch, batch_gradient
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.newton import newton
from bvjax._solvers.pooled import PooledFit, Preconditioner
from bvjax._solvers.problem import Penalty, Problem, Solution
from bvjax._solvers.quasi_newton import BFGS, Iterate, LimitedBFGS, lengths
from bvjax._solvers.scaling import Standardized

_MOST_COLUMNS_FOR_BFGS = 64
_MAX_PASSES = 24
_MAX_PASSES_AMONG_FACTORS = 120  # whose overlap the pooled Hessian leaves out
_NEGLIGIBLE = 1e-3  # of the tolerance
_LEAST_SHRINKAGE = 1e-4
_VECTORS_IN_NEWTON = 8


class _Search(NamedTuple):
    coef: Float[Array, "k+levels r"]
    method: BFGS | LimitedBFGS
    error: Float[Array, " r"]  # the distance left, in tolerances; NaN once abandoned
    passes: Int[Array, ""]


def solve_batch(
    problem: Problem, varies: Data[Inputs], design: Standardized, pooled_fit: PooledFit
) -> Solution:
    """Solve a batch whose leaves have a leading axis where `varies`. Its scaling is left out."""
    return finish(
        problem, varies, design, pooled_fit, *attempt(problem, varies, design, pooled_fit)
    )


def attempt(
    problem: Problem, varies: Data[Inputs], design: Standardized, pooled_fit: PooledFit
) -> tuple[Solution, Bool[Array, " r"]]:
    """The solutions by the quasi-Newton method, and which of them it has not settled."""
    columns, preconditioner = design.columns, pooled_fit.preconditioner
    assert preconditioner is not None
    is_valid = functools.partial(Data.is_valid, family=problem.likelihood.family, with_x=False)
    eligible = jax.vmap(is_valid, [vmap_axes(varies)])(problem.data) & preconditioner.is_clear
    penalty = problem.penalty.scaled(design.scaling)
    eligible &= ~(penalty.l1.any() & bool(columns.levels))
    eligible &= preconditioner.shrinkage > _LEAST_SHRINKAGE

    start = jnp.tile(pooled_fit.solution.coef[:, None], (1, len(eligible)))
    has_l1 = problem.method.has_l1 and not columns.levels
    is_small = columns.width <= _MOST_COLUMNS_FOR_BFGS and not (columns.levels or has_l1)
    longest = 1.0 if problem.likelihood.is_unitless else np.inf
    l1 = penalty.l1 if has_l1 else None
    method = BFGS.init(start) if is_small else LimitedBFGS.init(start, l1, longest)
    search = _Search(start, method, jnp.where(eligible, jnp.inf, jnp.nan), jnp.int32(0))
    batch = Batch.of(columns, problem.data, problem.likelihood)
    end = _converge(batch, penalty, preconditioner, search)

    is_settled = end.error <= 1
    # BFGS itself sees the curvature collapse, unless a direction has no weight at all.
    if varies.prior_weight or varies.count or not is_small:
        is_settled &= preconditioner.holds_for(problem, columns, penalty.l2, end.coef.T)
    each = evolve(pooled_fit.solution, coef=None, scaling=None, iterations=end.passes)
    each = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(eligible), *leaf.shape)), each)
    return evolve(each, coef=end.coef.T), ~is_settled


def finish(
    problem: Problem,
    varies: Data[Inputs],
    design: Standardized,
    pooled_fit: PooledFit,
    fits: Solution,
    pending: Bool[Array, " r"],
) -> Solution:
    """`fits`, with those that are `pending` solved by Newton's method."""
    if not problem.method.is_careful:
        return fits.abandoned(pending | pooled_fit.solution.null.any())

    def solve_one(index: Array) -> Solution:
        rows = jax.tree.map(lambda leaf, each: leaf[index] if each else leaf, problem.data, varies)
        guess = pooled_fit.solution if design.columns.levels else None
        return evolve(newton(evolve(problem, data=rows), design, guess)[0], scaling=None)

    rows = max(design.columns.z.shape[1], len(pooled_fit.solution.coef))
    floats = rows * (design.columns.width + _VECTORS_IN_NEWTON)
    return replace_where(pending, solve_one, fits, floats)


def _converge(batch: Batch, penalty: Penalty, pooled: Preconditioner, search: _Search) -> _Search:
    size, narrowed = batch.columns.width, batch.in_float32()
    root, curvature = pooled.factor.root, jnp.abs(diagonal(pooled.matrix))
    # How much rounding in the gradient grows in a step.
    gain = jnp.sqrt(dot(curvature, pooled.factor.whitening**2).max())
    is_eligible, l2 = search.error > 1, penalty.l2[:, None]

    def tolerance(slopes: Array, is_single: Array | bool) -> Array:
        accuracy = jnp.where(is_single, 2e-6, 1e-8) * jnp.sqrt(pooled.shrinkage)
        eps = jnp.where(is_single, float(np.finfo("f4").eps), float(np.finfo("f8").eps))
        unit = lengths(dot(root.T, slopes)[1:]) + batch.likelihood.is_unitless * root[0, 0]
        rounding = gain * unit + 8 * jnp.sqrt(dot(curvature, slopes**2))
        return accuracy * unit + eps * rounding + 1e-30

    def advance(search: _Search, is_single: Array | bool) -> _Search:
        single, double = (
            functools.partial(batch_gradient, own, search.coef) for own in (narrowed, batch)
        )
        gradient, by_level = single() if is_single is True else lax.cond(is_single, single, double)
        is_open = search.error > 1
        flags = is_open, is_open & (search.error < jnp.inf)
        point = Iterate(search.coef, gradient + l2 * search.coef, by_level + l2[size:], *flags)
        method, coef, distance = search.method.step(point, pooled)
        error = distance / tolerance(search.coef[:size], is_single)
        # While others are open, a settled fit gains digits at no cost. Infinity becomes NaN.
        moves = search.error > _NEGLIGIBLE
        error = jnp.where(moves, error + 0 * error, search.error)
        coef = jnp.where((moves & (error >= 0))[None], coef, search.coef)
        return _Search(coef, method, error, search.passes + 1)

    def converge(search: _Search, is_single: Array | bool) -> _Search:
        limit = _MAX_PASSES_AMONG_FACTORS if len(batch.columns.levels) > 1 else _MAX_PASSES
        most = search.passes // 2 + limit
        if search.coef.dtype != jnp.float32:  # on nearly collinear columns it would not get close
            most = jnp.where(is_single & in_any_replicate(~(gain < 1e4)), 0, most)
        return lax.while_loop(
            lambda search: in_any_replicate(search.error > 1) & (search.passes < most),
            lambda search: advance(search, is_single),
            search._replace(error=jnp.where(is_eligible, jnp.inf, jnp.nan)),
        )

    if search.coef.dtype == jnp.float32:
        return converge(search, True)
    # Float32 is twice as fast, so it goes first. No secant may span two precisions, and what
    # overflowed in float32 gets a second chance.
    return lax.fori_loop(0, 2, lambda turn, search: converge(search, turn == 0), search)
