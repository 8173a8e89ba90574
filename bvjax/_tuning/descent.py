"""Descending the landscape with an optax optimizer."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bvjax._core.arrays import float_type
from bvjax._tuning.landscape import Landscape, Point

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_lbfgs_init, _lbfgs_update = jax.jit(_LBFGS.init), jax.jit(_LBFGS.update)
_LONGEST_TURN = 0.6  # radians
_SHORTEST_TURN = 1e-5
_MAX_TRIES = 20


@dataclasses.dataclass(frozen=True)
class Kink:
    """The end of a descent: the risk rises on both sides, as where `l1` drops a column."""


def quasi_newton(landscape: Landscape, point: Point, unit: float) -> Iterator[Point | Kink]:
    """L-BFGS, with a line search on the host so that every fit starts warm."""
    state, is_fresh = _lbfgs_init(point.angles), True
    while True:
        direction, state = _lbfgs_update(point.gradient / unit, state, point.angles)
        direction = -np.asarray(direction, float)
        if is_fresh:
            direction *= (
                0.1 * np.abs(np.sin(2 * point.angles)).max(initial=0.1) / np.abs(direction).max()
            )
        found = _search(landscape, point, direction) if point.gradient @ direction < 0 else None
        if isinstance(found, Point):
            point, is_fresh = found, False
            yield point
        elif is_fresh:
            yield from [found] if found else []
            return
        else:
            state, is_fresh = _lbfgs_init(point.angles), True


def _search(landscape: Landscape, start: Point, direction: np.ndarray) -> Point | Kink | None:
    """A point along `direction` that is lower and less steep; `None` if failures bar the way."""
    size, slope = np.abs(direction).max(), start.gradient @ direction
    # Near the optimum values differ by rounding alone, and only slopes can tell.
    noise = 8 * np.finfo(float_type()).eps ** 0.85 * abs(start.value)
    low, high, low_slope, lowest = 0.0, np.inf, slope, None
    length, is_barred = min(1, _LONGEST_TURN / size), False
    for _ in range(_MAX_TRIES):
        point = landscape.visit(start.angles + length * direction)
        own = point.gradient @ direction
        is_lower = point.value <= start.value + noise + 1e-4 * length * slope
        if is_lower and (abs(own) <= -0.9 * slope or (own < 0 and length * size >= _LONGEST_TURN)):
            return point
        if is_lower and own < 0:
            low, low_slope = length, own
        else:
            high, is_barred = length, point.value == np.inf
        if point.value < (lowest or start).value - noise:
            lowest = point
        if (high - low) * size < _SHORTEST_TURN:
            break
        if high == np.inf:
            length = min(4 * length, 1.001 * _LONGEST_TURN / size)
        else:
            share = low_slope / (low_slope - own) if length == high and own > 0 else 0.5
            length = low + np.clip(share, 0.1, 0.9) * (high - low)
    return lowest or (None if is_barred else Kink())


def with_optimizer(
    landscape: Landscape, point: Point, unit: float, optimizer: Any
) -> Iterator[Point]:
    """The optimizer's own steps, halved where a replicate fails. It sees the risk in `unit`s."""
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def update(state: Any, angles: Any, value: Any, gradient: Any) -> Any:
        def value_fn(angles: Any) -> Any:
            return landscape.traced_value(angles) / unit

        return optimizer.update(
            gradient, state, angles, value=value, grad=gradient, value_fn=value_fn
        )

    state = optimizer.init(jnp.asarray(point.angles))
    while True:
        step, state = update(state, point.angles, point.value / unit, point.gradient / unit)
        tries = (landscape.visit(point.angles + np.asarray(step) / 2**i) for i in range(_MAX_TRIES))
        if (found := next((each for each in tries if each.value < np.inf), None)) is None:
            return
        yield (point := found)
