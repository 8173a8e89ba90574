"""Sorting, in the form that XLA's CPU back end does fastest: integers, with nothing beside them."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from bvjax._core.backend import is_cpu


def argsort(values: Float[Array, " n"]) -> Int[Array, " n"]:
    """The order of finite `values`."""
    size, info = len(values), jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    values = lax.stop_gradient(values)
    if size**2 > info.max or not is_cpu():
        return jnp.argsort(values).astype(jnp.int32)
    bits = lax.bitcast_convert_type(values, info.dtype)
    keys = jnp.where(bits < 0, bits ^ info.max, bits)  # ordered as the floats are
    ranks = jnp.searchsorted(lax.sort(keys, is_stable=False), keys).astype(info.dtype)
    labelled = ranks * size + jnp.arange(size, dtype=info.dtype)
    return (lax.sort(labelled, is_stable=False) % size).astype(jnp.int32)
