"""Work on a batch of replicates, which a CPU may take in turn and an accelerator at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import PyTree

from bvjax._base.pytree import with_leaves
from bvjax._kernels.backend import block_size, is_cpu
from bvjax._kernels.blocks import (
    map_blocks,
)


@custom_vmap
def in_any_replicate(condition: Array) -> Array:
    """`any`, over the axes of `vmap` too. A branch or loop on it stays one for the batch."""
    return condition.any()


@in_any_replicate.def_vmap
def _in_any_of_batch(size: int, batched: PyTree, condition: Array) -> tuple[Array, bool]:
    return in_any_replicate(condition), False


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


def replace_where[T](pending: Array, solve: Callable[[Array], T], batch: T, floats: int) -> T:
    """`batch`, with `solve(i)` in each place i that is `pending`.

    A CPU takes them one at a time, so that each pays only for itself. An accelerator takes up to a
    quarter of the batch, as memory allows: each needs so many `floats`.
    """
    at_once = 1 if is_cpu() else max(min(len(pending) // 4, block_size(2**19) // floats), 1)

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
