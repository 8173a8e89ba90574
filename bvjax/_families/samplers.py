"""Exact samplers that work on whole arrays, in either precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._families.rejection import reject
from bvjax._kernels.batching import do_while, in_any_replicate, in_turn_on_cpu
from bvjax._kernels.bits import Stream, integers
from bvjax._kernels.special import half_power_deviance, horner, log_ratio
from bvjax._kernels.sums import dot, once
from bvjax._kernels.tangents import without_derivative

# Counts with a smaller mean are drawn by inversion, and the rest by rejection.
_INVERSION_LIMIT = 16.0
_TERMS_PER_PASS = 12


_discrete = functools.partial(
    without_derivative,
    message="Counts are discrete, so a draw has no gradient in the truth, dispersion or weights. "
    "Differentiate a learner's settings instead, or simulate a continuous family.",
)


@_discrete
def poisson(stream: Stream, mean: Array) -> Array:
    """Poisson counts. `jax.random.poisson` works in float32, and is too wide at large means."""
    large = mean > _INVERSION_LIMIT
    low = jnp.where(large, 0, mean)
    few = _invert(stream.fork(0), low, jnp.exp(-low), lambda k: low * (1 / k))

    def propose(stream: Stream, mean: Array) -> tuple[Array, Array]:
        # Hörmann's PTRS (1993).
        b = 0.931 + 2.53 * jnp.sqrt(mean)
        k, height = _transformed_uniform(stream, -0.059 + 0.02483 * b, b, mean, 0.43)
        height *= 1.1239 + 1.1328 / (b - 3.4)
        return k, (k >= 0) & (height <= jnp.exp(_poisson_log_mass(k, mean)))

    return reject(stream.fork(1), propose, (mean,), few, large)


@_discrete
def binomial(stream: Stream, trials: Array, chance: Array) -> Array:
    p = jnp.minimum(chance, 1 - chance)
    large = trials * p > _INVERSION_LIMIT
    n = jnp.where(large, 0, trials)
    few = _invert(
        stream.fork(0), n * p, jnp.exp(n * jnp.log1p(-p)), lambda k: (n + 1 - k) * p / (1 - p) / k
    )

    def propose(stream: Stream, trials: Array, p: Array) -> tuple[Array, Array]:
        def log_mass(k: Array) -> Array:  # up to a constant
            return _poisson_log_mass(k, mean) + _poisson_log_mass(trials - k, trials - mean)

        # Hörmann's BTRS (1993).
        mean = trials * p
        spread = jnp.sqrt(mean * (1 - p))
        b = 1.15 + 2.53 * spread
        k, height = _transformed_uniform(stream, -0.0873 + 0.0248 * b + 0.01 * p, b, mean, 0.5)
        height *= (2.83 + 5.1 / b) * spread
        relative_mass = jnp.exp(log_mass(k) - log_mass(jnp.floor(mean + p)))
        return k, (k >= 0) & (k <= trials) & (height <= relative_mass)

    count = reject(stream.fork(1), propose, (trials, p), few, large)
    return jnp.where(chance > 0.5, trials - count, count)


def multinomial(key: Array, cells: Array | int, size: int) -> Array:
    """How often each of `cells` is hit by as many uniform draws, padded with zeros to `size`.

    Independent Poisson counts are multinomial given their sum, and need no scatter. So they are
    drawn to fall seven standard deviations short, and only the shortfall is drawn one by one.
    """
    rate = jnp.maximum(1 - 7 * lax.rsqrt(jnp.asarray(cells, float)), 0)
    counts = np.arange(1.0, 14)
    masses = jnp.exp(-rate) * rate**counts / np.cumprod(counts)
    thresholds = jnp.round(dot(masses, np.tri(len(counts))) * 2.0**32).astype(jnp.uint32)
    most_short = min(size, math.ceil(15 * math.sqrt(size)))

    def draw(key: Array, cells: Array, thresholds: Array) -> Array:
        low, high = (
            sum((bits < threshold).astype(jnp.uint16) for threshold in thresholds)
            for bits in Stream.of(key).bits(-(-size // 2))
        )
        count = lax.bitcast_convert_type(low | high << 8, jnp.uint8).ravel()[:size]
        count = jnp.where(lax.iota("int32", size) < cells, count, 0)
        picks = integers(key, most_short, cells)
        wanted = jnp.arange(most_short) < cells - count.sum(dtype=jnp.int32)
        # The chance that a count reaches 256 is below 1e-500.
        return count.at[picks].add(wanted.astype(jnp.uint8))

    fills_cache = size > 2**13
    return (in_turn_on_cpu(draw) if fills_cache else draw)(key, jnp.int32(cells), thresholds)


def normal(stream: Stream, like: Array) -> Array:
    """Standard normals for a vector of even length, by Box and Muller.

    XLA does not vectorize the inverse error function that `jax.random.normal` uses.
    """
    return jnp.concatenate(_normal_pair(*jnp.split(stream.uniform(like), 2)))


def _normal_pair(u: Array, v: Array) -> tuple[Array, Array]:
    radius, half_angle = jnp.sqrt(-2 * jnp.log(u)), math.pi * (v - 0.5)
    terms = [
        (-1) ** (k // 2) / math.factorial(k) for k in range(jnp.finfo(v.dtype).nmant // 4 + 11)
    ]
    cos, sin = horner(terms[::2], half_angle**2), half_angle * horner(terms[1::2], half_angle**2)
    return radius * 2 * sin * cos, radius * (cos - sin) * (cos + sin)


@jax.custom_jvp
def gamma(stream: Stream, shape: Array) -> Array:
    """Unit-scale Gamma draws by Marsaglia and Tsang (2000), never as small as 0."""
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(stream: Stream, d: Array) -> tuple[Array, Array]:
        z = once(_normal_pair(stream.fork(0).uniform(d), stream.fork(2).uniform(d))[0])
        v = (1 + z * lax.rsqrt(9 * d)) ** 3
        log_chance = z * z / 2 - d * half_power_deviance(jnp.ones_like(v), v, 1)
        return d * v, (v > 0) & (stream.fork(1).uniform(d) < jnp.exp(log_chance))

    draws = reject(stream.fork(1), propose, (d,), d + 1 / 3, (shape > 0) & (shape < jnp.inf))
    boost = jnp.where(shape < 1, jnp.exp(jnp.log(stream.fork(0).uniform(d)) / shape), 1)
    return jnp.maximum(draws * boost, jnp.finfo(d.dtype).tiny)


@gamma.defjvp
def _gamma_jvp(primals: tuple[Stream, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    draws = gamma(*primals)
    return draws, lax.random_gamma_grad(primals[1], draws) * tangents[1]


def inverse_gaussian(stream: Stream, variance: Array) -> Array:
    """Draws with mean 1, by Michael, Schucany and Haas (1976)."""
    half = variance * normal(stream.fork(0), variance) ** 2 / 2
    # The two roots are reciprocals, and only the larger is free of cancellation.
    root = 1 + half + jnp.sqrt(half) * jnp.sqrt(half + 2)
    return jnp.where(stream.fork(1).uniform(root) * (1 + root) < 1, root, 1 / root)


def _invert(
    stream: Stream, mean: Array, mass_at_zero: Array, ratio: Callable[[Array], Array]
) -> Array:
    """Walk up the distribution function, where P(k) = P(k − 1)·ratio(k).

    What rounding leaves over goes to the mode, never to the tail. A mode of 0 takes all its mass
    that way, which leaves the rare counts at the finely resolved end of the uniform.
    """

    def add_terms(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # One array, since XLA makes a kernel for each: what is left of the uniform, or −count.
        first, mass, before = state
        left, count = before, first + 1
        for term in range(1, _TERMS_PER_PASS + 1):
            mass *= ratio(first + term)
            left -= mass
            count += left > 0
        is_beyond_tail = (ratio(first + _TERMS_PER_PASS + 1) <= 0.5) & (left > mass)
        after = jnp.where(left > 0, jnp.where(is_beyond_tail, -jnp.floor(mean), left), -count)
        return first + _TERMS_PER_PASS, mass, jnp.where(before > 0, after, before)

    left = jnp.maximum(stream.uniform(mean) - jnp.where(mean < 1, 0, mass_at_zero), 0)
    start = jnp.zeros((), mean.dtype), mass_at_zero, left
    return jnp.abs(do_while(lambda s: in_any_replicate(s[2] > 0), add_terms, start)[2])


def _transformed_uniform(
    stream: Stream, a: Array, b: Array, mean: Array, shift: float
) -> tuple[Array, Array]:
    """A count from Hörmann's hat function, and a uniform height under the hat there."""
    u, v = stream.fork(0).uniform(mean), stream.fork(1).uniform(mean)
    margin = jnp.minimum(u, 1 - u)
    whole = jnp.floor(mean)  # added last, so that a large mean does not round the fraction
    k = whole + jnp.floor((2 * a / margin + b) * (u - 0.5) + (mean - whole) + shift)
    return k, v / (a / margin**2 + b)


def _poisson_log_mass(k: Array, mean: Array) -> Array:
    """log P(k) in saddle-point form, which does not cancel at large means."""
    n = jnp.maximum(k, 1)
    series = horner([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], 1 / n**2) / n
    stirling = series + log_ratio(2 * math.pi * n, jnp.ones_like(n)) / 2
    for small in range(1, 8):
        exact = math.lgamma(small + 1) - small * math.log(small) + small
        stirling = jnp.where(k == small, exact, stirling)
    return -half_power_deviance(k, mean, 1) - jnp.where(k == 0, 0, stirling)
