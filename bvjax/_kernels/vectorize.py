"""A user's program, with the operations that XLA's CPU back end does one number at a time replaced.

Drawing a design with `jax.random.normal` would otherwise cost several times as much as fitting it.
The random bits are the same, and the functions agree to rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._kernels.backend import is_cpu
from bvjax._kernels.bits import Stream
from bvjax._kernels.blocks import in_any_replicate, once
from bvjax._kernels.special import horner, log

_PI_IN_PARTS = list(
    map(float.fromhex, ["0x1.921fb544p+1", "0x1.0b4611a6p-33", "0x1.3198a2e037073p-68"])
)
_LARGEST_ANGLE = 1e6  # below it, the products with the first two parts are exact


def vectorized(jaxpr: Any) -> Any:
    return jaxpr.replace(eqns=list(map(_replaced, jaxpr.eqns))) if is_cpu() else jaxpr


def _replaced(equation: Any) -> Any:
    if equation.primitive.name == "jit":
        inner = vectorized(equation.params["jaxpr"])
        return equation.replace(params=equation.params | {"jaxpr": inner})
    if (substitute := _substitute(equation)) is None:
        return equation
    (call,) = jax.make_jaxpr(jax.jit(substitute))(equation.invars[0].aval).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _substitute(equation: Any) -> Callable[[Array], Array] | None:
    name = equation.primitive.name
    if name != "random_bits" and name not in _FUNCTIONS:
        return None
    given, made = equation.invars[0].aval, equation.outvars[0].aval
    if name == "random_bits":
        is_usual = str(given.dtype) == "key<fry>" and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
        fits = is_usual and not given.shape and made.dtype.itemsize >= 4
        return functools.partial(_bits, made.shape, made.dtype) if fits else None
    if given.dtype != np.float64 or given.weak_type or not given.shape:
        return None
    return lambda x: once(_FUNCTIONS[name](x.ravel())).reshape(x.shape)


def _bits(shape: tuple[int, ...], dtype: np.dtype, key: Array) -> Array:
    high, low = Stream(jax.random.key_data(key), 0).bits(math.prod(shape))
    return (high ^ low if dtype == np.uint32 else high.astype(dtype) << 32 | low).reshape(shape)


def _sine(quarter_turns: int, x: Array) -> Array:
    """sin(x + quarter_turns·π/2)."""

    def by_series(x: Array) -> Array:
        turns = jnp.round(x / math.pi + quarter_turns / 2)
        for part in _PI_IN_PARTS:
            x -= (turns - quarter_turns / 2) * part
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
        sine = (1 - 2 * (turns - 2 * jnp.floor(turns / 2))) * x * horner(series, x * x)
        return sine + lax.stop_gradient(jnp.clip(sine, -1, 1) - sine)  # rounding may pass ±1

    is_large = in_any_replicate(jnp.abs(lax.stop_gradient(x)) > _LARGEST_ANGLE)
    return lax.cond(is_large, jnp.cos if quarter_turns else jnp.sin, by_series, x)


def _erf_inv(x: Array) -> Array:
    """`x` times a Chebyshev series, summed by Clenshaw's rule."""
    t = once(_stretched(log((1 - x) * (1 + x)), jnp))
    later, last, (first, *coefficients) = 0 * t, 0 * t, _erf_inv_series()
    for coefficient in reversed(coefficients):
        later, last = last, 2 * t * last + (coefficient - later)
    return x * jnp.where(jnp.abs(x) == 1, jnp.inf, t * last - later + first)


def _stretched(log_gap: Any, xp: Any) -> Any:
    """From log(1 − x²) to a variable within ±1, in which erf⁻¹(x) / x is smooth."""
    return (xp.sqrt(6 - log_gap) - 4.5) / 2.06


@functools.cache
def _erf_inv_series() -> list[float]:
    z = 5.95 * np.sin(np.linspace(1e-3, np.pi / 2, 1000)) ** 1.2
    x, gap = np.array([(math.erf(own), math.erfc(own)) for own in z]).T
    t, chebyshev = _stretched(np.log(gap * (1 + x)), np), np.polynomial.chebyshev
    rough = chebyshev.chebfit(t, z / x, 43)
    return (rough + chebyshev.chebfit(t, z / x - chebyshev.chebval(t, rough), 43)).tolist()


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "erf_inv": _erf_inv,
    "sin": functools.partial(_sine, 0),
    "cos": functools.partial(_sine, 1),
}
