"""Newton's method for one GLM, with a diagnosis of each way it can fail."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._core.blocks import dot
from bvjax._core.pytree import select
from bvjax._core.status import Status
from bvjax._solvers import lasso
from bvjax._solvers.columns import Scaling, Standardized
from bvjax._solvers.hessian import Hessian, Inverse, Quadratic
from bvjax._solvers.objective import Objective
from bvjax._solvers.problem import Problem, Solution
from bvjax._solvers.trust import MOST_ROUNDING, is_cancelling, is_grainy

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
    streak: Array  # how many steps in a row have looked separating
    iterations: Array
    status: Array


class _Step(NamedTuple):
    """The step to the minimum of the local model, and that model."""

    change: Array
    is_partial: Array  # so that its being short does not show convergence
    dependent: Array  # the columns that the model cannot place
    quadratic: Quadratic
    inverse: Inverse


@jax.jit
def newton(
    problem: Problem, design: Standardized, guess: Solution | None = None
) -> tuple[Solution, Array]:
    """Solve one problem, and give its Hessian too. A `guess` changes only the time it takes."""
    objective, size = Objective.of(problem, design), design.columns.width
    status = jnp.where(problem.is_valid(), _RUNNING, Status.INVALID).astype(jnp.int32)
    cold, everything = cold_start(objective, problem.intercept), jnp.ones(size, bool)

    def run(coef: Array) -> _State:
        eta = objective.move(coef) + objective.offset
        value, blank, zero = objective.value(coef, eta), jnp.zeros((size, size)), jnp.int32(0)
        return lax.while_loop(
            lambda state: state.status == _RUNNING,
            lambda state: _iterate(objective, design.scaling, state),
            _State(
                coef,
                eta,
                value,
                jnp.array(True),
                everything,
                ~everything,
                blank,
                zero,
                zero,
                status,
            ),
        )

    def outcome(coef: Array) -> tuple[Solution, Array]:
        end = run(coef)
        coef = jnp.where(end.status == Status.OK, end.coef, 0)
        found = Solution(coef, design.scaling, ~end.kept, end.blamed, end.iterations, end.status)
        return found, end.matrix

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


def cold_start(objective: Objective, intercept: bool) -> Array:
    """The coefficients that come nearest to predicting the mean outcome in every row."""
    target = objective.likelihood.start(objective.mean(objective.y)) - objective.offset
    zeros = jnp.zeros_like(objective.penalty.l2)
    if intercept:
        return zeros.at[0].set(objective.mean(target))
    if objective.likelihood.is_least_squares:
        return zeros
    hessian = Hessian(objective.columns, objective.weight, objective.penalty.l2)
    inverse = hessian.invert(jnp.ones(objective.columns.width, bool))
    return hessian.solve(inverse, objective.columns.sums(objective.weight * target))


def _iterate(objective: Objective, scaling: Scaling, state: _State) -> _State:
    likelihood, y, eta, is_first = (
        objective.likelihood,
        objective.y,
        state.eta,
        state.iterations == 0,
    )
    curvature = likelihood.expected_curvature(eta)
    if not likelihood.is_canonical:
        curvature = jnp.where(state.fisher, curvature, likelihood.observed_curvature(y, eta))
    hessian = Hessian(objective.columns, objective.weight * curvature, objective.penalty.l2)
    step, is_partial, dependent, quadratic, inverse = _step(objective, hessian, state)
    move = objective.move(step)

    # Aliasing is settled at the start, where the curvature is even. A later loss of rank is not it.
    aliased = is_first & dependent & ~inverse.kept
    kept = state.kept & ~aliased.at[0].min(not scaling.intercept)
    lost = (kept & dependent) | (is_first & _is_rounding(hessian, inverse, scaling))
    is_stuck = lost.any() | ~jnp.isfinite(step).all()
    converged = (
        (jnp.abs(move) <= _tolerance(objective, eta, inverse)).all() & ~is_stuck & ~is_partial
    )
    length, value = objective.search(state.coef, eta, state.value, step, move, converged | is_stuck)
    stalled = ~converged & (length == 0)
    length = jnp.where(converged, 1, length)
    coef, eta = select(
        length > 0, (state.coef + length * step, eta + length * move), (state.coef, eta)
    )

    # In float32 a proof of separation may drown in rounding. Then it takes a run of near ones.
    resistance, eps = objective.resistance(step, move), jnp.finfo(eta.dtype).eps
    streak = jnp.where(resistance <= 4 * jnp.sqrt(eps), state.streak + 1, 0)
    separated = (resistance <= max(16 * eps, 6e-8)) | (streak >= 8)
    cancelling = converged & _cancelling(objective, hessian, inverse, coef, eta)
    retry = stalled & ~state.fisher & (not likelihood.is_canonical)
    ends = [
        (~jnp.isfinite(state.value), Status.NOT_CONVERGED),
        (separated, Status.SEPARATED),
        (state.iterations + 1 >= _MAX_ITERATIONS, Status.NOT_CONVERGED),
        (retry, _RUNNING),
        (lost.any() & ~is_first & likelihood.has_edge, Status.NOT_CONVERGED),
        ((lost | cancelling).any(), Status.ILL_CONDITIONED),
        (converged, Status.OK),
        (stalled, Status.NOT_CONVERGED),
    ]
    status = jnp.int32(_RUNNING)
    for condition, outcome in reversed(ends):
        status = jnp.where(condition, jnp.int32(outcome), status)
    blamed = jnp.where(separated, _running_away(step, inverse, scaling), lost | cancelling)
    return _State(
        coef,
        eta,
        value,
        retry,
        kept,
        blamed,
        quadratic.matrix,
        streak,
        state.iterations + 1,
        status,
    )


def _step(objective: Objective, hessian: Hessian, state: _State) -> _Step:
    size, coef = len(state.kept), state.coef
    score = objective.weight * objective.likelihood.score(objective.y, state.eta)
    pull, l1 = objective.penalty.gradient(coef), objective.penalty.l1[:size]
    quadratic = hessian.quadratic(score, pull)
    dense, active = coef[:size], state.kept & objective.penalty.is_smooth_at(coef)[:size]
    inverse = hessian.resolve(quadratic, active, score, pull)

    step = -dot(inverse.whitening, inverse.gradient) + quadratic.step(jnp.zeros(size))
    if not hessian.inverts_exactly:
        step -= hessian.solve(inverse, objective.columns.sums(score) + pull + hessian.times(step))
    dependent = (active & ~inverse.kept) | inverse.doubtful

    def with_lasso() -> tuple[Array, Array, Array]:
        prices = jnp.where((l1 > 0) | inverse.kept, l1, jnp.inf)
        gradient = quadratic.gradient - l1 * jnp.sign(dense)
        best = lasso.minimize(quadratic.matrix, prices, dense, gradient)
        is_settled = ((jnp.sign(best) == jnp.sign(dense)) | (l1 == 0)).all()
        is_settled &= ~(dependent & (l1 > 0)).any()
        # Once the signs settle, the exact step takes over, as far as the first zero.
        room = lasso.room(l1, dense, step[:size])
        length = jnp.minimum(room.min(), 1)
        exact = (
            (length * step).at[:size].set(jnp.where(room <= length, -dense, length * step[:size]))
        )
        eps, before, after = jnp.finfo(coef.dtype).eps, *dot(jnp.abs(jnp.stack([dense, best])), l1)
        is_rough = eps**0.75 * inverse.cancellation().max() > 1
        is_rough |= after < before * (1 - 8 * jnp.sqrt(eps))  # a gain that η does not show
        chosen = jnp.where(is_settled, exact, quadratic.step(best - dense))
        return chosen, is_settled, jnp.where(is_settled, length < 1, is_rough)

    step, is_settled, is_partial = lax.cond(l1.any(), with_lasso, lambda: (step, True, False))
    return _Step(
        step,
        is_partial,
        dependent & (l1 == 0) & (is_settled | (state.iterations == 0)),
        quadratic,
        inverse,
    )


def _is_rounding(hessian: Hessian, inverse: Inverse, scaling: Scaling) -> Array:
    """The columns whose own part is hardly more than the rounding of their stored values."""
    whitening = inverse.whitening[1 : len(inverse.kept)]
    return is_grainy(dot(scaling.grain**2, whitening**2), hessian.weight.sum())


def _cancelling(
    objective: Objective, hessian: Hessian, inverse: Inverse, coef: Array, eta: Array
) -> Array:
    """The columns whose terms cancel so far in η that its rounding would show."""
    terms = (coef**2 * (inverse.diagonal - hessian.l2))[: len(inverse.kept)].at[0].set(0)
    return is_cancelling(terms, jnp.abs(jnp.sum(hessian.weight * objective.unit(eta) ** 2)))


def _tolerance(objective: Objective, eta: Array, inverse: Inverse) -> Array:
    """A move in η so small that the error after it, about its square, is rounding."""
    eps = jnp.finfo(eta.dtype).eps
    noise = jnp.minimum(eps * jnp.sqrt(inverse.cancellation().max()), MOST_ROUNDING)
    return (jnp.sqrt(eps) + noise) * objective.unit(eta) + 16 * eps * jnp.abs(eta)


def _running_away(step: Array, inverse: Inverse, scaling: Scaling) -> Array:
    """The columns that carry a separating step, with the intercept as the user knows it."""
    step = step[: len(inverse.kept)]
    shifts = step[1:] * scaling.centre / scaling.spread
    reach = jnp.abs(step[1:]) * jnp.sqrt(inverse.diagonal[1 : len(step)])
    level = jnp.abs(step[0] - shifts.sum()) > 0.01 * jnp.maximum(jnp.abs(shifts).sum(), 1)
    columns = reach > 0.01 * jnp.maximum(
        reach.max(initial=0), jnp.abs(step[0]) * jnp.sqrt(inverse.diagonal[0])
    )
    return jnp.append(level, columns)
