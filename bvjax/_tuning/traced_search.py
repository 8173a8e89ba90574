"""A grid and then BFGS, as one loop that can be traced and batched."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.pytree import evolve, select
from bvjax._kernels.blocks import dot
from bvjax._tuning.angles import LONGEST_TURN, POWERS, Angles

_MOST_EVALUATIONS = 300

# From the numbers and a warm start to the criterion, which may be NaN, and the next warm start.
Evaluate = Callable[[Array, PyTree], tuple[Array, PyTree]]


class Point(NamedTuple):
    coordinates: Angles
    angles: Array
    value: Array
    gradient: Array


class _Search(NamedTuple):
    best: Point
    inverse: Array  # of the Hessian, or 0 before the first step
    step: Array
    unit: Array  # a typical gradient
    turn: Array
    has_failed: Array
    warm_start: PyTree


def minimize(
    evaluate: Evaluate,
    coordinates: Angles,
    start: Array,
    breadth: Array,
    stride: float,
    warm_start: PyTree,
) -> tuple[Point, Array]:
    """The least point, and whether any evaluation failed.

    The grid has a point every `stride` powers of ten, and `breadth` more at each end than usual.
    """
    highest = POWERS[1] + 1 + breadth
    grid = (highest - POWERS[0] + breadth) / stride + 1
    eps, is_scaled = jnp.finfo(start.dtype).eps, ~coordinates.is_share & ~coordinates.is_free

    def on_grid(turn: Array) -> tuple[Angles, Array]:
        """A penalty's scale moves with it, so that the descent begins in the middle."""
        ratio = 10 ** (highest - stride * turn.astype(start.dtype))
        angles = jnp.where(coordinates.is_share, jnp.arctan(ratio**0.5), jnp.pi / 4)
        angles = jnp.where(coordinates.is_free, coordinates.of_values(start), angles)
        return evolve(coordinates, scale=coordinates.scale * jnp.where(is_scaled, ratio, 1)), angles

    def advance(search: _Search) -> _Search:
        best, is_grid = search.best, search.turn < grid
        stepped = best.coordinates, best.angles + search.step
        own, angles = select(is_grid, on_grid(search.turn), stepped)
        (value, warm_start), gradient = jax.value_and_grad(
            lambda angles: evaluate(own.values(angles), search.warm_start), has_aux=True
        )(angles)
        ok = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        # Near the optimum values differ by rounding alone, and only slopes can tell.
        is_flatter = jnp.abs(gradient).max() < jnp.abs(best.gradient).max()
        slack = jnp.where(is_flatter & ~is_grid, 8 * eps**0.85 * jnp.abs(value), 0)
        is_lower = ok & (value - slack < best.value)
        updated = _updated(search.inverse, search.step, gradient - best.gradient)
        inverse = jnp.where(ok & ~is_grid, updated, search.inverse)
        best = select(is_lower, Point(own, angles, value, gradient), best)

        step = -jnp.where(inverse.any(), dot(inverse, best.gradient), _first_step(best))
        longest = jnp.where(is_lower | is_grid, LONGEST_TURN, jnp.abs(search.step).max() / 2)
        step *= jnp.minimum(longest / jnp.abs(step).max(), 1)
        unit = jnp.where(is_grid & ok, search.unit + jnp.abs(gradient).max() / grid, search.unit)
        warm_start = select(ok, warm_start, search.warm_start)
        return _Search(
            best, inverse, step, unit, search.turn + 1, search.has_failed | ~ok, warm_start
        )

    def goes_on(search: _Search) -> Array:
        is_steep = jnp.abs(search.best.gradient).max() > eps**0.65 * search.unit
        is_open = is_steep & (jnp.abs(search.step).max() > eps**0.6)
        return (search.turn < grid) | is_open & (search.turn < _MOST_EVALUATIONS)

    zeros, size = jnp.zeros_like(start), len(start)
    blank = Point(coordinates, zeros + 1, jnp.full((), jnp.inf, start.dtype), zeros)
    counts = jnp.zeros(()), jnp.int32(0), jnp.array(False)
    end = lax.while_loop(
        goes_on, advance, _Search(blank, jnp.zeros((size, size)), zeros, *counts, warm_start)
    )
    return end.best, end.has_failed


def _first_step(point: Point) -> Array:
    reach = jnp.where(point.coordinates.is_share, jnp.abs(jnp.sin(2 * point.angles)), 1)
    return 0.15 * reach * point.gradient / jnp.abs(point.gradient).max()


def _updated(inverse: Array, step: Array, change: Array) -> Array:
    """By BFGS. Where the criterion curves down, later steps are simply longer."""
    curvature, identity = dot(step, change), jnp.eye(len(step))
    first = jnp.where(inverse.any(), inverse, identity * curvature / dot(change, change))
    turn = identity - jnp.outer(step, change) / curvature
    updated = dot(turn, dot(first, turn.T)) + jnp.outer(step, step) / curvature
    return jnp.where((curvature > 0) & jnp.isfinite(updated).all(), updated, 2 * inverse)
