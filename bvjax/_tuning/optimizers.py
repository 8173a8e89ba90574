"""Descending with a user's optax optimizer."""

from collections.abc import Generator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from bvjax._tuning.grid_search import Grid
from bvjax._tuning.lbfgs import Point
from bvjax._tuning.objective import Objective

_MAX_TRIES = 20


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


def moves(
    optimizer: optax.GradientTransformation, objective: Objective, grid: Grid, point: Point
) -> Generator[Point]:
    """The optimizer's own steps, halved where a replicate fails. It sees a gradient near 1."""
    optimizer, unit = optax.with_extra_args_support(optimizer), grid.unit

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
