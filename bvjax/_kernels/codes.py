"""Looking up factors' effects by their codes. One place past the last effect stands for 0."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import PyTree

from bvjax._kernels.backend import is_cpu
from bvjax._kernels.blocks import stored, vmap_axes


def sum_of_effects(effects: Sequence[Array], codes: Sequence[Array]) -> Array | int:
    """What the factors add to each row, given each one's effects along the last axis."""
    if not codes:
        return 0
    return (_on_cpu if is_cpu() else _plainly)(list(effects), list(codes))


def look_up(tables: Sequence[Array], codes: Sequence[Array]) -> Array:
    """The sum of each table's rows at its codes. `with_zero` makes a table of effects."""
    pairs = zip(tables, codes, strict=True)
    return sum(jnp.take(table, code, axis=0, mode="clip") for table, code in pairs)  # type: ignore[return-value]


def with_zero(effects: Array) -> Array:
    return stored(jnp.pad(effects, [(0, 1)] + [(0, 0)] * (effects.ndim - 1)))


def _plainly(effects: list[Array], codes: list[Array]) -> Array:
    return look_up([with_zero(own.T) for own in effects], stored(codes)).T


@custom_vmap
def _by_vectors(effects: list[Array], codes: list[Array]) -> Array:
    return stored(_plainly(effects, codes))


@_by_vectors.def_vmap
def _for_a_batch(size: int, batched: PyTree, effects: list[Array], codes: list[Array]) -> PyTree:
    """With the batch last in memory, a row reads whole vectors, which is four times as fast."""
    if any(batched[1]) or not all(batched[0]):
        return jax.vmap(_plainly, vmap_axes(batched))(effects, codes), True
    return _by_vectors(effects, codes), True


# A batching rule has no transpose, so derivatives take the plain form.
_on_cpu = jax.custom_jvp(_by_vectors)
_on_cpu.defjvp(lambda primals, changes: (_on_cpu(*primals), _plainly(changes[0], primals[1])))
