"""Derivative rules that touch only the leaves that move.

A zero tangent is not free: it would be pushed through the data, and through discrete draws.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from bvjax._base.pytree import with_leaves


def moving(tangent: PyTree) -> dict[int, Array]:
    """The tangents that a `custom_jvp` rule was given, by leaf number, without symbolic zeros."""
    leaves = enumerate(jax.tree.leaves(tangent))
    return {i: leaf for i, leaf in leaves if not isinstance(leaf, SymbolicZero)}


def partial_in[T](
    function: Callable[[T], PyTree], tree: T, numbers: Sequence[int]
) -> tuple[Callable[[dict[int, Array]], PyTree], dict[int, Array]]:
    """`function` as one of some leaves of `tree` alone, and those leaves."""
    leaves = jax.tree.leaves(tree)
    return lambda own: function(with_leaves(tree, own)), {i: leaves[i] for i in numbers}


def change_in[T](function: Callable[[T], PyTree], tree: T, tangents: dict[int, Array]) -> PyTree:
    """The change in `function(tree)` along `moving` tangents."""
    partial, own = partial_in(function, tree, list(tangents))
    return jax.jvp(partial, (own,), (tangents,))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def with_absent_rows[T](
    function: Callable[[PyTree, Array], T], value: T, others: PyTree, weight: Array
) -> T:
    """`value`, plus the derivative of `function(others, weight)` in the weights that are 0.

    Code that leaves such rows out calls this, and pays for it only when the weights move.
    """
    return value


@functools.partial(with_absent_rows.defjvp, symbolic_zeros=True)
def _with_absent_rows_jvp(function: Any, primals: PyTree, changes: PyTree) -> tuple[PyTree, PyTree]:
    value, others, weight = primals
    change = with_leaves(jax.tree.map(zero_tangent, value), moving(changes[0]))
    if moving(changes[2]):
        absent = jnp.where(weight == 0, changes[2], 0)
        more = jax.jvp(functools.partial(function, others), (weight,), (absent,))[1]
        change = jax.tree.map(jnp.add, change, more)
    return value, change


@jax.custom_jvp
def only_change(values: Array) -> Array:
    """0, with the derivatives of `values`, which need not be computed for it."""
    return jnp.zeros_like(values)


only_change.defjvp(lambda primals, changes: (only_change(*primals), changes[0]))


def zero_tangent(leaf: Array) -> PyTree:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.zeros_like(leaf)
    return np.zeros(leaf.shape, jax.dtypes.float0)


def without_derivative[F: Callable[..., PyTree]](function: F, message: str) -> F:
    """`function`, which raises this `message` if it is differentiated."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(message)

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return cast("F", guarded)


def refusing_derivatives(message: str) -> Callable[[PyTree], PyTree]:
    """The identity, `without_derivative`."""
    return without_derivative(lambda tree: tree, message)
