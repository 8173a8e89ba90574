"""Looking up and summing by code. One place past a factor's last effect stands for 0."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Float, Int, PyTree

from bvjax._base.arrays import aligned
from bvjax._kernels.backend import is_cpu
from bvjax._kernels.blocks import Block, even_size, stored, vmap_axes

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
    vectors: Float[Array, "n values"],
    codes: Int[Array, "p n"],
    shift: Array,
    size: int,
    used: Array,
) -> Float[Array, "p size values"]:
    """`vectors` summed by each row of `codes` + `shift`, which must lie below `size`.

    All but the first `used` vectors must be 0.
    """
    numbers, length = jnp.arange(len(codes), dtype=jnp.int32), len(vectors)
    zeros = jnp.zeros((len(codes) * size, vectors.shape[1]), vectors.dtype)
    # In float32 one long run of additions can be off by a percent, so each block starts from 0.
    is_narrow = vectors.dtype == jnp.float32
    rows = even_size(length, max(_ROWS_PER_BLOCK, 2 * size * is_narrow), multiple=32)

    def with_block(sums: Array, first: Array) -> Array:
        block = Block.at(first, rows, length)
        own = stored(block.of(vectors, axis=0) * block.fresh[:, None])

        def added(sums: Array, number: Array) -> Array:
            places = block.of(codes)[number] + jnp.add(
                *aligned(block.of(shift), number[..., None] * size)
            )
            return sums.at[places].add(own, mode="promise_in_bounds", wrap_negative_indices=False)

        if not is_cpu():
            return added(sums, numbers)
        return lax.scan(lambda sums, number: (added(sums, number), None), sums, numbers)[0]

    def advance(turn: Array, sums: Array) -> Array:
        return sums + with_block(zeros, turn * rows) if is_narrow else with_block(sums, turn * rows)

    if is_cpu():
        sums = lax.fori_loop(0, -(-used // rows), advance, zeros)
    else:
        sums = jax.vmap(with_block, (None, 0))(zeros, jnp.arange(0, length, rows)).sum(axis=0)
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
