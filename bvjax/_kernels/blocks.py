"""Products at full precision, and loops that keep their working set in cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.typing import ArrayLike
from jaxtyping import PyTree

from bvjax._base.arrays import without_gradient
from bvjax._base.namespace import is_numpy, xp
from bvjax._base.pytree import with_leaves
from bvjax._kernels.backend import block_size, is_cpu

_RUN = 16
_FEW = 8


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b`, without the TF32 or bfloat16 that accelerators otherwise use for float32."""
    return jnp.matmul(a, b, precision="highest")


def matvec(matrices: Array, vectors: Array) -> Array:
    """`dot` along the last axes, for stacks of each."""
    if is_numpy((matrices, vectors)):
        return np.matvec(matrices, vectors)  # type: ignore[return-value]
    return dot(matrices, vectors[..., None])[..., 0]


def inner(a: Array, b: Array) -> Array:
    """`dot(a, b.T)`, the layout in which XLA's CPU products are fastest."""
    return jnp.inner(a, b, precision="highest")


def thin_product(a: Array, b: Array) -> Array:
    """`dot` of two matrices. If `b` has few rows, it fuses with what follows."""
    return sum_of_few(a.T[:, :, None] * b[:, None]) if len(b) <= _FEW else dot(a, b)


def total(values: Array) -> Array:
    """The sum along the first axis. XLA's CPU is much faster at it as a product."""
    if not is_cpu():
        return values.sum(axis=0)
    return jnp.tensordot(jnp.ones(len(values), values.dtype), values, 1, precision="highest")


def weighted_mean(values: Array, share: Array) -> Array:
    """Along the first axis. A second pass mends what the first loses on values far from 0."""
    rough = lax.stop_gradient(total(share * values))
    # Without `once`, XLA's CPU adds each small term to the large one, which rounds it away.
    return rough + once(total(share * (values - rough[None])))


def norm(values: Array) -> Array:
    """The length along the last axis, of values whose squares may overflow or underflow."""
    size = without_gradient(xp.abs(values).max(axis=-1, initial=0))
    return size * xp.sqrt(xp.sum((values / xp.where(size > 0, size, 1)[..., None]) ** 2, axis=-1))


def in_any_row(flags: Array) -> Array:
    """`any` of a long vector. Of booleans that takes XLA's CPU four kernels, and of floats one."""
    return jnp.max(flags.astype(jnp.float32), initial=0) > 0


def first_place(flags: Array) -> Array:
    """`argmax` along the last axis. XLA's CPU vectorizes only a plain maximum."""
    if not is_cpu() or (length := flags.shape[-1]) > 2**24:
        return flags.argmax(axis=-1).astype(jnp.int32)
    countdown = lax.broadcast(jnp.arange(length, 0, -1, jnp.float32), flags.shape[:-1])
    return (length - jnp.where(flags, countdown, 0).max(axis=-1)).astype(jnp.int32) % length


def sum_of_few(values: Array) -> Array:
    """The sum along a short first axis, which fuses with what makes the values."""
    if len(values) > _FEW:
        return values.sum(axis=0, dtype=values.dtype)
    return functools.reduce(xp.add, values)


@jax.jit
def once(values: Array) -> Array:
    """`values`, computed once.

    XLA's CPU repeats even a sine in each consumer, but never a division. So this divides by a 1
    that XLA cannot see and LLVM removes. An optimization barrier would also store values that have
    only one consumer, which slows the samplers by a half.
    """
    if not is_cpu():
        return values
    bits = lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
    return lax.div(values, ((bits | 1) & 1).astype(values.dtype))


