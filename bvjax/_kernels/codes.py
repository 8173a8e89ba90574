"""Looking up and summing by code. One place past a factor's last effect stands for 0."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Float, Int, PyTree

from bvjax._base.arrays import aligned
from bvjax._kernels.backend import is_cpu
from bvjax._kernels.batching import vmap_axes
from bvjax._kernels.blocks import Block, even_size
from bvjax._kernels.sums import stored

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


def crossable(sizes: Sequence[int], most: int) -> tuple[tuple[int, ...], ...]:
    """Groups of codes of these sizes, each of which can be read as one code of at `most` cells."""
    groups: dict[int, list[int]] = {}
    cells = np.ones(len(sizes), int)
    for code in sorted(range(len(sizes)), key=lambda code: -sizes[code]):
        group = int(np.argmax(cells * sizes[code] <= max(most, sizes[code])))
        groups.setdefault(group, []).append(code)
        cells[group] *= sizes[code]
    return tuple(map(tuple, groups.values()))


def sum_by_codes(
    values: Sequence[Float[Array, " n"]], codes: Int[Array, "p n"], shift: Array, size: int
) -> Float[Array, "size values"]:
    """Each of the `values`, added at each row of `codes` + `shift`, which must lie below `size`."""
    length, dtype = len(values[0]), values[0].dtype
    # A CPU adds 4 or 8 numbers as one vector, which is quicker than 2 or 3 in turn.
    width = max(2 ** (len(values) - 1).bit_length(), 4) if is_cpu() else len(values)
    zeros, lane = jnp.zeros((size, width), dtype), jnp.arange(width)[None]
    # In float32 one long run of additions can be off by a percent, so each block starts from 0.
    is_narrow = dtype == jnp.float32
    rows = even_size(length, max(_ROWS_PER_BLOCK, 2 * size // len(codes) * is_narrow), multiple=32)

    def with_block(sums: Array, first: Array) -> Array:
        block = Block.at(first, rows, length)
        parts = stored([jnp.where(block.fresh, own, 0) for own in block.of(values)])
        vectors = stored(sum(jnp.where(lane == i, own[:, None], 0) for i, own in enumerate(parts)))

        def added(sums: Array, codes: Array) -> Array:
            places = sums.at[jnp.add(*aligned(codes, block.of(shift)))]
            return places.add(vectors, mode="promise_in_bounds", wrap_negative_indices=False)

        if not is_cpu():
            return added(sums, block.of(codes))
        return lax.scan(lambda sums, own: (added(sums, own), None), sums, block.of(codes))[0]

    def advance(sums: Array, first: Array) -> tuple[Array, None]:
        return sums + with_block(zeros, first) if is_narrow else with_block(sums, first), None

    firsts = jnp.arange(0, length, rows)
    if is_cpu():
        return lax.scan(advance, zeros, firsts)[0][:, : len(values)]
    return jax.vmap(with_block, (None, 0))(zeros, firsts).sum(axis=0)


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
