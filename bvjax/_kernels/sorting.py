"""Sorting, in the form that XLA's CPU back end does fastest: integers, with nothing beside them."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from bvjax._kernels.backend import is_cpu
from bvjax._kernels.batching import in_any_replicate


def argsort(values: Float[Array, " n"]) -> Int[Array, " n"]:
    """The order of finite `values`."""
    size, info = len(values), jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    values = lax.stop_gradient(values)
    if size**2 > info.max or not is_cpu():
        return jnp.argsort(values).astype(jnp.int32)
    bits = lax.bitcast_convert_type(values, info.dtype)
    keys = jnp.where(bits < 0, bits ^ info.max, bits)  # ordered as the floats are
    rows, room = jnp.arange(size, dtype=info.dtype), (1 << size.bit_length()) - 1

    def by_ranks() -> Array:
        ranks = jnp.searchsorted(lax.sort(keys, is_stable=False), keys).astype(info.dtype)
        return lax.sort(ranks * size + rows, is_stable=False) % size

    if info.bits < 64:
        return by_ranks()
    # The last bits of a float64 seldom decide, so the row's number can ride in their place.
    order = lax.sort(keys & ~room | rows, is_stable=False) & room
    is_wrong = in_any_replicate(jnp.diff(values[order]) < 0)
    return lax.cond(is_wrong, by_ranks, lambda: order).astype(jnp.int32)