def stored[T](values: T) -> T:
    """`values`, in a kernel of their own. On a CPU, much is slow when fused with a look-up."""
    return lax.optimization_barrier(values) if is_cpu() else values


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`. XLA's CPU vectorizes only the last axis, so a short one is flattened."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
    if not is_cpu() or not 1 < shape[-1] <= _FEW:
        return function(*arrays)
    whole = stored([jnp.broadcast_to(own, shape) for own in arrays])
    return stored(function(*stored([own.ravel() for own in whole]))).reshape(shape)


@custom_vmap
def in_any_replicate(condition: Array) -> Array:
    """`any`, over the axes of `vmap` too. A branch or loop on it stays one for the batch."""
    return condition.any()


@in_any_replicate.def_vmap
def _in_any_of_batch(size: int, batched: PyTree, condition: Array) -> tuple[Array, bool]:
    return in_any_replicate(condition), False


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


def sum_by_remainder(
    values: Array, first: Array | int, modulus: int, *, is_cheap: bool = False
) -> Array:
    """Sum the entries along the first axis whose numbers, from `first`, leave each remainder.

    `first` is a multiple of their count. `is_cheap` says that they take little work to make.
    """
    size = len(values)
    if not is_cpu():
        padded = jnp.pad(values, [(0, -size % modulus)] + [(0, 0)] * (values.ndim - 1))
        sums = padded.reshape(-1, modulus, *values.shape[1:]).sum(axis=0)
        return jnp.roll(sums, first % modulus, axis=0) if size % modulus else sums
    if size % modulus == 0 and size <= (32 if is_cheap else 2) * modulus:
        return functools.reduce(jnp.add, jnp.split(values, size // modulus))  # these fuse
    members = (first + jnp.arange(size)[None]) % modulus == jnp.arange(modulus)[:, None]
    return jnp.tensordot(members.astype(values.dtype), values, 1, precision="highest")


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


def running_sum(values: Array) -> Array:
    """`cumsum` along the last axis. XLA's CPU is several times faster at it by products."""
    if not is_cpu():
        return jnp.cumsum(values, axis=-1)
    length, triangle = values.shape[-1], jnp.triu(jnp.ones((_RUN, _RUN), values.dtype))
    if length <= _RUN:
        return dot(values, triangle[:length, :length])
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -length % _RUN)])
    within = dot(padded.reshape(-1, _RUN), triangle).reshape(*values.shape[:-1], -1, _RUN)
    before = running_sum(within[..., -1]) - within[..., -1]
    return (within + before[..., None]).reshape(padded.shape)[..., :length]


def running_count(flags: Array) -> Array:
    """How many hold, up to each entry of the last axis."""
    return running_sum(flags.astype(jnp.float32)).astype(jnp.int32)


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


def map_items[T](function: Callable[[PyTree], T], batch: PyTree, size: int | None = 1) -> T:
    """`function` of each item, `size` at a time or else all at once. Loops are checkpointed."""
    if size is None:
        return jax.vmap(function)(batch)
    if size == 1:
        # A new lambda, or `checkpoint` could reuse an earlier trace of `function`.
        return lax.map(jax.checkpoint(lambda item: function(item)), batch)
    return map_blocks(jax.checkpoint(jax.vmap(function)), batch, size)


def map_each[T](function: Callable[[PyTree], T], batch: PyTree) -> T:
    """`function` of each item: one at a time on a CPU, to stay in cache, and else all at once."""
    return lax.map(function, batch) if is_cpu() else jax.vmap(function)(batch)


def replace_where[T](pending: Array, solve: Callable[[Array], T], batch: T, cells: int) -> T:
    """`batch`, with `solve(i)` in each place i that is `pending`.

    A CPU takes them one at a time, so that each pays only for itself. An accelerator takes up to a
    quarter of the batch, as memory allows: each needs so many `cells`.
    """
    at_once = 1 if is_cpu() else max(min(len(pending) // 4, block_size(2**19) // cells), 1)

    def replace_next(state: tuple[Array, T]) -> tuple[Array, T]:
        pending, batch = state
        if at_once == 1:
            found = solve(index := pending.argmax())
        else:
            (index,) = jnp.nonzero(pending, size=at_once, fill_value=pending.argmax())
            found = jax.vmap(solve)(index)
        batch = jax.tree.map(lambda leaves, leaf: leaves.at[index].set(leaf), batch, found)
        return pending.at[index].set(False), batch

    def replace_all() -> T:
        return lax.while_loop(lambda state: state[0].any(), replace_next, (pending, batch))[1]

    # Without the branch, XLA hoists work out of the loop even when it never runs.
    return lax.cond(in_any_replicate(pending), replace_all, lambda: batch)


def in_turn_on_cpu[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, of which a `vmap` on a CPU takes one item at a time."""
    return sequential_vmap(function) if is_cpu() else function


def do_while[T](goes_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`while_loop`, for a `step` that may be taken once too often.

    An accelerator takes the first outside the loop, where it fuses with what makes the state.
    """
    return lax.while_loop(goes_on, step, state if is_cpu() else step(state))


def map_batched[T](function: Callable[[PyTree], T], tree: PyTree, batched: PyTree, most: int) -> T:
    """`map_blocks` over the leaves of `tree` that are `batched`; the others pass whole."""
    leaves = jax.tree.leaves(tree)
    split = {i: leaves[i] for i, each in enumerate(jax.tree.leaves(batched)) if each}
    return map_blocks(lambda block: function(with_leaves(tree, block)), split, most)


def flags[T](tree: T, batched: bool) -> T:
    """The answer of a `custom_vmap` rule for a tree whose leaves are all batched, or none."""
    return jax.tree.map(lambda _: batched, tree)


def vmap_axes[T](batched: T) -> T:
    """The `in_axes` that match a tree of flags."""
    return jax.tree.map(lambda each: 0 if each else None, batched)
