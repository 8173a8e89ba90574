"""One GLM problem in a solver's coordinates, and the search along a step."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from bvjax._base.pytree import Pytree, static
from bvjax._families.links import Likelihood
from bvjax._solvers.columns import Columns
from bvjax._solvers.problem import Method, Penalty, Problem
from bvjax._solvers.scaling import Standardized

_MAX_HALVINGS = 50
_LONGEST_STEP = 8.0  # in η: beyond it a quadratic model of an exponential says nothing


class Objective(Pytree):
    """A problem whose rows of weight 0 have been made harmless."""

    columns: Columns
    y: Array
    weight: Array
    offset: Array
    penalty: Penalty
    likelihood: Likelihood = static()
    method: Method = static()

    @classmethod
    def of(cls, problem: Problem, design: Standardized) -> Objective:
        rows = problem.at(problem.data, jnp.zeros(len(problem.data)))
        penalty = problem.penalty.scaled(design.scaling)
        return cls(design.columns, *rows, penalty, problem.likelihood, problem.method)

    def value(self, coef: Array, eta: Array) -> Array:
        return jnp.sum(self.weight * self.likelihood.loss(self.y, eta)) + self.penalty.value(coef)

    def move(self, step: Array) -> Array:
        """The change in η that a step in the coefficients makes."""
        return jnp.where(self.weight > 0, self.columns.times(step), 0)

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.weight * values) / jnp.sum(self.weight)

    def unit(self, eta: Array) -> Array:
        """A change in η that is as large as anything that the fit explains."""
        if self.likelihood.is_unitless:
            return jnp.ones(())
        if self.likelihood.is_least_squares:
            target = self.y - self.offset
            spread = jnp.sqrt(self.mean((target - self.mean(target)) ** 2))
            return jnp.where(spread > 0, spread, jnp.abs(self.mean(target)))
        return jnp.abs(eta)

    def search(
        self, coef: Array, eta: Array, value: Array, step: Array, move: Array, skip: Array
    ) -> tuple[Array, Array]:
        """A length of step that does not raise the objective, or else 0, and the value there."""
        longest = jnp.ones(())
        if self.likelihood.is_unitless:
            # Outlying rows, which have come far, may go far, and any row may run toward its bound.
            fitted = eta - self.offset
            room = _LONGEST_STEP + jnp.abs(fitted - self.mean(fitted))
            harmless = self.likelihood.boundary(self.y) * move > 0
            longest /= jnp.max(jnp.where(harmless, 0, jnp.abs(move) / room), initial=1)
        return backtrack(
            lambda length: self.value(coef + length * step, eta + length * move),
            value,
            longest,
            skip,
        )


def backtrack(
    value_at: Callable[[Array], Array], value: Array, longest: Array, skip: Array | bool = False
) -> tuple[Array, Array]:
    """Halve a step until it does not raise the `value`: its length, or else 0, and its value."""
    # Near the optimum the objective is flat to within its rounding.
    ceiling = value + jnp.sqrt(jnp.finfo(value.dtype).eps) * 0.1 * value

    def halve(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, length, _ = search
        return tries + 1, length / 2, value_at(length / 2)

    _, length, reached = lax.while_loop(
        lambda search: ~(skip | (search[2] <= ceiling)) & (search[0] < _MAX_HALVINGS),
        halve,
        (jnp.int32(0), 2 * longest, jnp.full_like(value, jnp.nan)),
    )
    found = reached <= ceiling
    return jnp.where(found, length, 0), jnp.where(found, reached, value)
