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

from bvjax._core.pytree import with_leaves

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


def map_intact(function: Callable[[Any, Any], Any], shared: Any, batch: Any) -> Any:
    """`lax.map` of `function(shared, item)`, with second derivatives that follow its rules.

    When JAX 0.10 linearizes a loop, the part that gives the value loses every `custom_jvp` in it.
    So the value comes from a call that stays whole, and the derivative recomputes each item.
    """
    return _map(function, (shared, batch))


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _map(function: Callable[[Any, Any], Any], arguments: tuple[Any, Any]) -> Any:
    return _plain_map(function, arguments)


def _plain_map(function: Callable[[Any, Any], Any], arguments: tuple[Any, Any]) -> Any:
    return jax.lax.map(jax.checkpoint(functools.partial(function, arguments[0])), arguments[1])


@functools.partial(_map.defjvp, symbolic_zeros=True)
def _map_jvp(function: Callable[[Any, Any], Any], primals: Any, changes: Any) -> tuple[Any, Any]:
    moved = change_in(functools.partial(_plain_map, function), primals[0], moving(changes))
    return _map(function, primals[0]), moved


def zero_tangent(leaf: Array) -> Any:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.zeros_like(leaf)
    return np.zeros(leaf.shape, jax.dtypes.float0)
