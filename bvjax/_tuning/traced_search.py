"""`Tuned`'s search: a grid and then a descent, in one loop that can be traced and batched."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.pytree import evolve, select
from bvjax._tuning.angles import POWERS, Angles
from bvjax._tuning.lbfgs import ENOUGH, Descent, Point, size

_MOST_EVALUATIONS, _MORE_FOR_EACH_NUMBER = 200, 30

# From the numbers and a warm start to the criterion, which may be NaN, and the next warm start.
Evaluate = Callable[[Array, PyTree], tuple[Array, PyTree]]


class Minimum(NamedTuple):
    coordinates: Angles
    angles: Array
    value: Array
    has_failed: Array  # whether any evaluation did
    is_cut_short: Array


class _Slopes(NamedTuple):
    """Sizes of the gradient on the grid, far parts of which may be very much steeper."""

    unit: Array  # the lesser of those beside the best point, unless it is 0
    last: Array
    was_best: Array

    def after(self, slope: Array, is_best: Array) -> _Slopes:
        is_lesser = self.was_best & (slope > 0) & ((slope < self.unit) | (self.unit == 0))
        unit = jnp.where(is_best, self.last, jnp.where(is_lesser, slope, self.unit))
        return _Slopes(unit, slope, is_best)


class _Search(NamedTuple):
    coordinates: Angles
    descent: Descent
    slopes: _Slopes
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
) -> Minimum:
    """The grid has a point every `stride` powers of ten, and `breadth` more at each end."""
    highest = POWERS[1] + 1 + breadth
    grid = (highest - POWERS[0] + breadth) / stride + 1
    eps, is_scaled = jnp.finfo(start.dtype).eps, ~coordinates.is_share & ~coordinates.is_free
    ones = jnp.ones_like(start)

    def on_grid(turn: Array) -> tuple[Angles, Array]:
        """A penalty's scale moves with it, so that the descent begins in the middle."""
        ratio = 10 ** (highest - stride * turn.astype(start.dtype))
        angles = jnp.where(coordinates.is_share, jnp.arctan(ratio**0.5), jnp.pi / 4)
        angles = jnp.where(coordinates.is_free, coordinates.of_values(start), angles)
        return evolve(coordinates, scale=coordinates.scale * jnp.where(is_scaled, ratio, 1)), angles

    def advance(search: _Search) -> _Search:
        is_grid, trial = search.turn < grid, (search.coordinates, search.descent.trial)
        own, angles = select(is_grid, on_grid(search.turn), trial)
        (value, warm_start), gradient = jax.value_and_grad(
            lambda angles: evaluate(own.values(angles), search.warm_start), has_aux=True
        )(angles)
        ok = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        point = Point(angles, jnp.where(ok, value, jnp.inf), jnp.where(ok, gradient, 0))
        is_best = point.value < search.descent.best.value
        so_far = search.coordinates, search.descent
        gridded = select(is_best, (own, Descent.at(point, ones)), so_far)
        return _Search(
            *select(is_grid, gridded, (own, search.descent.after(point))),
            slopes=select(
                is_grid, search.slopes.after(size(point.gradient), is_best), search.slopes
            ),
            turn=search.turn + 1,
            has_failed=search.has_failed | ~ok,
            warm_start=select(ok, warm_start, search.warm_start),
        )

    def is_open(search: _Search, share: Array | float) -> Array:
        is_steep = size(search.descent.best.gradient) > share * search.slopes.unit
        return is_steep & (size(search.descent.step) > eps**0.6)

    def goes_on(search: _Search) -> Array:
        most = _MOST_EVALUATIONS + _MORE_FOR_EACH_NUMBER * len(start)
        return (search.turn < grid) | is_open(search, eps**0.65) & (search.turn < most)

    zero, no = jnp.zeros((), start.dtype), jnp.array(False)
    blank = Descent.at(Point(ones, zero + jnp.inf, 0 * ones), ones)
    first = _Search(coordinates, blank, _Slopes(zero, zero, no), jnp.int32(0), no, warm_start)
    end = lax.while_loop(goes_on, advance, first)
    best = end.descent.best
    return Minimum(end.coordinates, best.angles, best.value, end.has_failed, is_open(end, ENOUGH))
