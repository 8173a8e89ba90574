"""Loops over blocks of rows, which keep their working set in cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._kernels.backend import block_size, is_cpu
from bvjax._kernels.sums import (
    dot,
    total,
)


def even_size(length: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, of at most about `most`, that cover `length`."""
    parts = max(-(-length // max(most, 1)), 1)
    return min(length, -(-length // (parts * multiple)) * multiple)


def standard_size(length: int) -> int:
    """The least of 16 sizes in each doubling that holds `length`. They are at least 64 apart."""
    step = max(2 ** (length - 1).bit_length() // 32, 64)
    return -(-length // step) * step


def fold_blocks[T](step: Callable[[T, Block], T], state: T, length: int, most: int) -> T:
    """Fold `step` over blocks of about `most` that cover `length` positions."""
    size = even_size(length, most, multiple=32)
    if size == length:
        return step(state, Block(0, jnp.ones(length, bool)))

    @jax.checkpoint
    def advance(state: T, first: Array) -> tuple[T, None]:
        return step(state, Block.at(first, size, length)), None

    return lax.scan(advance, state, np.arange(0, length, size))[0]


class Block(NamedTuple):
    """A run of positions.

    The last block reaches back over positions already seen, which saves a padded copy of the
    data. `fresh` is false on those.
    """

    start: Array | int
    fresh: Array

    @classmethod
    def at(cls, first: Array, size: int, length: int) -> Block:
        start = jnp.minimum(first, length - size)
        return cls(start, start + jnp.arange(size) >= first)

    def of[T](self, tree: T, axis: int = -1) -> T:
        size = len(self.fresh)
        part = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda leaf: part(leaf, self.start, size, axis), tree)

    def put(self, whole: Array, part: Array) -> Array:
        """Write `part` to this block of the last axis of `whole`."""
        return lax.dynamic_update_slice_in_dim(
            whole, part.astype(whole.dtype), self.start, -1, allow_negative_indices=False
        )

    def add(self, whole: Array, part: Array) -> Array:
        """Add `part` to this block of the last axis of `whole`."""
        return self.put(whole, self.of(whole) + jnp.where(self.fresh, part, 0))


def sum_blocks[T](
    summand: Callable[[PyTree, Array], T], rows: PyTree, most: int, axis: int = 0
) -> T:
    """Sum `summand(block, fresh)` over blocks of the tree `rows`, cut along `axis`."""
    length = jax.tree.leaves(rows)[0].shape[axis]
    block_sum = jax.jit(lambda block: summand(block.of(rows, axis), block.fresh))
    example = Block(0, jnp.ones(even_size(length, most, multiple=32), bool))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block_sum, example))
    return fold_blocks(lambda s, b: jax.tree.map(jnp.add, s, block_sum(b)), zeros, length, most)


def sum_short_blocks[T](
    summand: Callable[[PyTree, Array], T], rows: PyTree, most: int, axis: int = 0
) -> T:
    """`sum_blocks`, for blocks that keep float32 sums accurate and so cannot grow.

    An accelerator takes them all at once.
    """
    length = jax.tree.leaves(rows)[0].shape[axis]
    if is_cpu() or (size := even_size(length, most, multiple=32)) == length:
        return sum_blocks(summand, rows, most, axis)

    def block_sum(first: Array) -> T:
        block = Block.at(first, size, length)
        return summand(block.of(rows, axis), block.fresh)

    return jax.tree.map(total, jax.vmap(block_sum)(jnp.arange(0, length, size)))


def sum_by_level(values: Array, codes: Array, levels: int) -> Array:
    """`segment_sum`, in blocks: one long run of float32 additions can be off by a percent."""

    def summand(block: tuple[Array, Array], fresh: Array) -> Array:
        own = jnp.where(fresh, block[0], 0)
        return dot(own, (block[1][:, None] == jnp.arange(levels)[None]).astype(own.dtype))

    if levels <= 16:  # a product serves a whole batch of values at once
        return sum_blocks(summand, (values, codes), block_size(1024))
    size = max(1024, 4 * levels)
    shape = -(-len(values) // size), levels
    sums = jnp.zeros(shape, values.dtype).at[jnp.arange(len(values)) // size, codes]
    return sums.add(values, mode="drop").sum(axis=0)


def map_blocks[T](function: Callable[[PyTree], T], batch: PyTree, most: int) -> T:
    """Apply `function`, which keeps the leading axis, to blocks of the tree `batch`.

    Unlike `lax.map(batch_size=)`, a ragged end does not compile `function` a second time.
    """
    length = len(jax.tree.leaves(batch)[0])
    size = even_size(length, most, multiple=32 if most >= 64 else 1)
    if size == length:
        return function(batch)

    def on_block(start: Array) -> T:
        return function(Block(start, jnp.ones(size, bool)).of(batch, axis=0))

    def joined(leaf: Array) -> Array:
        flat = leaf.reshape(len(leaf) * size, *leaf.shape[2:])
        whole = (len(leaf) - 1) * size
        return jnp.concatenate([flat[:whole], flat[whole - length :]])

    starts = jnp.minimum(jnp.arange(0, length, size), length - size)
    return jax.tree.map(joined, lax.map(on_block, starts))
