"""Newton's method for one GLM, with a line search and a diagnosis of each way it can fail."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._core.blocks import dot, inner, sum_blocks
from bvjax._core.links import Likelihood
from bvjax._core.pytree import Pytree, static
from bvjax._core.status import Status
from bvjax._solvers.factor import NOISE_ULPS, Factor, exceeds_rounding, factorize, hides_curvature
from bvjax._solvers.problem import ROWS_PER_BLOCK, Problem, Solution, Standardized, gram

_MAX_ITERATIONS = 100
_MAX_HALVINGS = 50
_LONGEST_STEP = 8.0  # in η: beyond it a quadratic model of an exponential says nothing
_RUNNING = -1


class _Objective(Pytree):
    """A problem in the solver's coordinates, with its rows of weight 0 made harmless."""

    z: Array
    y: Array
    weight: Array
    penalty: Array
    likelihood: Likelihood = static()

    def value(self, coef: Array, eta: Array) -> Array:
        deviance = self.likelihood.family.unit_deviance(self.y, self.likelihood.mean(eta))
        return (jnp.sum(self.weight * deviance) + jnp.sum(self.penalty * coef**2)) / 2

    def derivatives(self, coef: Array, score: Array, curvature: Array) -> tuple[Array, Array]:
        def summand(block: tuple[Array, Array, Array], fresh: Array) -> tuple[Array, Array]:
            z, score, curvature = block
            return inner(score * fresh, z), gram(z, curvature * fresh)

        rows = (self.z, self.weight * score, self.weight * curvature)
        gradient, hessian = sum_blocks(summand, rows, ROWS_PER_BLOCK, axis=-1)
        return gradient + self.penalty * coef, hessian + jnp.diag(self.penalty)

    def move(self, step: Array) -> Array:
        """The change in η that a step in the coefficients makes."""
        return jnp.where(self.weight > 0, dot(step, self.z), 0)

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.weight * values) / jnp.sum(self.weight)


class _State(NamedTuple):
    coef: Array
    eta: Array
    value: Array
    fisher: Array  # use the expected curvature, since the observed one is not to be trusted here
    kept: Array
    blamed: Array
    factor: Factor
    iterations: Array
    status: Array


@jax.jit
def newton(problem: Problem, design: Standardized) -> tuple[Solution, Factor]:
    """Solve one problem. The factor is that of the Hessian at the solution."""
    zeros = jnp.zeros(len(problem.penalty) + 1)
    scaling, z = design.scaling, design.z
    y, weight, offset = problem.at(problem.data, jnp.zeros(len(problem.data)))
    objective = _Objective(z, y, weight, scaling.penalties(problem.penalty), problem.likelihood)
    coef = _start(objective, offset, problem.intercept)
    origin = objective.move(coef) + offset

    nothing, blank = jnp.zeros_like(zeros, bool), jnp.diag(zeros)
    start = _State(
        coef,
        origin,
        objective.value(coef, origin),
        fisher=jnp.array(True),
        kept=~nothing,
        blamed=nothing,
        factor=Factor(blank, blank, nothing),
        iterations=jnp.int32(0),
        status=jnp.where(problem.is_valid(), _RUNNING, Status.INVALID).astype(jnp.int32),
    )
    end = lax.while_loop(
        lambda state: state.status == _RUNNING,
        lambda state: _iterate(objective, origin, state),
        start,
    )
    coef = jnp.where(end.status == Status.OK, end.coef, 0)
    return Solution(coef, scaling, ~end.kept, end.blamed, end.iterations, end.status), end.factor


def _start(objective: _Objective, offset: Array, intercept: bool) -> Array:
    """The coefficients that come nearest to predicting the mean outcome in every row."""
    target = objective.likelihood.start(objective.mean(objective.y)) - offset
    zeros = jnp.zeros_like(objective.penalty)
    if intercept:
        return zeros.at[0].set(objective.mean(target))
    gradient, hessian = objective.derivatives(zeros, -target, jnp.ones_like(target))
    return -factorize(hessian).solve(gradient)


