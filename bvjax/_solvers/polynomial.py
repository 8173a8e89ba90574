"""Polynomial least squares, in polynomials that are orthonormal on the training points.

One run of their three-term recurrence gives the fit of every degree up to the last.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float, PyTree

from bvjax._base.arrays import REAL, aligned
from bvjax._base.pytree import Pytree, evolve
from bvjax._kernels.backend import batch_size, block_size
from bvjax._kernels.batching import flags, map_batched
from bvjax._kernels.sums import dot, once, total, weighted_mean
from bvjax._kernels.tangents import change_in, moving

_FLOATS_IN_CACHE, _FLOATS_IN_BASIS = 2**13, 2**18
_MOST_SLIP = 0.02  # of a fitted value, in standard deviations of y
_VECTOR = 16  # the fewest replicates in a block

_Pair = tuple[Array, Array]


class Recurrence(Pytree):
    """q₀ = 1 and qₖ₊₁ = gainₖ·((t − alphaₖ)·qₖ − betaₖ·qₖ₋₁), where t = (x − centre) / radius.

    The gain is 0 from the degree at which the distinct points run out.
    """

    centre: Float[Array, ""]
    radius: Float[Array, ""]
    alpha: Float[Array, " degree"]
    beta: Float[Array, " degree"]
    gain: Float[Array, " degree"]

    def partial_sums(self, coef: Float[Array, " degree+1"], x: Array) -> list[Array]:
        """Σ coefₖ·qₖ(x) up to each degree, from 0."""
        t = (x - self.centre) / self.radius
        pair, sums = (jnp.zeros_like(t), jnp.ones_like(t)), [jnp.full_like(t, coef[0])]
        for k, terms in enumerate(zip(self.alpha, self.beta, self.gain, strict=True), 1):
            pair = _next(pair, t * pair[1], *terms)
            sums.append(sums[-1] + coef[k] * pair[1])
            if k % 5 == 0 and k + 1 < len(self.alpha):  # or each sum would start from q₀ again
                pair, sums[-1] = jax.tree.map(once, (pair, sums[-1]))
        return sums

    def values(self, x: Array) -> Float[Array, "degree n"]:
        """q₁(x), q₂(x), …"""
        t = (x - self.centre) / self.radius
        return self._sequence(lambda q: t * q, jnp.ones_like(t))

    def steepest(self, t: Array, live: Array) -> Array:
        """The largest |dqₖ/dt| over the `live` rows of `t`, for each degree from 1."""

        def values(t: Array) -> Array:
            return self._sequence(lambda q: t * q, jnp.ones_like(t))

        slopes = jax.jvp(values, (t,), (jnp.ones_like(t),))[1]
        return jnp.where(live[None], jnp.abs(slopes), 0).max(axis=1)

    def monomials(self, origin: float) -> Float[Array, "degree+1 degree+1"]:
        """Row k holds the coefficients of 1, x, x², … in qₖ(x − origin)."""

        def times_t(q: Array) -> Array:
            return (jnp.roll(q, 1) - (self.centre + origin) * q) / self.radius

        one = jnp.eye(1, len(self.alpha) + 1)
        return jnp.concatenate([one, self._sequence(times_t, one[0])])

    def _sequence(self, times_t: Callable[[Array], Array], one: Array) -> Array:
        """q₁, q₂, …, as values or as coefficients, whichever `times_t` acts on."""

        def advance(pair: _Pair, terms: tuple[Array, ...]) -> tuple[_Pair, Array]:
            pair = _next(pair, times_t(pair[1]), *terms)
            return pair, pair[1]

        return lax.scan(advance, (0 * one, one), (self.alpha, self.beta, self.gain))[1]


def _next(pair: _Pair, times_t: Array, *terms: Array) -> _Pair:
    """From qₖ₋₁ and qₖ, and t·qₖ, to qₖ and qₖ₊₁."""
    before, q, alpha, beta, gain = aligned(*pair, *terms)
    return q, gain * (times_t - alpha * q - beta * before)


class PolynomialFit(Pytree):
    recurrence: Recurrence
    coef: Float[Array, " degree+1"]
    squared_error: Float[Array, " degree+1"]  # the mean on the training points, at each degree
    resolved: Bool[Array, " degree+1"]  # whether this precision can tell qₖ from those before


def fit_along_rows(
    degree: int, x: Array, y: Array, weight: Array, careful: bool = True, absent: bool = False
) -> PolynomialFit:
    """Fit along the first axis. Any further axis runs over replicates.

    The recurrence alone loses orthogonality at high degrees and at outlying points. A `careful`
    fit restores it at each step; the other costs a quarter, and counts such a loss as unresolved.
    With `absent`, rows of weight 0 go through it too, for the derivative in their weights.
    """
    x, weight = jnp.broadcast_arrays(x, weight)
    live, eps = weight > 0, jnp.finfo(x.dtype).eps
    share = weight / total(weight)[None]
    centre = lax.stop_gradient(total(share * x))
    radius = lax.stop_gradient(jnp.max(jnp.where(live, jnp.abs(x - centre[None]), 0), axis=0))
    radius = jnp.where(radius > 0, radius, 1)
    t = (x - centre[None]) / radius[None]
    if absent:
        y = jnp.where(live | REAL.holds_without_overflow(y), y, 0)
        live |= REAL.holds_without_overflow(jnp.maximum(4 * jnp.abs(t), 1) ** degree)
    t = jnp.where(live, t, 0)

    weights = once(jnp.stack([share, share * t], axis=1))

    def advance(state: PyTree, k: Array) -> tuple[PyTree, PyTree]:
        basis, before, q, alpha, beta, residual = state
        after = _next((before, q), t * q, alpha, beta, jnp.ones(()))[1]
        if careful:
            overlap = jax.vmap(lambda own: total(own * (share * after)))(basis)
            after -= sum(each[None] * own for each, own in zip(overlap, basis, strict=True))
        after = once(after)
        square, moment = total(weights * (after * after)[:, None])
        # With more degrees than distinct points, reorthogonalization leaves a norm of order eps².
        exists = square > (1e3 * eps**2) ** 2
        gain = jnp.where(exists, lax.rsqrt(jnp.where(exists, square, 1)), 0)
        coef, after = gain * total(share * after * residual), after * gain[None]
        basis = basis.at[k + 1].set(after) if careful else None
        residual = once(residual - coef[None] * after)
        return (basis, q, after, gain**2 * moment, gain * square, residual), (
            alpha,
            beta,
            gain,
            coef,
        )

    one, level, zero = live.astype(t.dtype), weighted_mean(y, share), jnp.zeros_like(centre)
    basis = jnp.zeros((degree + 1, *t.shape)).at[0].set(one) if careful else None
    start = (basis, 0 * one, one, total(share * t), zero, jnp.where(live, y - level[None], 0))
    (_, before, q, _, _, residual), (alpha, beta, gain, coef) = lax.scan(
        advance, start, jnp.arange(degree)
    )
    recurrence, resolved = Recurrence(centre, radius, alpha, beta, gain), gain < 1 / (300 * eps)
    unexplained = jnp.concatenate([coef**2, total(share * residual**2)[None]])
    squared_error = dot(jnp.triu(jnp.ones((degree + 1, degree + 1))), unexplained)
    if careful:
        # Near an outlying point the fit can be so steep that the rounding of t moves it.
        slip = eps * dot(jnp.tri(degree), jnp.abs(coef) * recurrence.steepest(t, live))
        resolved &= slip <= _MOST_SLIP * jnp.sqrt(squared_error[:1])
    else:
        # Lost orthogonality only grows, and shows against the constant.
        drift = jnp.abs(total(share * q)) + jnp.abs(total(share * before)) * (degree > 1)
        resolved &= (gain > 0) & (drift[None] < max(eps**0.75, 256 * eps))
    return PolynomialFit(
        recurrence,
        jnp.concatenate([level[None], coef]),
        squared_error,
        jnp.concatenate([jnp.ones_like(level, bool)[None], resolved]),
    )


def _fit_batch(
    degree: int, is_careful: bool, size: int, batched: list[bool], *arrays: Array
) -> tuple[PyTree, PyTree]:
    shares_points = batched == [False, True, False]

    def fit_block(block: list[Array]) -> PolynomialFit:
        # With replicates last, every sum over points runs down whole vectors of them.
        x, y, weight = (jnp.atleast_2d(array).T for array in block)
        fit = functools.partial(fit_along_rows, degree, x, y, weight)
        if shares_points:
            fits = fit()
        else:
            fits = quick = fit(careful=False)
            if is_careful:
                fits = lax.cond(quick.resolved.all(), lambda: quick, fit)
        count = fits.coef.shape[-1]
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf.T, (count, *leaf.T.shape[1:])), fits)

    if not shares_points:
        floats = batch_size(on_cpu=_FLOATS_IN_CACHE) or block_size(_FLOATS_IN_BASIS) // (degree + 1)
        most = max(floats // arrays[0].shape[-1], _VECTOR)
        fits = map_batched(fit_block, list(arrays), batched, most)
        return fits, flags(fits, True)
    fits = fit_block(list(arrays))
    recurrence = jax.tree.map(lambda leaf: leaf[0], fits.recurrence)
    each = evolve(flags(fits, True), recurrence=flags(recurrence, False))
    return evolve(fits, recurrence=recurrence), each


@functools.partial(jax.custom_jvp, nondiff_argnums=[0, 1])
def solve(degree: int, is_careful: bool, x: Array, y: Array, weight: Array) -> PolynomialFit:
    """Fit finite points, some of which have positive weight.

    Unless it `is_careful`, a batch leaves unresolved the fits that would need reorthogonalizing.
    """
    solver = custom_vmap(lambda *arrays: fit_along_rows(degree, *arrays))
    solver.def_vmap(functools.partial(_fit_batch, degree, is_careful))
    return solver(x, y, weight)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    degree: int, is_careful: bool, primals: PyTree, changes: PyTree
) -> tuple[PyTree, PyTree]:
    fit = functools.partial(fit_along_rows, degree, absent=bool(moving(changes[2])))
    change = change_in(lambda arrays: fit(*arrays), primals, moving(changes))
    # The value must come from `solve`, so that `vmap` batches both in the same way.
    return solve(degree, is_careful, *primals), change
