"""Derivative rules that touch only the leaves that move.

A zero tangent is not free: it would be pushed through the data, and through discrete draws.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from bvjax._base.pytree import with_leaves
from bvjax._kernels.blocks import map_blocks

T = TypeVar("T")


def moving(tangent: Any) -> dict[int, Array]:
    """The tangents that a `custom_jvp` rule was given, by leaf number, without symbolic zeros."""
    leaves = enumerate(jax.tree.leaves(tangent))
    return {i: leaf for i, leaf in leaves if not isinstance(leaf, SymbolicZero)}


def partial_in(
    function: Callable[[T], Any], tree: T, numbers: Sequence[int]
) -> tuple[Callable[[dict[int, Array]], Any], dict[int, Array]]:
    """`function` as one of some leaves of `tree` alone, and those leaves."""
    leaves = jax.tree.leaves(tree)
    return lambda own: function(with_leaves(tree, own)), {i: leaves[i] for i in numbers}


def change_in(function: Callable[[T], Any], tree: T, tangents: dict[int, Array]) -> Any:
    """The change in `function(tree)` along `moving` tangents."""
    partial, own = partial_in(function, tree, list(tangents))
    return jax.jvp(partial, (own,), (tangents,))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def intact(function: Callable[[Any], T], argument: Any) -> T:
    """`function(argument)`, with second derivatives that follow the rules inside its loops.

    When JAX 0.10 linearizes a loop, the part that gives the value loses every `custom_jvp` in it.
    So the value comes from a call that stays whole. Loop bodies must be checkpointed too.
    """
    return function(argument)


@functools.partial(intact.defjvp, symbolic_zeros=True)
def _intact_jvp(function: Callable[[Any], Any], primals: Any, changes: Any) -> tuple[Any, Any]:
    return intact(function, *primals), change_in(function, primals[0], moving(changes))


def map_intact(
    function: Callable[[Any, Any], T], shared: Any, batch: Any, size: int | None = 1
) -> T:
    """`function(shared, item)` for each item of a `batch`, `size` at a time or else all at once."""
    if size is None:
        return jax.vmap(function, (None, 0))(shared, batch)

    def loop(arguments: tuple[Any, Any]) -> T:
        one = functools.partial(function, arguments[0])
        if size == 1:
            return jax.lax.map(jax.checkpoint(one), arguments[1])
        return map_blocks(jax.checkpoint(jax.vmap(one)), arguments[1], size)

    return intact(loop, (shared, batch))


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def with_absent_rows(
    function: Callable[[Any, Array], T], value: T, others: Any, weight: Array
) -> T:
    """`value`, plus the derivative of `function(others, weight)` in the weights that are 0.

    Code that leaves such rows out calls this, and pays for it only when the weights move.
    """
    return value


@functools.partial(with_absent_rows.defjvp, symbolic_zeros=True)
def _with_absent_rows_jvp(function: Any, primals: Any, changes: Any) -> tuple[Any, Any]:
    value, others, weight = primals
    change = with_leaves(jax.tree.map(zero_tangent, value), moving(changes[0]))
    if moving(changes[2]):
        absent = jnp.where(weight == 0, changes[2], 0)
        more = jax.jvp(functools.partial(function, others), (weight,), (absent,))[1]
        change = jax.tree.map(jnp.add, change, more)
    return value, change


def zero_tangent(leaf: Array) -> Any:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.zeros_like(leaf)
    return np.zeros(leaf.shape, jax.dtypes.float0)
