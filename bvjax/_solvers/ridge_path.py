"""Ridge fits under many penalties, from one Gram matrix where that keeps its digits.

The data is then read once, however many penalties there are. Other designs go to `ridge`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from bvjax._base.arrays import NON_NEGATIVE, finite_or_zero
from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._kernels import linalg, tangents
from bvjax._kernels.blocks import dot, in_any_replicate, inner, weighted_mean
from bvjax._solvers import ridge, trust
from bvjax._solvers.columns import Columns
from bvjax._solvers.problem import Problem, Solution

Solutions = tuple[Solution, Float[Array, " penalties"]]


@jax.custom_jvp
def solve(problem: Problem, penalties: Float[Array, " penalties"]) -> Solutions:
    """The stacked solutions, which share one scaling, and their mean squared training errors."""
    rows, width = len(problem.data), problem.x.width
    if not 0 < width < rows:
        return _carefully((problem, penalties))
    path, is_sound = _by_gram(problem, penalties)
    carefully = functools.partial(_carefully, (problem, penalties))
    return lax.cond(in_any_replicate(~is_sound), carefully, lambda: path)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(primals: PyTree, changes: PyTree) -> tuple[Solutions, Solutions]:
    """An eigendecomposition has no derivative at repeated values, so the careful method serves."""
    moving = tangents.moving(changes)
    partial, own = tangents.partial_in(_carefully, primals, list(moving))
    return jax.jvp(partial, (own,), (moving,))


def _carefully(arguments: tuple[Problem, Array]) -> Solutions:
    problem, penalties = arguments

    def solve_one(penalty: Array) -> Solution:  # the decomposition does not depend on it
        each = evolve(problem.penalty, l2=jnp.full_like(problem.penalty.l2, penalty))
        return ridge.solve(evolve(problem, penalty=each))

    fits = jax.vmap(solve_one)(penalties)
    scaling, (target, weight) = ridge.scaling_of(problem), ridge.target_of(problem)

    def squares(columns: Columns, weight: Array, target: Array) -> Array:
        return dot((columns.times(fits.coef) - target[None]) ** 2, weight)

    sums = scaling.columns(problem.x).sum_blocks(squares, weight, target)
    return evolve(fits, scaling=scaling), sums / jnp.where(weight.any(), weight.sum(), 1)


def _by_gram(problem: Problem, penalties: Array) -> tuple[Solutions, Array]:
    scaling, (target, weight) = ridge.scaling_of(problem), ridge.target_of(problem)
    total = weight.sum()
    level = weighted_mean(target, weight / total) * problem.intercept
    variation = dot(weight, (target - level) ** 2)

    # Taken apart, so that replicates which differ only in their outcomes share the matrix.
    columns = scaling.columns(problem.x)
    matrix = columns.cross_products(weight, weight).matrix
    moment = columns.collect(columns.by_cell.sum_blocks(Columns.sums, weight * (target - level)))
    mean = matrix[0, 1:] / total
    vectors, values = linalg.eigh(finite_or_zero(matrix[1:, 1:] - mean[:, None] * matrix[:1, 1:]))
    along, gains = (
        dot(moment[1:] - mean * moment[0], vectors),
        1 / (values[None] + penalties[:, None]),
    )
    slopes = inner(gains * along[None], vectors)
    coef = jnp.column_stack([level - dot(slopes, mean), slopes])
    squares = variation - dot(gains * (2 - values[None] * gains), along**2)

    least = max(1e-5, 1e5 * float(jnp.finfo(coef.dtype).eps))
    variances = dot(vectors**2, gains.max(axis=0))
    is_sound = problem.is_valid() & NON_NEGATIVE.holds(penalties).all()
    is_sound &= values[0] + penalties.min() > least * jnp.diagonal(matrix)[1:].max()
    is_sound &= (squares > least * variation).all()
    is_sound &= ~trust.is_lost_in_rounding(scaling.rounding**2 * variances, total).any()
    none, ones = jnp.zeros_like(coef, bool), jnp.ones(len(coef), jnp.int32)
    return (
        Solution(
            coef, scaling, none, none, ones, ones * jnp.int32(Status.OK), jnp.zeros_like(coef)
        ),
        squares / total,
    ), is_sound
