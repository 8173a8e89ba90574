"""Looking up and summing by code. One place past a factor's last effect stands for 0."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Float, Int, PyTree

from bvjax._kernels.backend import is_cpu
from bvjax._kernels.blocks import stored, sum_short_blocks, vmap_axes

_ROWS_PER_BLOCK = 2**13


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


def as_vectors(values: Sequence[Array]) -> Float[Array, "n values"]:
    """Side by side. On a CPU zeros follow them, up to a power of 2, which adds as one vector."""
    spare = 2 ** (len(values) - 1).bit_length() - len(values) if is_cpu() else 0
    return jnp.stack([*values, *[jnp.zeros_like(values[0])] * spare], axis=1)


def sum_by_codes(
    vectors: Float[Array, "n values"], codes: Int[Array, "p n"], shift: Array, size: int
) -> Float[Array, "p size values"]:
    """`vectors` summed by each row of `codes` + `shift`, which must lie below `size`."""
    numbers = jnp.arange(len(codes), dtype=jnp.int32)

    def summand(block: tuple[Array, Array, Array], fresh: Array | None) -> Array:
        vectors, codes, shift = block[0].T, *block[1:]
        vectors = vectors if fresh is None else vectors * fresh[:, None]

        def added(sums: Array, number: Array) -> Array:
            places = codes[number] + (shift + number[..., None] * size)
            return sums.at[places].add(
                vectors, mode="promise_in_bounds", wrap_negative_indices=False
            )

        sums = jnp.zeros((len(codes) * size, vectors.shape[1]), vectors.dtype)
        if not is_cpu():
            return added(sums, numbers)
        return lax.scan(lambda sums, number: (added(sums, number), None), sums, numbers)[0]

    rows = vectors.T, codes, shift
    if vectors.dtype == jnp.float32:  # in which one long run of additions can be off by a percent
        sums = sum_short_blocks(summand, rows, max(_ROWS_PER_BLOCK, 2 * size), axis=-1)
    else:
        sums = summand(rows, None)
    return sums.reshape(len(codes), size, -1)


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
