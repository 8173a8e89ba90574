"""Elementary functions that keep their relative accuracy where the textbook forms cancel."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._base.namespace import is_numpy, xp


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """c₀ + c₁x + c₂x² + …, unrolled so that it fuses with its neighbours."""
    total = xp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def log_ratio(a: Array, b: Array) -> Array:
    """log(a / b) for b > 0, accurate for a near b, and finite where a / b would overflow."""
    if not is_numpy((a, b)):
        return _log_ratio(a, b)
    size = xp.log1p(abs(a - b) / xp.minimum(a, b))
    return xp.where((a > 0) & (size < np.inf), xp.copysign(size, a - b), xp.log(a) - xp.log(b))


@jax.custom_jvp
@jax.jit
def _log_ratio(a: Array, b: Array) -> Array:
    """With one division and no logarithm."""
    a, b = jnp.broadcast_arrays(a, b)
    info = jnp.finfo(a.dtype)
    bits_a, bits_b = (lax.bitcast_convert_type(v, f"int{info.bits}") for v in (a, b))
    # A float's bits are nearly its log₂: scale b by the power of two that brings it nearest to a.
    octaves = (bits_a - bits_b + (1 << info.nmant - 1)) >> info.nmant
    # In two steps, since the whole power may overflow.
    scaled = b * _power_of_two(octaves >> 1, a) * _power_of_two(octaves - (octaves >> 1), a)
    s = (a - scaled) / (a + scaled)  # |s| ≤ 0.2, and log(a / scaled) = 2 atanh(s)
    series = [2 / (2 * k + 1) for k in range(info.nmant // 5 + 1)]
    usual = octaves.astype(jnp.int32).astype(a.dtype) * math.log(2) + s * horner(series, s * s)
    extreme = jnp.where(a >= 0, jnp.where(a > b, jnp.inf, -jnp.inf), jnp.nan)
    return jnp.where((a > 0) & (b > 0) & (a + b < jnp.inf), usual, extreme + 0 * b)


def _power_of_two(exponent: Array, like: Array) -> Array:
    info = jnp.finfo(like.dtype)
    return lax.bitcast_convert_type((exponent + info.maxexp - 1) << info.nmant, like.dtype)


@_log_ratio.defjvp
def _log_ratio_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    return log_ratio(a, b), da / a - db / b


def power(x: Array, exponent: float) -> Array:
    """x to a static exponent, without the cost of a general `pow`."""
    if exponent == int(exponent):
        return x ** int(exponent)
    return xp.exp(exponent * xp.log(x))


def box_cox(t: Array, exponent: float) -> Array:
    """(exp(exponent·t) − 1) / exponent, and its limit t."""
    return xp.expm1(exponent * t) / exponent if exponent else t


def with_series_near_zero(t: Array, direct: Array, exponent: float, scale: Array | float) -> Array:
    """scale·(box_cox(t, exponent + 1) − box_cox(t, exponent)), given its `direct` value.

    The two terms agree to first order, so a series takes over near t = 0.
    """
    near = xp.abs(t) < 0.25
    t = xp.where(near, t, 0)
    orders = range(2, 14 if t.dtype == np.float64 else 8)
    series = [((exponent + 1) ** (k - 1) - exponent ** (k - 1)) / math.factorial(k) for k in orders]
    return xp.where(near, scale * t * t * horner(series, t), direct)


def exp_excess(t: Array) -> Array:
    """exp(t) − 1 − t."""
    return with_series_near_zero(t, xp.exp(t) - 1 - t, 0.0, 1.0)


def log_factorial_excess(n: Array) -> Array:
    """log n! − (n·log n − n), by Stirling's series where the two cancel."""
    small, large = jnp.where((n > 0) & (n < 10), n, 1), jnp.maximum(n, 10)
    series = horner([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], large**-2) / large
    direct = jnp.where(n > 0, lax.lgamma(small + 1) - small * jnp.log(small) + small, 0)
    return jnp.where(n < 10, direct, jnp.log(2 * math.pi * large) / 2 + series)


def half_power_deviance(y: Array, mu: Array, p: float) -> Array:
    """∫ from μ to y of (y − t) / tᵖ dt, for 1 ≤ p ≤ 2."""
    is_zero = y == 0
    y = xp.where(is_zero, 1, y)  # keeps NaN out of the gradient of the branch not taken
    t = log_ratio(mu, y)
    scale = power(y, 2 - p)
    if p == 1:
        direct = mu - y - y * t
    elif p == 2:
        direct = t - 1 + y / mu
    else:
        direct = scale * (box_cox(t, 2 - p) - box_cox(t, 1 - p))
    at_zero = power(mu, 2 - p) / (2 - p) if p < 2 else np.inf
    return xp.where(is_zero, at_zero, with_series_near_zero(t, direct, 1 - p, scale))
