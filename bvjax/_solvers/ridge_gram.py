"""Ridge fits from a Gram matrix: of the columns or, if they are fewer, of the rows.

The data is read once, however many penalties there are. That squares the condition number, so each
answer says whether it is sound.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bvjax._base.arrays import NON_NEGATIVE, finite_or_zero
from bvjax._base.status import Status
from bvjax._kernels import linalg
from bvjax._kernels.sums import dot, inner, weighted_mean
from bvjax._solvers import ridge, trust
from bvjax._solvers.centred import CentredRows
from bvjax._solvers.columns import Columns
from bvjax._solvers.problem import Problem, Solution


class Attempt(NamedTuple):
    solutions: Solution  # stacked, with one scaling
    squared_error: Float[Array, " penalties"]  # the mean, on the training rows
    whitening: Float[Array, "p+1 p+1"] | None  # of a tall design's Hessian at the least penalty
    is_sound: Bool[Array, ""]


class _Shifted(NamedTuple):
    solutions: Float[Array, "penalties m"]
    whitening: Float[Array, "m m"]  # at the least penalty
    growth: Float[Array, ""]  # of rounding errors


class _Centred(NamedTuple):
    """Fits to outcomes and columns less their means."""

    slopes: Float[Array, "penalties p"]
    mean: Float[Array, " p"]
    squares: Float[Array, " penalties"]  # of the residuals
    spreads: Float[Array, "p m"]  # a root of the slopes' covariance, or of a bound on it
    growth: Float[Array, ""]


def attempt(problem: Problem, penalties: Float[Array, " penalties"]) -> Attempt:
    scaling, (target, weight) = ridge.scaling_of(problem), ridge.target_of(problem)
    total, is_tall = weight.sum(), len(target) > problem.x.width
    level = weighted_mean(target, weight / total) * problem.intercept
    method = _by_columns if is_tall else _by_rows
    fits = method(scaling.columns(problem.x), weight, target - level, penalties)
    coef = jnp.column_stack([level - dot(fits.slopes, fits.mean), fits.slopes])

    is_sound = problem.is_valid() & NON_NEGATIVE.holds(penalties).all() & jnp.isfinite(coef).all()
    is_sound &= fits.growth < min(1e5, 1e-5 / float(jnp.finfo(coef.dtype).eps))
    rounding = scaling.rounding**2 * jnp.sum(fits.spreads**2, axis=1)
    is_sound &= ~trust.is_lost_in_rounding(rounding, total).any()
    if problem.x.has_dummies and not is_tall:  # some rows then cannot be estimated
        is_sound &= (penalties > 0).all()

    of_level = jnp.append(total**-0.5, -dot(fits.mean, fits.spreads)) * problem.intercept
    whitening = jnp.pad(fits.spreads, ((1, 0), (1, 0))).at[0].set(of_level) if is_tall else None
    none, ones = jnp.zeros_like(coef, bool), jnp.ones(len(coef), jnp.int32)
    solutions = Solution(
        coef, scaling, none, none, ones, ones * jnp.int32(Status.OK), jnp.zeros_like(coef)
    )
    return Attempt(solutions, fits.squares / total, whitening, is_sound)


def _by_columns(columns: Columns, weight: Array, target: Array, penalties: Array) -> _Centred:
    # Taken apart, so that replicates which differ only in their outcomes share the matrix.
    matrix = columns.cross_products(weight, weight).matrix
    moment = columns.collect(columns.by_cell.sum_blocks(Columns.sums, weight * target))
    mean, sizes = matrix[0, 1:] / weight.sum(), linalg.diagonal(matrix)[1:]
    matrix, moment = matrix[1:, 1:] - mean[:, None] * matrix[:1, 1:], moment[1:] - mean * moment[0]
    slopes, whitening, growth = _solve_shifted(matrix, sizes, moment, penalties)
    variation = dot(weight, target**2)
    squares = variation - dot(slopes, moment) - penalties * jnp.sum(slopes**2, axis=1)
    cancellation = variation / jnp.maximum(squares.min(), 0)
    return _Centred(slopes, mean, squares, whitening, jnp.maximum(growth, cancellation))


def _by_rows(columns: Columns, weight: Array, target: Array, penalties: Array) -> _Centred:
    own = CentredRows.of(columns.z, target, weight)
    sizes = weight * jnp.sum(columns.z[1:] ** 2, axis=0)
    matrix, sizes = own.gram(sizes.mean()), jnp.maximum(sizes, sizes.mean())
    shares, whitening, growth = _solve_shifted(matrix, sizes, own.target, penalties)
    squares = penalties**2 * jnp.sum(shares**2, axis=1)
    spreads = jnp.full((len(own.mean), 1), jnp.sqrt(jnp.sum(whitening**2)))
    return _Centred(dot(shares, own.rows), own.mean, squares, spreads, growth)


def _solve_shifted(matrix: Array, sizes: Array, vector: Array, penalties: Array) -> _Shifted:
    """(matrix + penalty·I)⁻¹·vector. `sizes` are those of the terms in the matrix's diagonal."""
    if len(penalties) == 1:
        whitening = linalg.whitening(matrix + penalties[0] * jnp.eye(len(matrix)))
        growth = jnp.max(sizes * jnp.sum(whitening**2, axis=1))
        return _Shifted(dot(whitening, dot(vector, whitening))[None], whitening, growth)
    vectors, values = linalg.eigh(finite_or_zero(matrix))
    gains = 1 / (values[None] + penalties[:, None])
    lowest = jnp.maximum(values + penalties.min(), 0)
    solutions = inner(gains * dot(vector, vectors)[None], vectors)
    return _Shifted(solutions, vectors * lowest[None] ** -0.5, sizes.max() / lowest[0])
