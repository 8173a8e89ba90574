"""Newton's method for one GLM, with a diagnosis of each way it can fail."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._base.pytree import select
from bvjax._base.status import Status, unless_invalid
from bvjax._solvers import diagnosis, estimable
from bvjax._solvers.hessian import Hessian
from bvjax._solvers.objective import Objective
from bvjax._solvers.problem import Problem, Solution
from bvjax._solvers.scaling import Scaling, Standardized
from bvjax._solvers.step import newton_step

_MAX_ITERATIONS = 100
_RUNNING = -1


class _State(NamedTuple):
    coef: Array
    eta: Array
    value: Array
    fisher: Array  # use the expected curvature, since the observed one is not to be trusted here
    kept: Array
    blamed: Array
    matrix: Array  # the last Hessian of the dense columns
    null: Array  # a vector of the design's null space, or 0
    streak: Array  # how many steps in a row have looked separating
    iterations: Array
    status: Array

    @classmethod
    def at(cls, objective: Objective, coef: Array, status: Array) -> _State:
        eta, size = objective.move(coef) + objective.offset, objective.columns.width
        kept, blank, zero = objective.penalty.allowed(size), jnp.zeros((size, size)), jnp.int32(0)
        value, fisher = objective.value(coef, eta), jnp.array(True)
        return cls(
            coef, eta, value, fisher, kept, kept & False, blank, blank[0], zero, zero, status
        )


@jax.jit
def newton(
    problem: Problem, design: Standardized, guess: Solution | None = None
) -> tuple[Solution, Array]:
    """Solve one problem, and give its Hessian too. A `guess` changes only the time it takes."""
    objective, size = Objective.of(problem, design), design.columns.width
    status = unless_invalid(problem.is_valid(), _RUNNING)
    cold = cold_start(objective, problem.intercept)

    outcome = functools.partial(_descend, objective, design.scaling, status)
    if guess is None:
        return outcome(cold)

    # Only a cold start can diagnose a failure, or leave a newly aliased column at 0.
    def attempt(state: tuple[Array, Array, tuple[Solution, Array]]) -> tuple:
        is_warm = state[1]
        found = outcome(jnp.where(is_warm, guess.coef, cold))
        is_sound = (found[0].status == Status.OK) & (found[0].aliased == guess.aliased).all()
        return is_warm & ~is_sound, jnp.array(False), found

    start = jnp.array(True), guess.status == Status.OK, (guess, jnp.zeros((size, size)))
    return lax.while_loop(lambda state: state[0], attempt, start)[2]


@jax.jit
def _descend(
    objective: Objective, scaling: Scaling, status: Array, coef: Array
) -> tuple[Solution, Array]:
    end = lax.while_loop(
        lambda state: state.status == _RUNNING,
        functools.partial(_iterate, objective, scaling),
        _State.at(objective, coef, status),
    )
    coef, null = (jnp.where(end.status == Status.OK, own, 0) for own in (end.coef, end.null))
    if objective.method.is_careful:
        on_rows = objective.move(jnp.zeros_like(coef).at[: len(null)].set(null))
        null = estimable.in_tolerances(null, on_rows)
    diagnosed = ~end.kept, end.blamed, end.iterations, end.status
    return Solution(coef, scaling, *diagnosed, null), end.matrix


def cold_start(objective: Objective, intercept: bool) -> Array:
    """The coefficients that come nearest to predicting the mean outcome in every row."""
    target = objective.likelihood.start(objective.mean(objective.y)) - objective.offset
    zeros = jnp.zeros_like(objective.penalty.l2)
    if intercept:
        return zeros.at[0].set(objective.mean(target))
    if objective.likelihood.is_least_squares:
        return zeros
    hessian = Hessian(objective.columns, objective.weight, objective.penalty.l2)
    inverse = hessian.invert(objective.penalty.allowed(objective.columns.width))
    return hessian.solve(inverse, objective.columns.sums(objective.weight * target))


def _iterate(objective: Objective, scaling: Scaling, state: _State) -> _State:
    likelihood, coef, eta = objective.likelihood, state.coef, state.eta
    step = newton_step(objective, coef, eta, state.kept, state.fisher)
    is_first = state.iterations == 0

    # Aliasing is settled at the start, where the curvature is even. A later loss of rank is not it.
    aliased = is_first & step.dependent & ~step.inverse.kept
    kept = state.kept & ~aliased.at[0].min(not scaling.intercept)
    is_free = aliased.at[0].set(False)
    lost = kept & step.dependent & (step.is_settled | is_first)
    lost |= is_first & diagnosis.lost_in_rounding(
        step.inverse.whitening, step.hessian.weight, scaling
    )
    is_stuck = lost.any() | ~jnp.isfinite(step.change).all()
    converged = diagnosis.is_last(objective, step, eta) & ~is_stuck

    skip = converged | is_stuck
    length, value = objective.search(coef, eta, state.value, step.change, step.move, skip)
    stalled, length = ~converged & (length == 0), jnp.where(converged, 1, length)
    moved = coef + length * step.change, eta + length * step.move
    coef, eta = select(length > 0, moved, (coef, eta))
    retry = stalled & ~state.fisher & (not likelihood.is_canonical)
    lost |= converged & diagnosis.cancelling(objective, step, coef, eta)

    # In float32 a proof of separation may drown in rounding. Then it takes a run of near ones.
    resistance, eps = diagnosis.resistance(objective, step), jnp.finfo(eta.dtype).eps
    streak = jnp.where(resistance <= 4 * jnp.sqrt(eps), state.streak + 1, 0)
    separated = (resistance <= max(16 * eps, 6e-8)) | (streak >= 8)
    null, blamed, gives_up = state.null, state.blamed, ~jnp.isfinite(state.value)
    if objective.method.is_careful:
        found = estimable.null_vector(step.hessian, step.matrix, step.inverse, is_free)
        null = jnp.where(is_first & is_free.any(), found, null)
        blamed = jnp.where(separated, diagnosis.running_away(step, scaling), lost)
    else:
        gives_up |= is_free.any() | step.inverse.doubtful.any()

    iterations = state.iterations + 1
    status = _first_that_holds(
        (gives_up, Status.NOT_CONVERGED),
        (separated, Status.SEPARATED),
        (iterations >= _MAX_ITERATIONS, Status.NOT_CONVERGED),
        (retry, _RUNNING),
        (is_stuck & ~is_first & likelihood.has_edge, Status.NOT_CONVERGED),
        (lost.any(), Status.ILL_CONDITIONED),
        (converged, Status.OK),
        (stalled, Status.NOT_CONVERGED),
    )
    return _State(
        coef, eta, value, retry, kept, blamed, step.matrix, null, streak, iterations, status
    )


def _first_that_holds(*ends: tuple[Array, int]) -> Array:
    status = jnp.int32(_RUNNING)
    for condition, outcome in reversed(ends):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status
