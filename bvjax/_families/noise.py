"""The expected deviance of an outcome from its own mean.

Where 1 / v(y) = ∫ ρ(t) exp(−ty) dt, that is 2 ∫ ρ(t) / t² · (E exp(−tY) − exp(−tμ)) dt. Laplace
transforms have closed forms where densities have none, so one quadrature serves the Poisson,
Tweedie, binomial and negative binomial at every mean. Arguments are vectors, and `scale` is
dispersion / weight.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma

from bvjax._kernels.special import exp_excess, horner, power
from bvjax._kernels.sums import dot

# Trapezoids in x = log(tμ): evenly spaced from −24 to 20, with doubly exponential tails.
_STEP = 0.4
_EVEN = np.arange(-28, 34, _STEP)
_NODES = _EVEN + np.exp(_EVEN - 20) - np.exp(-24 - _EVEN)
_WEIGHTS = _STEP * (1 + np.exp(_EVEN - 20) + np.exp(-24 - _EVEN))
_LARGEST_EXPONENT = 45.0


def gamma(scale: Array) -> Array:
    """2(log k − ψ(k)) at shape k = 1 / scale, by its series where the two cancel."""
    small = jnp.minimum(scale, 0.1)
    series = horner([1 / 6, -1 / 60, 1 / 126, -1 / 120, 1 / 66, -691 / 16380], small**2)
    direct = -2 * (jnp.log(scale) + digamma(1 / scale))
    return jnp.where(scale < 0.1, small + small**2 * series, direct)


def poisson(mu: Array, scale: Array) -> Array:
    count = mu / scale

    def integrand(x: Array) -> Array:
        tau = _exp(x) / count
        return _gap(count * jnp.expm1(-tau), count * exp_excess(-tau)) * jnp.exp(-x)

    def sum_over_counts() -> Array:  # E[N log N] term by term, for the usual rare claims
        terms = [math.log(k) / math.factorial(k - 1) for k in range(1, 32)]
        return 2 * (jnp.exp(-count) * horner(terms, count) - jnp.log(count))

    return mu * lax.cond((count < 4).all(), sum_over_counts, lambda: _integrate(integrand, count))


def tweedie(mu: Array, scale: Array, p: float) -> Array:
    claims, shape = power(mu, 2 - p) / (scale * (2 - p)), (2 - p) / (p - 1)
    log_total_shape = jnp.log(claims * shape)

    def integrand(x: Array) -> Array:
        s = jax.nn.softplus(x - log_total_shape)
        excess = shape * exp_excess(jnp.minimum(s, _LARGEST_EXPONENT)) + exp_excess(-shape * s)
        return _gap(claims * jnp.expm1(-shape * s), claims * excess) * jnp.exp((p - 2) * x)

    return power(mu, 2 - p) / math.gamma(p) * _integrate(integrand, claims)


def binomial(mu: Array, scale: Array) -> Array:
    """1 / v = 1 / y + 1 / (1 − y), so it has a part from each class."""
    chances, scales = jnp.concatenate([mu, 1 - mu]), jnp.tile(scale, 2)
    logs = jnp.concatenate([jnp.log(mu), jnp.log1p(-mu)])
    return of_one_class(chances, scales, logs).reshape(2, -1).sum(axis=0)


def of_one_class(chance: Array, scale: Array, log_chance: Array) -> Array:
    """E 2·y·log(y / chance), for that class's share y of 1 / scale trials."""

    def integrand(x: Array) -> Array:
        return _count_gap(x, chance / scale, -1 / scale) * jnp.exp(-x)

    return chance * lax.cond(
        (scale == 1).all(), lambda: -2 * log_chance, lambda: _integrate(integrand, chance / scale)
    )


def negative_binomial(mu: Array, scale: Array, theta: float) -> Array:
    def integrand(x: Array) -> Array:
        rho = -jnp.expm1(-theta / mu * _exp(x))
        return _count_gap(x, mu / scale, theta / scale) * rho * jnp.exp(-x)

    return mu * _integrate(integrand, mu / scale)


def _count_gap(x: Array, mean: Array, size: Array) -> Array:
    """The gap of a negative binomial count. A binomial one has minus its trials as `size`."""
    tau = _exp(x) / mean
    floor = jnp.finfo(tau.dtype).epsneg - 1
    s = jnp.log1p(jnp.maximum(-mean / size * jnp.expm1(-tau), floor))
    return _gap(-size * s, mean * exp_excess(-tau) + size * exp_excess(s))


def _gap(log_transform: Array, excess: Array) -> Array:
    """E exp(−tY) − exp(−tμ), from the logarithm of the first and the difference of logarithms."""
    return -jnp.exp(log_transform) * jnp.expm1(-excess)


def _exp(x: Array) -> Array:
    return jnp.exp(jnp.minimum(x, _LARGEST_EXPONENT))


def _integrate(integrand: Callable[[Array], Array], like: Array) -> Array:
    nodes, weights = (jnp.asarray(values, like.dtype) for values in (_NODES, _WEIGHTS))
    return 2 * dot(weights, jax.vmap(integrand)(nodes))
