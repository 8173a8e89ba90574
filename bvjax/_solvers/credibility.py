"""The Bühlmann-Straub model: levels' means, and the variances within and between them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from bvjax._base.arrays import REAL
from bvjax._base.pytree import Pytree
from bvjax._kernels.blocks import sum_by_level

_MAX_ITERATIONS = 100


class LevelSums(Pytree):
    """What the rows say of each level. Outcomes are less `origin`, and an empty mean is 0."""

    origin: Float[Array, ""]
    weight: Float[Array, " levels"]
    total: Float[Array, " levels"]
    squares: Float[Array, ""]  # of the rows around their levels' means
    freedom: Int[Array, ""]

    @classmethod
    def of(cls, codes: Array, y: Array, weight: Array, rows: Array, levels: int) -> LevelSums:
        origin = lax.stop_gradient(_average(y, weight))
        y = jnp.where((weight > 0) | REAL.holds_without_overflow(y - origin), y - origin, 0)
        size, total = (sum_by_level(own, codes, levels) for own in (weight, weight * y))
        squares = jnp.sum(weight * (y - jnp.take(_ratio(total, size), codes, mode="clip")) ** 2)
        return cls(origin, size, total, squares, rows - jnp.sum(size > 0))

    @property
    def mean(self) -> Float[Array, " levels"]:
        return _ratio(self.total, self.weight)

    def overall(self) -> Array:
        return _ratio(self.total.sum(), self.weight.sum())

    def shrunk(self, within: Array, between: Array) -> tuple[Array, Array, Array]:
        """Each level's Z, Z times its mean, and the credibility-weighted mean.

        The last stays defined as Z goes to 0, and all stay smooth as a level's weight does.
        """
        variance = self.weight * between + jnp.where(within + between > 0, within, 1)
        precision, total = _ratio(self.weight, variance), _ratio(self.total, variance)
        return precision * between, total * between, _ratio(total.sum(), precision.sum())

    def variances(self, *, iterate: bool) -> tuple[Array, Array]:
        """Within and between. The second is 0 where only one level has any weight."""
        within, others = _ratio(self.squares, self.freedom), jnp.sum(self.weight > 0) - 1
        share = _ratio(self.weight, self.weight.sum())
        excess = jnp.sum(self.weight * (self.mean - self.overall()) ** 2) - others * within
        between = _ratio(excess, jnp.sum(self.weight * (1 - share)))
        if not iterate:
            return within, between

        # The iterative estimate makes the standardized squares equal their degrees of freedom.
        # It is positive exactly when the unbiased one is.
        def gap(guess: Array) -> Array:
            precision = self._precision(within, guess)
            squares = jnp.sum(precision * (self.mean - _average(self.mean, precision)) ** 2)
            return jnp.where(between > 0, _ratio(others, squares) - 1, guess - 1)

        start = lax.stop_gradient(jnp.where(between > 0, between, 1))
        root = lax.custom_root(gap, start, _positive_root, lambda slope, y: y / slope(jnp.ones(())))
        return within, jnp.where(between > 0, root, between)

    def _precision(self, within: Array, between: Array) -> Array:
        return _ratio(self.weight, self.weight * between + within)


def _positive_root(gap: Callable[[Array], Array], start: Array) -> Array:
    """Newton's method, on a function that is nearly straight."""

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, guess, _ = state
        value, slope = jax.jvp(gap, (guess,), (jnp.ones_like(guess),))
        return steps + 1, jnp.maximum(guess - value / slope, guess / 16), jnp.abs(value)

    tolerance = jnp.finfo(start.dtype).eps ** 0.6
    return lax.while_loop(
        lambda state: (state[2] > tolerance) & (state[0] < _MAX_ITERATIONS),
        advance,
        (jnp.int32(0), start, jnp.ones_like(start)),
    )[1]


def _average(values: Array, weight: Array) -> Array:
    return _ratio(jnp.sum(weight * values), weight.sum())


def _ratio(above: Array, below: Array) -> Array:
    """0 where there is nothing to divide by, with a finite gradient."""
    return jnp.where(below > 0, above / jnp.where(below > 0, below, 1), 0)
