"""Newton's method without its safeguards, for a batch of GLMs that each have their own design.

The gradient decides where a fit ends and the Hessian only how soon. So the Hessian is held in
float32, and kept once the steps are short. Nothing here diagnoses a failure: it says only that a
fit was plainly sound, or that it was not.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._base.status import Status
from bvjax._kernels.batching import in_any_replicate
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, small_matvec, stored
from bvjax._solvers import diagnosis
from bvjax._solvers.columns import gram
from bvjax._solvers.factor import Factor, factorize
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.newton import cold_start
from bvjax._solvers.objective import Objective
from bvjax._solvers.problem import Problem, Solution
from bvjax._solvers.scaling import Scaling, Standardized

_MAX_ITERATIONS = 14
_ROWS_TO_SCALE_BY = 32
_LEAST_PIVOT = 3e-4  # as a share of the terms in it
# In units of η: a step that leaves the Hessian as it was, and the longest that is taken.
_SHORT, _LONGEST = 0.03, 3.0


class _State(NamedTuple):
    coef: Array
    eta: Array
    factor: Factor
    length: Array  # of the last step
    error: Array  # what that step has left, in tolerances; NaN once abandoned
    iterations: Array


def attempt(problem: Problem) -> tuple[Solution, Array]:
    """A solution of a problem whose columns are dense, and whether it can be trusted."""
    every = max(len(problem.data) // _ROWS_TO_SCALE_BY, 1)
    few = Inputs(problem.x.dense(np.s_[::every])), problem.data.weight[::every]
    scaling = Scaling.of(*few, problem.intercept)
    objective = Objective.of(problem, stored(Standardized.of(problem.x, scaling)))
    likelihood, z, l2 = problem.likelihood, objective.columns.z, objective.penalty.l2
    narrow = z.astype(jnp.float32)
    kept = objective.penalty.allowed(len(z)).at[0].set(problem.intercept)
    tolerance = 1e-9 if z.dtype == jnp.float64 else 2e-6

    def factor_at(eta: Array) -> Factor:
        weight = objective.weight * likelihood.observed_curvature(objective.y, eta)
        matrix = gram(narrow, weight.astype(narrow.dtype)) + jnp.diag(l2).astype(narrow.dtype)
        return factorize(matrix, kept, _LEAST_PIVOT * jnp.abs(diagonal(matrix)))

    def recentred(coef: Array, eta: Array) -> tuple[Array, Array]:
        """The first step spreads η, and so moves the mean. Mending that saves a Hessian."""
        slopes = likelihood.score(objective.y, eta), likelihood.expected_curvature(eta)
        shift = jnp.clip(
            -dot(objective.weight, slopes[0]) / dot(objective.weight, slopes[1]), -1, 1
        )
        return coef.at[0].add(shift), eta + shift

    def advance(state: _State) -> _State:
        is_stale = state.length > _SHORT
        is_stale &= (state.iterations == 0) | (not likelihood.is_least_squares)
        factor = lax.cond(in_any_replicate(is_stale), factor_at, lambda _: state.factor, state.eta)
        score = objective.weight * likelihood.score(objective.y, state.eta)
        step = -factor.solve(small_matvec(z, score) + l2 * state.coef)
        move = objective.move(step)
        length = stored(jnp.abs(move) / objective.unit(state.eta)).max()
        # Steps shrink at a steady rate or faster, so the next is at most this one times that.
        rate = jnp.where(state.iterations > 1, jnp.minimum(length / state.length, 1), 1)
        error = jnp.where(length == 0, 0, length * rate / tolerance) + 0 * state.error
        share = jnp.minimum(_LONGEST / length, 1) if likelihood.is_unitless else 1
        error = jnp.where((factor.clear == kept).all(), error, jnp.nan)
        moved = state.coef + share * step, state.eta + share * move
        if problem.intercept and likelihood.is_unitless:
            moved = lax.cond(state.iterations == 0, recentred, lambda *same: same, *moved)
        return _State(*moved, factor, length, error, state.iterations + 1)

    def goes_on(state: _State) -> Array:
        is_open = in_any_replicate(state.error > 1) & ~in_any_replicate(jnp.isnan(state.error))
        return is_open & (state.iterations < _MAX_ITERATIONS)

    coef = cold_start(objective, problem.intercept)
    blank = jnp.zeros((len(z), len(z)), narrow.dtype)
    error = jnp.where(problem.is_valid() & ~problem.penalty.l1.any(), 2.0, jnp.nan)
    eta, factor = objective.move(coef) + objective.offset, Factor(blank, blank, kept)
    end = lax.while_loop(goes_on, advance, _State(coef, eta, factor, error, error, jnp.int32(0)))

    curvature = objective.weight * likelihood.expected_curvature(end.eta)
    is_lost_in_rounding = diagnosis.lost_in_rounding(end.factor.whitening, curvature, scaling).any()
    diagnosed = ~kept, jnp.zeros_like(kept), end.iterations, jnp.int32(Status.OK)
    fit = Solution(end.coef, scaling, *diagnosed, jnp.zeros_like(end.coef))
    return fit, (end.error <= 1) & ~is_lost_in_rounding
