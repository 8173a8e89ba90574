"""Softmax regression, by Newton's method with conjugate gradients.

The coefficients are those of orthonormal contrasts among the classes, so that they sum to 0. A
single fit is preconditioned by its own Hessian or, if it is penalized and for as long as that will
do, by one matrix for all the classes. Replicates borrow the pooled fit's Hessian, and a step of the
whole batch is then two products with the design.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import Status, unless_invalid
from bvjax._families.classes import as_rows
from bvjax._kernels.batching import in_any_replicate
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, greatest, inner, stored, sum_of_few
from bvjax._solvers import estimable
from bvjax._solvers.columns import Columns, gram
from bvjax._solvers.factor import factorize
from bvjax._solvers.hessian import Hessian, approach_solution, conjugate_gradients
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.objective import backtrack
from bvjax._solvers.problem import Problem, Solution
from bvjax._solvers.scaling import Scaling

_MOST_FOR_A_HESSIAN = 2500  # coefficients, beyond which one class's stands for all
_MAX_ITERATIONS, _MAX_CONJUGATE_STEPS = 80, 400
_MANY_CONJUGATE_STEPS = 60  # which cost about as much as a Hessian
_LONGEST_STEP = 16.0  # in a logit


class WarmStart(NamedTuple):
    solution: Solution
    inverse: Float[Array, "size size"]  # of the Hessian


def contrasts(classes: int) -> np.ndarray:
    """Helmert's, as `(classes, classes − 1)`."""
    helmert = np.triu(np.ones((classes, classes - 1))) - np.eye(
        classes, classes - 1, -1
    ) * np.arange(1, classes)
    return helmert / np.linalg.norm(helmert, axis=0)


class _Objective(Pytree):
    """With the rows along the last axis. Coefficients are `(classes − 1, columns)`."""

    z: Float[Array, "k n"]
    y: Float[Array, "classes n"]
    weight: Float[Array, " n"]
    l2: Float[Array, " k"]
    kept: Bool[Array, " k"]

    @classmethod
    def of(cls, problem: Problem, scaling: Scaling, aliased: Array) -> _Objective:
        data, classes = problem.data, problem.likelihood.family.classes  # type: ignore[attr-defined]
        y, l2 = finite_or_zero(as_rows(data.y, classes)).T, problem.penalty.scaled(scaling).l2
        return cls(scaling.columns(problem.x).z, y, data.weight, l2, ~aliased)

    @property
    def contrasts(self) -> Array:
        return jnp.asarray(contrasts(len(self.y)), self.z.dtype)

    def logits(self, coef: Array) -> Array:
        return dot(dot(self.contrasts, coef), self.z)

    def value(self, coef: Array, logits: Array) -> Array:
        shifted = _shifted(logits)
        losses = jnp.log(_sum_classes(jnp.exp(shifted))) - _sum_classes(self.y * shifted)
        return dot(losses, self.weight) + jnp.sum(self.l2[None] * coef**2) / 2

    def gradient(self, coef: Array, chances: Array) -> Array:
        return self._collect(chances - self.y, coef)

    def times(self, chances: Array, vector: Array) -> Array:
        """The Hessian's product with a flat vector."""
        moves = chances * self.logits(vector := vector.reshape(-1, len(self.z)))
        return self._collect(moves - chances * _sum_classes(moves)[None], vector).ravel()

    def _collect(self, scores: Array, coef: Array) -> Array:
        sums = dot(self.contrasts.T, inner(scores * self.weight[None], self.z))
        return jnp.where(self.kept[None], sums + self.l2[None] * coef, 0)

    @property
    def is_small(self) -> bool:
        return (len(self.y) - 1) * len(self.z) <= _MOST_FOR_A_HESSIAN

    @property
    def is_penalized(self) -> Array:
        return ((self.l2 > 0) | ~self.kept)[1:].all()

    def common_hessian(self, chances: Array) -> Array:
        """The mean of the Hessian's diagonal blocks."""
        curvature = (1 - _sum_classes(chances**2)) / (len(self.y) - 1)
        return gram(self.z, self.weight * curvature) + jnp.diag(self.l2)

    def hessian(self, chances: Array) -> Array:
        ranks, means = len(self.y) - 1, dot(self.contrasts.T, chances)

        def row_of_blocks(each: tuple[Array, Array]) -> Array:
            weights = dot(self.contrasts.T * each[0][None], chances) - means * each[1][None]
            return jax.vmap(gram, (None, 0), 1)(self.z, weights * self.weight[None])

        blocks = lax.map(row_of_blocks, (self.contrasts.T, means))
        return blocks.reshape(ranks * len(self.z), -1) + jnp.kron(jnp.eye(ranks), jnp.diag(self.l2))

    def invert(self, matrix: Array) -> Array:
        whitening = factorize(matrix, jnp.resize(self.kept, matrix.shape[:1])).whitening
        return inner(whitening, whitening)

    def inverse(self, chances: Array) -> Array:
        return self.invert((self.hessian if self.is_small else self.common_hessian)(chances))

    def status(self, chances: Array) -> Array:
        """Whether the curvature has collapsed in some direction, as where classes separate."""
        has_every_class = (dot(self.y, self.weight) > 0).all() | ~self.kept[0]

        def is_clear(matrix: Array, noise: Array) -> Array:
            kept, own = (jnp.resize(each, matrix.shape[:1]) for each in (self.kept, noise))
            return (factorize(matrix, kept, own).clear == kept).all()

        def by_curvature() -> Array:
            if not self.is_small:
                return jnp.int32(Status.NOT_CONVERGED)
            matrix = gram(self.z, self.weight) + jnp.diag(self.l2)
            noise = jnp.finfo(matrix.dtype).eps ** 0.7 * diagonal(matrix)
            status = jnp.where(is_clear(self.hessian(chances), noise), Status.OK, Status.SEPARATED)
            status = jnp.where(is_clear(matrix, noise), status, Status.ILL_CONDITIONED)
            return status.astype(jnp.int32)

        status = lax.cond(self.is_penalized, lambda: jnp.int32(Status.OK), by_curvature)
        return jnp.where(has_every_class, status, Status.SEPARATED)