def _iterate(objective: _Objective, origin: Array, state: _State) -> _State:
    likelihood, y, eta = objective.likelihood, objective.y, state.eta
    score, curvature = likelihood.score(y, eta), likelihood.expected_curvature(eta)
    if not likelihood.is_canonical:
        curvature = jnp.where(state.fisher, curvature, likelihood.observed_curvature(y, eta))
    gradient, hessian = objective.derivatives(state.coef, score, curvature)
    factor = factorize(hessian, state.kept)
    # Aliasing is settled at the start, where the curvature is even. A later loss of rank is not it.
    kept = jnp.where(state.iterations == 0, factor.kept, state.kept)
    lost = (kept & ~factor.kept) | _falsely_aliased(objective, curvature, hessian, factor, state)
    step = -factor.solve(gradient)
    move = objective.move(step)

    converged = (jnp.abs(move) <= _tolerance(objective, origin, eta)).all()
    length, value = _line_search(objective, origin, state, step, move, skip=converged | lost.any())
    stalled = ~converged & (length == 0)
    length = jnp.where(converged, 1, length)

    separated = _is_separated(objective, step, move)
    # A column that is truly aliased has no gradient left once the others have none.
    residual = jnp.sqrt(2 * state.value + dot(state.coef**2, jnp.abs(jnp.diagonal(hessian))))
    left = gradient + dot(hessian, step)
    unresolved = ~kept & exceeds_rounding(left, jnp.diagonal(hessian), residual)
    retry = (stalled | lost.any()) & ~state.fisher & (not likelihood.is_canonical)
    ends = [
        (~jnp.isfinite(state.value), Status.NOT_CONVERGED),
        (separated, Status.SEPARATED),
        (state.iterations + 1 >= _MAX_ITERATIONS, Status.NOT_CONVERGED),
        (retry, _RUNNING),
        (lost.any() | (converged & unresolved.any()), Status.ILL_CONDITIONED),
        (converged, Status.OK),
        (stalled, Status.NOT_CONVERGED),
    ]
    status = jnp.int32(_RUNNING)
    for condition, outcome in reversed(ends):
        status = jnp.where(condition, jnp.int32(outcome), status)

    blamed = jnp.where(separated, _running_away(step, hessian), lost | unresolved)
    coef, eta = state.coef + length * step, eta + length * move
    return _State(coef, eta, value, retry, kept, blamed, factor, state.iterations + 1, status)


def _falsely_aliased(
    objective: _Objective, curvature: Array, hessian: Array, factor: Factor, state: _State
) -> Array:
    """The columns dropped at the start, if the data shows that they were not dependent."""
    diagonal = jnp.diagonal(hessian)
    dropped = ~factor.kept & (diagonal > 0)
    felt = objective.penalty > 16 * NOISE_ULPS * jnp.finfo(diagonal.dtype).eps * diagonal

    def times_hessian(vector: Array) -> Array:
        from_data = inner(objective.weight * curvature * objective.move(vector), objective.z)
        return from_data + felt * objective.penalty * vector

    ask = dropped.any() & (state.iterations == 0)
    return dropped & hides_curvature(times_hessian, factor.solve, diagonal, ask)


def _tolerance(objective: _Objective, origin: Array, eta: Array) -> Array:
    """A move in η so small that the error after it, about its square, is rounding."""
    eps = jnp.finfo(eta.dtype).eps
    if objective.likelihood.is_unitless:
        unit = jnp.ones(())
    elif objective.likelihood.is_least_squares:
        unit = jnp.sqrt(objective.mean((objective.y - origin) ** 2))
    else:
        unit = jnp.abs(eta)
    return jnp.sqrt(eps) * unit + 16 * eps * jnp.abs(eta)


def _line_search(
    objective: _Objective, origin: Array, state: _State, step: Array, move: Array, skip: Array
) -> tuple[Array, Array]:
    """A length of step that does not raise the objective, or 0 if there is none, and its value."""
    longest = jnp.ones(())
    if objective.likelihood.is_unitless:
        # Outlying rows, which have come far, may go far, and any row may run toward its bound.
        room = _LONGEST_STEP + jnp.abs(state.eta - origin)
        harmless = objective.likelihood.pull(objective.y) * move > 0
        longest /= jnp.max(jnp.where(harmless, 0, jnp.abs(move) / room), initial=1)
    # Near the optimum the objective is flat to within its rounding.
    ceiling = state.value + jnp.sqrt(jnp.finfo(move.dtype).eps) * 0.1 * state.value

    def halve(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, length, _ = search
        length /= 2
        value = objective.value(state.coef + length * step, state.eta + length * move)
        return tries + 1, length, value

    _, length, value = lax.while_loop(
        lambda search: ~skip & ~(search[2] <= ceiling) & (search[0] < _MAX_HALVINGS),
        halve,
        (jnp.int32(0), 2 * longest, jnp.full_like(state.value, jnp.nan)),
    )
    found = value <= ceiling
    return jnp.where(found, length, 0), jnp.where(found, value, state.value)


def _is_separated(objective: _Objective, step: Array, move: Array) -> Array:
    """Whether the step proves that no optimum exists: going on along it only ever gains.

    A tiny rate is never mistaken for this, because a row with any claim resists.
    """
    if not objective.likelihood.is_unitless:
        return jnp.array(False)
    pull = objective.likelihood.pull(objective.y)
    gain = jnp.max(pull * move)
    resistance = jnp.max(jnp.where(pull == 0, jnp.abs(move), -pull * move))
    penalized = jnp.max(jnp.where(objective.penalty > 0, jnp.abs(step), 0))
    slack = 4 * jnp.sqrt(jnp.finfo(move.dtype).eps)
    is_free = penalized <= slack * jnp.minimum(gain, jnp.abs(step).max())
    return (gain > 0.01) & (resistance <= slack * gain) & is_free


def _running_away(step: Array, hessian: Array) -> Array:
    """The columns that carry a separating step; the intercept only if no other does."""
    reach = jnp.abs(step) * jnp.sqrt(jnp.diagonal(hessian))
    columns = (reach > 0.01 * reach.max()).at[0].set(False)
    return columns.at[0].set(~columns.any())
