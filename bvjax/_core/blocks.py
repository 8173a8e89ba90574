"""Products at full precision, and loops that keep their working set in cache."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def dot(a: Array, b: Array) -> Array:
    """`a @ b`, without the TF32 or bfloat16 that accelerators otherwise use for float32."""
    return jnp.matmul(a, b, precision="highest")


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, of at most about `most`, that cover `total`."""
    parts = -(-total // max(most, 1))
    return min(total, -(-total // (parts * multiple)) * multiple)


def sum_blocks(summand: Callable[[Any, Array], T], rows: Any, most: int) -> T:
    """Sum `summand(block, fresh)` over blocks of the leading axis of the tree `rows`.

    The last block reaches back over rows already seen, which saves a padded copy of the data.
    `fresh` is false on those rows.
    """
    total = len(jax.tree.leaves(rows)[0])
    size = even_size(total, most, multiple=8)
    if size == total:
        return summand(rows, jnp.ones(total, bool))

    @jax.checkpoint
    def block_sum(first: Array) -> T:
        start = jnp.minimum(first, total - size)
        block = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)
        return summand(block, start + jnp.arange(size) >= first)

    def add_block(sums: T, first: Array) -> tuple[T, None]:
        return jax.tree.map(jnp.add, sums, block_sum(first)), None

    firsts = jnp.arange(0, total, size)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block_sum, firsts[0]))
    return lax.scan(add_block, zeros, firsts)[0]


def map_blocks(function: Callable[[Any], T], batch: Any, most: int) -> T:
    """Apply `function`, which keeps the leading axis, to blocks of the tree `batch`.

    Unlike `lax.map(batch_size=)`, a ragged end does not compile `function` a second time.
    """
    total = len(jax.tree.leaves(batch)[0])
    size = even_size(total, most, multiple=8 if most >= 8 else 1)
    if size == total:
        return function(batch)

    def on_block(start: Array) -> T:
        block = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), batch)
        return function(block)

    def joined(leaf: Array) -> Array:
        flat = leaf.reshape(len(leaf) * size, *leaf.shape[2:])
        whole = (len(leaf) - 1) * size
        return jnp.concatenate([flat[:whole], flat[whole - total :]])

    starts = jnp.minimum(jnp.arange(0, total, size), total - size)
    return jax.tree.map(joined, lax.map(on_block, starts))


def map_batched(function: Callable[[Any], T], tree: Any, batched: Any, most: int) -> T:
    """`map_blocks` over the leaves of `tree` that are `batched`; the others pass whole."""
    leaves, structure = jax.tree.flatten(tree)
    split = {i: leaves[i] for i, each in enumerate(jax.tree.leaves(batched)) if each}

    def on_block(block: dict[int, Array]) -> T:
        return function(structure.unflatten(block.get(i, leaf) for i, leaf in enumerate(leaves)))

    return map_blocks(on_block, split, most)


def vmap_axes(batched: T) -> T:
    """The `in_axes` that match a tree of flags."""
    return jax.tree.map(lambda each: 0 if each else None, batched)
