"""Polynomial least squares, in polynomials that are orthonormal on the training points.

One run of their three-term recurrence gives the fit of every degree up to the last.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float

from bvjax._core.blocks import dot, map_batched, vmap_axes
from bvjax._core.pytree import Pytree

_CELLS_PER_BLOCK = 2**16


class Recurrence(Pytree):
    """q₀ = 1 and qₖ₊₁ = gainₖ·((t − alphaₖ)·qₖ − betaₖ·qₖ₋₁), where t = (x − centre) / radius.

    The gain is 0 from the degree at which the distinct points run out.
    """

    centre: Float[Array, ""]
    radius: Float[Array, ""]
    alpha: Float[Array, " degree"]
    beta: Float[Array, " degree"]
    gain: Float[Array, " degree"]

    def partial_sums(self, coef: Float[Array, " degree+1"], x: Array) -> Array:
        """Σ coefₖ·qₖ(x) up to each degree, from 0."""
        t = (x - self.centre) * (1 / self.radius)

        def advance(state: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[Any, Array]:
            (before, q, total), (alpha, beta, gain, weight) = state, step
            total += weight * q
            return (q, gain * ((t - alpha) * q - beta * before), total), total

        steps = [jnp.pad(values, (0, 1)) for values in (self.alpha, self.beta, self.gain)]
        start = (jnp.zeros_like(t), jnp.ones_like(t), jnp.zeros_like(t))
        return lax.scan(advance, start, (*steps, coef))[1]

    def monomials(self, origin: float) -> Float[Array, "degree+1 degree+1"]:
        """Row k holds the coefficients of 1, x, x², … in qₖ(x − origin)."""
        rows = [jnp.zeros(len(self.alpha) + 1), jnp.zeros(len(self.alpha) + 1).at[0].set(1)]
        for alpha, beta, gain in zip(self.alpha, self.beta, self.gain, strict=True):
            times_t = (jnp.roll(rows[-1], 1) - (self.centre + origin) * rows[-1]) / self.radius
            rows.append(gain * (times_t - alpha * rows[-1] - beta * rows[-2]))
        return jnp.stack(rows[1:])


class PolynomialFit(Pytree):
    recurrence: Recurrence
    coef: Float[Array, " degree+1"]
    resolved: Bool[Array, " degree+1"]  # whether this precision can tell qₖ from those before


def _fit(degree: int, x: Array, y: Array, weight: Array) -> PolynomialFit:
    """Fit along the first axis. Any further axis runs over replicates."""
    live, eps = weight > 0, jnp.finfo(x.dtype).eps
    share = weight / weight.sum(axis=0)
    centre = lax.stop_gradient(jnp.sum(share * x, axis=0))
    radius = lax.stop_gradient(jnp.max(jnp.where(live, jnp.abs(x - centre), 0), axis=0))
    radius = jnp.where(radius > 0, radius, 1)
    t = jnp.where(live, (x - centre) / radius, 0)

    def advance(state: tuple[Array, ...], k: Array) -> tuple[Any, Any]:
        basis, before, q, beta = state
        alpha = jnp.sum(share * t * q * q, axis=0)
        after = (t - alpha) * q - beta * before
        # The recurrence alone loses orthogonality at high degrees and at outlying points.
        after -= jnp.sum(jnp.sum(basis * (share * after), axis=1)[:, None] * basis, axis=0)
        square = jnp.sum(share * after * after, axis=0)
        # Once the basis spans every distinct point, that leaves only rounding of the rounding.
        exists = square > (1e3 * eps**2) ** 2
        gain = jnp.where(exists, lax.rsqrt(jnp.where(exists, square, 1)), 0)
        resolved = ~exists | (square > (300 * eps) ** 2)
        state = (basis.at[k + 1].set(gain * after), q, gain * after, gain * square)
        return state, (alpha, beta, gain, resolved)

    one = live.astype(t.dtype)
    basis = jnp.zeros((degree + 1, *t.shape)).at[0].set(one)
    start = (basis, 0 * one, one, jnp.zeros_like(centre))
    (basis, *_), (alpha, beta, gain, resolved) = lax.scan(advance, start, jnp.arange(degree))

    level = jnp.sum(share * y, axis=0)
    weighted = share * (y - level)
    coef = dot(basis, weighted) if y.ndim == 1 else jnp.sum(basis * weighted, axis=1)
    resolved = jnp.concatenate([jnp.ones_like(centre, bool)[None], resolved])
    recurrence = Recurrence(centre, radius, alpha, beta, gain)
    return PolynomialFit(recurrence, coef.at[0].add(level), resolved)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def solve(degree: int, x: Array, y: Array, weight: Array) -> PolynomialFit:
    """Fit finite points, some of which have positive weight."""
    fit = functools.partial(_fit, degree)
    solver = custom_vmap(fit)

    @solver.def_vmap
    def fit_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        if batched == [False, True, False]:  # one basis, and one matrix product
            each = PolynomialFit(None, 0, None)  # type: ignore[arg-type]
            fits = jax.vmap(fit, vmap_axes(batched), each)(*arrays)
            flags = jax.tree.map(lambda _: False, fits)
            return fits, PolynomialFit(flags.recurrence, True, False)  # type: ignore[arg-type]

        def fit_block(block: list[Array]) -> PolynomialFit:
            # With replicates last, every sum over points runs down whole vectors of them.
            columns = jnp.broadcast_arrays(*(jnp.atleast_2d(array).T for array in block))
            return jax.tree.map(jnp.transpose, fit(*columns))

        most = _CELLS_PER_BLOCK // (len(x) * (degree + 1))
        fits = map_batched(fit_block, list(arrays), batched, most)
        return fits, jax.tree.map(lambda _: True, fits)

    return solver(x, y, weight)


@solve.defjvp
def _solve_jvp(degree: int, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_fit, degree), primals, tangents)