class _State(NamedTuple):
    coef: Array
    logits: Array
    value: Array
    move: Array  # the longest change in a logit that the last step asked for; NaN if it stalled
    iterations: Array
    is_hard: Array  # whether a single fit needs its whole Hessian, as where classes may separate


def _sum_classes(values: Array) -> Array:
    return stored(sum_of_few(values))


def _shifted(logits: Array) -> Array:
    return logits - stored(greatest(lax.stop_gradient(logits)))[None]


def _softmax(logits: Array) -> Array:
    """Along the first axis, where `jax.nn.softmax` is slow."""
    odds = jnp.exp(_shifted(logits))
    return odds / _sum_classes(odds)[None]


def _precondition(inverse: Array, vector: Array) -> Array:
    return dot(vector.reshape(-1, len(inverse)), inverse).ravel()


def _newton_step(objective: _Objective, pooled: Array | None, state: _State) -> tuple[Array, Array]:
    """The step, and whether the next needs the whole Hessian."""
    chances = _softmax(state.logits)
    accuracy = jnp.clip(state.move / 16, 0.01, 0.2)  # far from the optimum, a rough step will do
    gradient = objective.gradient(state.coef, chances).ravel()

    def solve(
        inverse: Array, most_steps: Array | int = _MAX_CONJUGATE_STEPS
    ) -> tuple[Array, Array]:
        times = functools.partial(objective.times, chances)
        precondition = functools.partial(_precondition, inverse)
        return approach_solution(times, precondition, -gradient, most_steps, accuracy**2)

    if pooled is not None or not objective.is_small:
        return solve(objective.inverse(chances) if pooled is None else pooled)[0], state.is_hard
    common = objective.invert(objective.common_hessian(chances))
    step, is_solved = solve(common, jnp.where(state.is_hard, 0, _MANY_CONJUGATE_STEPS))
    step = lax.cond(
        in_any_replicate(~is_solved), lambda: solve(objective.inverse(chances))[0], lambda: step
    )
    return step, ~is_solved


