"""The minimum of a quadratic plus Σ l1·|β|."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._kernels.batching import in_any_replicate
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, stored
from bvjax._solvers.factor import factorize

_SWEEPS_PER_ROUND = 5
_PROXIMAL_STEPS_PER_ROUND, _MOST_PROXIMAL_STEPS = 32, 768


def approach(
    matrix: Array, l1: Array, start: Array, gradient: Array, is_far: Callable[[Array], Array]
) -> Array:
    """Points near the minima of a batch, along the last axis, by FISTA (Beck and Teboulle, 2009).

    The quadratic has this gradient at `start`. A coordinate whose `l1` is infinite stays at 0.
    `is_far` judges the points by their `least_slope`.
    """
    # Any positive vector gives a diagonal that bounds the matrix, and power steps tighten it.
    size, curvature = jnp.abs(matrix), jnp.where(diagonal(matrix) > 0, diagonal(matrix), 1)
    vector = lax.rsqrt(curvature)
    for _ in range(2):
        vector += dot(size, vector) / curvature
    reach = (vector / jnp.maximum(dot(size, vector), curvature * vector))[None]
    # With the coordinates last, products fill their vectors even for a few folds.
    l1, start, gradient = stored((l1.T, start.T, gradient.T))

    # The caller's next gradient mends what float32 loses here.
    root = jnp.sqrt(curvature)[None]
    narrow = (matrix / root).astype(jnp.float32)

    def advance(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, ahead = state
        slope = gradient + dot((ahead - start).astype(narrow.dtype), narrow) * root
        moved = _shrunk(ahead - reach * slope, reach * l1)
        return moved, moved + turn.astype(moved.dtype) / (turn + 3) * (moved - point)

    def goes_on(state: tuple[Array, tuple[Array, Array]]) -> Array:
        turns, (point, _) = state
        slope = least_slope(l1, point, gradient + dot(point - start, matrix)).T
        return (turns == 0) | (turns < _MOST_PROXIMAL_STEPS) & in_any_replicate(is_far(slope))

    def take_round(state: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
        until = state[0] + _PROXIMAL_STEPS_PER_ROUND
        return until, lax.fori_loop(state[0], until, advance, state[1])

    return lax.while_loop(goes_on, take_round, (jnp.int32(0), (start, start)))[1][0].T


def least_slope(l1: Array, point: Array, gradient: Array) -> Array:
    """The shortest subgradient."""
    return jnp.where(point == 0, _shrunk(gradient, l1), gradient + l1 * jnp.sign(point))


def _shrunk(values: Array, threshold: Array) -> Array:
    return values - jnp.clip(values, -threshold, threshold)


def _sweep(matrix: Array, l1: Array, point: Array, gradient: Array, count: Array | int) -> Array:
    """`count` sweeps of coordinate descent, from a point where the quadratic has this gradient.

    A coordinate whose `l1` is infinite stays at 0.
    """
    curvature = diagonal(matrix)
    reach = jnp.where(curvature > 0, 1 / curvature, 0)
    threshold = jnp.where(jnp.isinf(l1), l1, l1 * reach)

    def update(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (point, gradient), j = state, lax.rem(i, jnp.int32(len(l1)))
        target = point[j] - gradient[j] * reach[j]
        best = _shrunk(target, threshold[j])
        moved = lax.dynamic_update_index_in_dim(point, best, j, 0)
        return moved, gradient + matrix[j] * (best - point[j])

    return lax.fori_loop(jnp.int32(0), jnp.int32(count * len(l1)), update, (point, gradient))[0]


def distance_to_zero(l1: Array, point: Array, direction: Array) -> Array:
    """How far along `direction` each priced coordinate reaches 0."""
    return jnp.where((l1 > 0) & (direction * jnp.sign(point) < 0), -point / direction, jnp.inf)


def minimize(matrix: Array, l1: Array, start: Array, gradient: Array) -> Array:
    """The minimum, or the best point that a limit on rounds allows.

    Coordinate descent guesses the signs, and Newton's method solves for those signs or drops
    coordinates. Slight damping gives a flat direction a long step, which ends at the next zero.
    """
    eps = jnp.finfo(start.dtype).eps
    damping = 16 * eps * jnp.abs(diagonal(matrix))
    matrix += jnp.diag(damping)
    price = jnp.where(jnp.isinf(l1), 0, l1)

    def gradient_at(point: Array) -> Array:
        return gradient + dot(point - start, matrix)

    def improve(state: PyTree) -> PyTree:
        rounds, point, is_stationary, _ = state
        point = _sweep(matrix, l1, point, gradient_at(point), is_stationary * _SWEEPS_PER_ROUND)
        active, signs = (l1 == 0) | (point != 0), jnp.sign(point)
        slope = gradient_at(point) + price * signs
        direction = -factorize(matrix, active, damping / 2).solve(slope)

        zeros_at = distance_to_zero(l1, point, direction)
        lengths = jnp.append(jnp.minimum(zeros_at.min(), 1), 0.25 ** jnp.arange(4))[:, None]
        moves = jnp.where(zeros_at[None] <= lengths, -point, lengths * direction[None])
        changes = jnp.sum(moves * (slope[None] + dot(moves, matrix) / 2), axis=1)
        is_stationary = zeros_at.min() > 1
        point += moves[jnp.where(is_stationary, 0, changes.argmin())]
        content = active | (jnp.abs(gradient_at(point)) <= l1 * (1 + eps**0.7))
        return rounds + 1, point, is_stationary, is_stationary & content.all()

    return lax.while_loop(
        lambda state: ~state[3] & (state[0] < 20 + 2 * len(l1)),
        improve,
        (jnp.int32(0), start, jnp.array(True), ~l1.any()),
    )[1]
