"""The sizes of outcomes and weights whose weighted squares neither overflow nor underflow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import Numbers, float_type, is_traced, to_host
from bvjax._base.namespace import xp

_DIGITS = {np.dtype(np.float32): 12, np.dtype(np.float64): 96}


def is_in_range(y: Numbers, weight: Numbers) -> Any:
    """Whether the largest outcome and weight, and weight × outcome², can be summed and squared."""
    y, weight = to_host((y, weight))
    y = abs(y) if y.ndim <= weight.ndim or not weight.ndim else xp.max(abs(y), axis=-1)
    is_counted = (weight > 0) & (y < np.inf)
    sizes = (xp.max(xp.where(is_counted, own, 0), initial=0) for own in (y, weight))
    of_y, of_weight = (xp.log10(xp.where(size > 0, size, 1)) for size in sizes)
    digits = _DIGITS[float_type()]
    is_mild = (abs(of_y) <= digits) & (abs(of_weight) <= digits)
    of_square = 2 * of_y + of_weight
    return is_mild & (of_square >= -2 * digits) & (of_square <= 2 * digits + 4)


def require_in_range(y: Numbers, weight: Numbers, name: str) -> None:
    if not is_traced((y, weight)) and not is_in_range(y, weight):
        digits = _DIGITS[float_type()]
        raise ValueError(
            f"In {float_type()}, the largest {name} and weight must each lie between 1e-{digits} "
            f"and 1e{digits}, and weight × its square between 1e-{2 * digits} and "
            f"1e{2 * digits + 4}. Change their units, or turn on jax_enable_x64."
        )


def marked_if_out_of_range(y: Array, weight: Numbers) -> tuple[Array, Array]:
    """With NaN in whichever is traced, which makes a fit INVALID."""
    if not is_traced((y, weight)) or float_type() == np.float64:
        return y, weight
    factor = jnp.where(is_in_range(*jax.lax.stop_gradient((y, weight))), 1, jnp.nan)
    return (y, weight * factor) if is_traced(weight) else (y * factor, weight)
