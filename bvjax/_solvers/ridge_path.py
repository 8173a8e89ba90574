"""Ridge fits under one or many penalties: by a Gram matrix if that is sound, else by an SVD."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import evolve
from bvjax._kernels import tangents
from bvjax._kernels.batching import in_any_replicate
from bvjax._kernels.sums import dot
from bvjax._solvers import ridge, ridge_gram
from bvjax._solvers.columns import Columns
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.problem import Problem, Solution

Solutions = tuple[Solution, Float[Array, " penalties"]]


@jax.custom_jvp
def solve(problem: Problem, penalties: Float[Array, " penalties"]) -> Solutions:
    """The stacked solutions, which share one scaling, and their mean squared training errors."""
    if not problem.x.width:
        return _by_svd(problem, penalties)
    found = ridge_gram.attempt(problem, penalties)
    return _unless_unsound(
        found, lambda: (found.solutions, found.squared_error), problem, penalties
    )


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(primals: PyTree, changes: PyTree) -> tuple[Solutions, Solutions]:
    moving = tangents.moving(changes)
    partial, own = tangents.partial_in(_differentiably, primals, list(moving))
    return jax.jvp(partial, (own,), (moving,))


def _differentiably(arguments: tuple[Problem, Array]) -> Solutions:
    """One Cholesky factor serves the implicit rule too. Wide designs and sweeps take the SVD."""
    problem, penalties = arguments
    if len(penalties) > 1 or not 0 < problem.x.width < len(problem.data):
        return _by_svd(problem, penalties)
    found = ridge_gram.attempt(*lax.stop_gradient(arguments))
    assert found.whitening is not None
    fit = only_one(found.solutions)
    hint = evolve(fit, coef=finite_or_zero(fit.coef)), finite_or_zero(found.whitening)

    def adopted() -> Solutions:
        solution = evolve(_adopt(_penalized(problem, penalties[0]), hint), scaling=None)
        return _with_errors(problem, jax.tree.map(lambda leaf: leaf[None], solution))

    return _unless_unsound(found, adopted, problem, penalties)


def only_one(solutions: Solution) -> Solution:
    first = jax.tree.map(lambda leaf: leaf[0], evolve(solutions, scaling=None))
    return evolve(first, scaling=solutions.scaling)


def _unless_unsound(
    found: ridge_gram.Attempt, usual: Callable[[], Solutions], problem: Problem, penalties: Array
) -> Solutions:
    if not problem.method.is_careful:
        solutions, squared_error = usual()
        return solutions.abandoned(~found.is_sound), squared_error
    carefully = functools.partial(_by_svd, problem, penalties)
    return lax.cond(in_any_replicate(~found.is_sound), carefully, usual)


def _by_svd(problem: Problem, penalties: Array) -> Solutions:
    """The decomposition does not depend on the penalty, and so is made once."""
    fits = jax.vmap(lambda penalty: ridge.solve(_penalized(problem, penalty)))(penalties)
    return _with_errors(problem, fits)


def _penalized(problem: Problem, penalty: Array) -> Problem:
    l2 = jnp.full_like(problem.penalty.l2, penalty)
    return evolve(problem, penalty=evolve(problem.penalty, l2=l2))


def _with_errors(problem: Problem, fits: Solution) -> Solutions:
    scaling, (target, weight) = ridge.scaling_of(problem), ridge.target_of(problem)

    def squares(columns: Columns, weight: Array, target: Array) -> Array:
        return dot((columns.times(fits.coef) - target[None]) ** 2, weight)

    sums = scaling.columns(problem.x).sum_blocks(squares, weight, target)
    return evolve(fits, scaling=scaling), sums / jnp.where(weight.any(), weight.sum(), 1)


def _response(
    problem: Problem, solution: Solution, hint: tuple[Solution, Array], change: Callable[..., Array]
) -> Array:
    return ridge.response(problem, solution, lambda v: dot(hint[1], dot(v, hint[1])), change)


_adopt = with_implicit_gradient(lambda _, hint: hint[0], _response)