def _advance(objective: _Objective, pooled: Array | None, state: _State) -> _State:
    step, is_hard = _newton_step(objective, pooled, state)
    step = step.reshape(state.coef.shape)
    move = jnp.where(objective.weight[None] > 0, objective.logits(step), 0)
    longest = jnp.abs(move).max()

    def moved(length: Array) -> tuple[Array, Array]:
        return state.coef + length * step, state.logits + length * move

    most = jnp.minimum(_LONGEST_STEP / longest, 1)
    length, value = backtrack(lambda length: objective.value(*moved(length)), state.value, most)
    left = jnp.where(length > 0, longest, jnp.nan)
    return _State(*moved(length), value, left, state.iterations + 1, is_hard)


def _blank(problem: Problem) -> Solution:
    """Coefficients of 0, with the design's scaling and its aliased columns."""
    data = problem.data
    weight = jnp.maximum(finite_or_zero(data.weight), 0)
    scaling = Scaling.of(problem.x, data.prior_weight, problem.intercept)
    columns: Columns = scaling.columns(problem.x)
    hessian = Hessian(columns, weight, problem.penalty.scaled(scaling).l2)
    zeros = 0 * weight, jnp.zeros(columns.width)
    quadratic = hessian.quadratic(*zeros)
    inverse = hessian.resolve(quadratic, jnp.ones(columns.width, bool), *zeros)
    null = estimable.null_vector(
        hessian, quadratic.matrix, inverse, (~inverse.kept).at[0].set(False)
    )
    null = estimable.in_tolerances(null, jnp.where(weight > 0, columns.times(null), 0))
    coef = jnp.zeros((problem.likelihood.family.classes - 1, columns.width))  # type: ignore[attr-defined]
    none, zero = jnp.zeros_like(inverse.kept), jnp.int32(0)
    return Solution(coef, scaling, ~inverse.kept, none, zero, zero, null)


def _solve(problem: Problem, warm_start: WarmStart | None) -> Solution:
    start, pooled = warm_start or (_blank(problem), None)
    objective = _Objective.of(problem, start.scaling, start.aliased)
    is_valid, logits = problem.is_valid(), objective.logits(start.coef)
    logits = jnp.where(objective.weight[None] > 0, logits, 0)
    tolerance = 1e-6 if logits.dtype == jnp.float64 else 3e-3
    first = objective.value(start.coef, logits), jnp.where(is_valid, _LONGEST_STEP, jnp.nan)
    end = lax.while_loop(
        lambda state: (state.move > tolerance) & (state.iterations < _MAX_ITERATIONS),
        functools.partial(_advance, objective, pooled),
        _State(start.coef, logits, *first, jnp.int32(0), ~objective.is_penalized),
    )
    status = objective.status(_softmax(finite_or_zero(end.logits)))
    status = jnp.where(
        (status == Status.OK) & ~(end.move <= tolerance), Status.NOT_CONVERGED, status
    )
    status = unless_invalid(is_valid, status)
    coef = jnp.where(status == Status.OK, end.coef, 0)
    return evolve(start, coef=coef, iterations=end.iterations, status=status)


def _at(problem: Problem, solution: Solution) -> tuple[_Objective, Array]:
    objective = _Objective.of(problem, solution.scaling, solution.aliased)
    return objective, _softmax(objective.logits(solution.coef))


def _response(
    problem: Problem, solution: Solution, warm_start: WarmStart | None, change: Callable[..., Array]
) -> Array:
    def gradient(problem: Problem) -> Array:
        objective, chances = _at(problem, solution)
        return objective.gradient(solution.coef, chances).ravel()

    def solve(times: Callable[[Array], Array], vector: Array) -> Array:
        fixed, own = lax.stop_gradient((objective, chances))
        inverse = fixed.inverse(own) if warm_start is None else warm_start.inverse
        return conjugate_gradients(times, functools.partial(_precondition, inverse), vector)

    objective, chances = _at(problem, solution)
    times = functools.partial(objective.times, chances)
    moved = lax.custom_linear_solve(times, change(gradient), solve, symmetric=True)
    return -moved.reshape(solution.coef.shape)


solve = with_implicit_gradient(_solve, _response)


def warm_start_from(problem: Problem, solution: Solution) -> WarmStart:
    objective, chances = _at(*lax.stop_gradient((problem, solution)))
    return WarmStart(lax.stop_gradient(solution), objective.inverse(chances))
