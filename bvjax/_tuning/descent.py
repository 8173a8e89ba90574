"""Descending the objective with an optax optimizer."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from bvjax._base.arrays import float_type
from bvjax._host.progress import progress_bar
from bvjax._tuning.angles import LONGEST_TURN
from bvjax._tuning.grid_search import Grid, escape, least
from bvjax._tuning.objective import Objective, Point

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_lbfgs_init, _lbfgs_update = jax.jit(_LBFGS.init), jax.jit(_LBFGS.update)
# Gradients, as shares of one a grid step from the optimum: where to stop, and what will do.
_STOP, _ENOUGH = 1e-4, 2e-3
_SHORTEST_TURN = 1e-5
_MAX_TRIES = 20


@dataclasses.dataclass(frozen=True)
class _Kink:
    """The end of a descent: the risk rises on both sides, as where `l1` drops a column."""


def descend(
    objective: Objective,
    grid: Grid,
    optimizer: optax.GradientTransformation | None,
    steps: int,
) -> tuple[list[Point], bool]:
    """The points on the way, and whether the last is a minimum."""
    start, unit = least(grid.points), grid.unit

    def moves_from(point: Point) -> Iterator[Point | _Kink]:
        if optimizer is None:
            return _quasi_newton(objective, point, grid)
        return _with_optimizer(objective, point, unit, optimizer)

    def is_level(share: float) -> bool:
        return bool(np.abs(path[-1].gradient).max() <= share * unit)

    path, moves = [start], moves_from(start)
    with progress_bar(steps, "steps") as report:
        while len(path) <= steps:
            found = None if is_level(_STOP) else next(moves, None)
            if not isinstance(found, Point):
                if (lower := escape(objective, path[-1])) is None:
                    return path, found is not None or is_level(_ENOUGH)
                found, moves = lower, moves_from(lower)
            path.append(found)
            report(1)
    return path, is_level(_ENOUGH)


def _quasi_newton(objective: Objective, point: Point, grid: Grid) -> Iterator[Point | _Kink]:
    """L-BFGS, with a line search on the host so that every fit starts warm."""
    state, is_fresh = _lbfgs_init(point.angles), True
    root = grid.curvature**0.5
    while True:
        direction, state = _lbfgs_update(
            point.gradient / grid.unit / root, state, point.angles * root
        )
        direction = -np.asarray(direction, float) / root
        if is_fresh:
            direction *= (
                0.1 * np.abs(np.sin(2 * point.angles)).max(initial=0.1) / np.abs(direction).max()
            )
        found = _search(objective, point, direction) if point.gradient @ direction < 0 else None
        if isinstance(found, Point):
            point, is_fresh = found, False
            yield point
        elif is_fresh:
            yield from [found] if found else []
            return
        else:
            state, is_fresh = _lbfgs_init(point.angles), True


def _search(objective: Objective, start: Point, direction: np.ndarray) -> Point | _Kink | None:
    """A point along `direction` that is lower and less steep; `None` if failures bar the way."""
    size, slope = np.abs(direction).max(), start.gradient @ direction
    # Near the optimum values differ by rounding alone, and only slopes can tell.
    noise = 8 * np.finfo(float_type()).eps ** 0.85 * abs(start.value)
    low, high, low_slope, lowest = 0.0, np.inf, slope, None
    length, is_barred = min(1, LONGEST_TURN / size), False
    for _ in range(_MAX_TRIES):
        point = objective.evaluate(start.angles + length * direction)
        own = point.gradient @ direction
        is_lower = point.value <= start.value + noise + 1e-4 * length * slope
        if is_lower and (abs(own) <= -0.9 * slope or (own < 0 and length * size >= LONGEST_TURN)):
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
            length = min(4 * length, 1.001 * LONGEST_TURN / size)
        else:
            share = low_slope / (low_slope - own) if length == high and own > 0 else 0.5
            length = low + np.clip(share, 0.1, 0.9) * (high - low)
    return lowest or (None if is_barred else _Kink())


def require_usable(optimizer: optax.GradientTransformation) -> None:
    """Refuse before the search an optimizer that cannot take a step on a plain array."""

    def step(angles: Array) -> Array:
        known = {"value": angles.sum(), "grad": angles, "value_fn": jnp.sum}
        own = optax.with_extra_args_support(optimizer)
        return angles + own.update(angles, own.init(angles), angles, **known)[0]

    try:
        jax.eval_shape(step, jnp.ones(2))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            "`optimizer` must be one such as optax.adam(0.02), which moves a plain array by its "
            f"gradient. Unlike optax.lookahead, it must need no other parameters ({error})."
        ) from None


def _with_optimizer(
    objective: Objective, point: Point, unit: float, optimizer: optax.GradientTransformation
) -> Iterator[Point]:
    """The optimizer's own steps, halved where a replicate fails. It sees the risk in `unit`s."""
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def update(
        state: optax.OptState, angles: np.ndarray, value: ArrayLike, gradient: ArrayLike
    ) -> tuple[PyTree, PyTree]:
        def value_fn(angles: Array) -> Array:
            return objective.traced_value(angles) / unit

        return optimizer.update(
            gradient, state, angles, value=value, grad=gradient, value_fn=value_fn
        )

    state = optimizer.init(jnp.asarray(point.angles))
    while True:
        step, state = update(state, point.angles, point.value / unit, point.gradient / unit)
        tries = (
            objective.evaluate(point.angles + np.asarray(step) / 2**i) for i in range(_MAX_TRIES)
        )
        if (found := next((each for each in tries if each.value < np.inf), None)) is None:
            return
        yield (point := found)
