"""Steps for a batch of fits, along the last axis, that learn how their Hessians differ.

Each method starts from the pooled Hessian. `step` gives its next state, the next coefficients, and
the distance that was left: a root sum of squares of η, weighted by curvature, or NaN to give up.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import aligned, finite_or_zero
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._kernels.sums import dot, total
from bvjax._solvers import lasso
from bvjax._solvers.pooled import LEAST_CURVATURE, Preconditioner

_MEMORY = 16


class Iterate(NamedTuple):
    coef: Float[Array, "k+levels r"]
    gradient: Float[Array, "k+levels r"]  # of all but `l1`
    level_curvature: Float[Array, "levels r"]
    is_open: Bool[Array, " r"]
    has_secant: Bool[Array, " r"]  # whether the last step can be learned from


class BFGS(Pytree):
    """For a few columns. It works in coordinates where the pooled Hessian is the identity."""

    last: Float[Array, "k r"]
    gradient: Float[Array, "k r"]  # before the `last` step
    inverse: Float[Array, "k k r"]

    @classmethod
    def init(cls, coef: Array) -> BFGS:
        zeros = jnp.zeros_like(coef)
        return cls(zeros, zeros, jnp.eye(len(coef))[:, :, None] + zeros[None])

    def step(self, point: Iterate, pooled: Preconditioner) -> tuple[BFGS, Array, Array]:
        gradient, last = dot(pooled.directions.T, point.gradient), self.last
        change, image = gradient - self.gradient, total(self.inverse * gradient[:, None])
        mapped = image + last  # the inverse applied to the change, as last = −inverse·old gradient
        rho = _reciprocal(total(last * change), point.has_secant)
        length = (1 + rho * total(change * mapped)) / 2
        other = finite_or_zero(rho[None] * (length[None] * last - mapped))
        step = -(
            image + last * total(other * gradient)[None] + other * total(last * gradient)[None]
        )
        inverse = self.inverse + last[:, None] * other[None] + other[:, None] * last[None]
        # Curvature that collapses marks separation, and may be as low where no step has been.
        growth = jnp.sum(jnp.diagonal(inverse) - 1, axis=-1)
        doubt = jnp.where(growth < 1 / LEAST_CURVATURE, jnp.maximum(growth, 1), jnp.nan)
        return (
            BFGS(finite_or_zero(step), gradient, inverse),
            point.coef + dot(pooled.directions, step),
            lengths(step) * doubt,
        )


class LimitedBFGS(Pytree):
    """For many columns, levels or a lasso. A level is scaled by its own curvature."""

    coef: Float[Array, "k+levels r"]  # at the last point
    gradient: Float[Array, "k+levels r"]
    steps: Float[Array, "memory k+levels r"]
    changes: Float[Array, "memory k+levels r"]  # in the gradient, along the `steps`
    rho: Float[Array, "memory r"]
    scale: Float[Array, " r"]  # of the pooled inverse: a fold has less weight than the pool
    count: Int[Array, ""]
    l1: Float[Array, " k"] | None
    longest: float = static()  # of the steps of a level

    @classmethod
    def init(cls, coef: Array, l1: Array | None, longest: float) -> LimitedBFGS:
        pairs = jnp.zeros((_MEMORY, *coef.shape))
        blank = coef, pairs[0], pairs, pairs, pairs[:, 0], jnp.ones_like(coef[0]), jnp.int32(0)
        return cls(*blank, l1, longest)

    def step(self, point: Iterate, pooled: Preconditioner) -> tuple[LimitedBFGS, Array, Array]:
        size, last = len(pooled.root), point.coef - self.coef
        rho = _reciprocal(
            total(last * (change := point.gradient - self.gradient)), point.has_secant
        )
        flatness = rho * lengths(dot(pooled.root.T, last[:size])) ** 2  # against the pooled one
        is_first = (self.count == 1) & (rho > 0) & (len(last) == size)

        def remember(old: Array, new: Array) -> Array:
            place = self.count % _MEMORY
            return old.at[place].set(jnp.where(*aligned(rho > 0, finite_or_zero(new), old[place])))

        self = evolve(
            self,
            coef=point.coef,
            gradient=point.gradient,
            steps=remember(self.steps, last),
            changes=remember(self.changes, change),
            rho=remember(self.rho, rho),
            scale=jnp.where(is_first, jnp.clip(flatness, 0.5, 2), self.scale),
            count=self.count + 1,
        )
        coef, distance = self._two_loops(point, pooled)
        return self, coef, jnp.where(flatness < 1 / LEAST_CURVATURE, distance, jnp.nan)

    def _two_loops(self, point: Iterate, pooled: Preconditioner) -> tuple[Array, Array]:
        """Nocedal's recursion: along earlier steps, then a pooled step made conjugate to them."""
        size, known = len(pooled.root), jnp.minimum(self.count - 1, _MEMORY)

        def pair(age: Array) -> tuple[Array, ...]:
            place = (self.count - 1 - age) % _MEMORY
            return self.steps[place], self.changes[place], self.rho[place]

        slope = point.gradient
        if self.l1 is not None:
            slope = lasso.least_slope(self.l1[:, None], point.coef, slope)
        # The slope, unlike a step, is not small merely because descent is slow.
        parts = dot(pooled.directions.T, slope), slope[size:] * lax.rsqrt(point.level_curvature)
        distance, of_l1 = lengths(jnp.vstack(parts)), slope - point.gradient

        def descend(age: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (coef, gradient), (step, change, rho) = state, pair(age)
            length = (rho * total(step * (gradient + of_l1)))[None]
            return coef - length * step, gradient - length * change

        def conjugate(turn: Array, move: Array) -> Array:
            step, change, rho = pair(known - 1 - turn)
            return move - (rho * total(change * move))[None] * step

        base, gradient = lax.fori_loop(0, known, descend, (point.coef, point.gradient))
        guess = self._pooled_step(point._replace(coef=base, gradient=gradient), distance, pooled)
        coef = base + lax.fori_loop(0, known, conjugate, guess - base)
        if self.l1 is not None:
            coef = jnp.where((self.l1[:, None] > 0) & (coef * guess <= 0), 0, coef)
        limits = (point.coef[size:] + own for own in (-self.longest, self.longest))
        return coef.at[size:].set(jnp.clip(coef[size:], *limits)), distance

    def _pooled_step(self, point: Iterate, distance: Array, pooled: Preconditioner) -> Array:
        size, gradient = len(pooled.root), point.gradient * self.scale[None]

        def smoothly() -> Array:
            move = dot(pooled.directions, dot(pooled.directions.T, gradient))
            return point.coef - move.at[size:].add(gradient[size:] / point.level_curvature)

        def is_far(slope: Array) -> Array:
            return point.is_open & (lengths(dot(pooled.directions.T, slope)) > 0.03 * distance)

        if (l1 := self.l1) is None:
            return smoothly()
        prices = jnp.where(pooled.factor.clear, l1, jnp.inf)[:, None] * self.scale[None]
        by_lasso = functools.partial(
            lasso.approach, pooled.matrix, prices, point.coef, gradient, is_far
        )
        return lax.cond(l1.any(), by_lasso, smoothly)


def lengths(vectors: Array) -> Array:
    return jnp.sqrt(total(vectors**2))


def _reciprocal(curvature: Array, is_known: Array) -> Array:
    return jnp.where((curvature > 0) & is_known, 1 / curvature, 0)
