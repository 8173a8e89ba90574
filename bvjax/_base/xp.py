"""`xp.where` and the rest: NumPy's function for NumPy's arrays, and otherwise JAX's.

Small work that is written with these runs on the host at once, and can still be traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    by_numpy, by_jax = getattr(np, name), getattr(jnp, name)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return (by_numpy if is_numpy(arguments) else by_jax)(*arguments, **keywords)

    return call


def is_numpy(tree: Any) -> bool:
    """Whether it holds NumPy's arrays, and none of JAX's."""
    leaves = jax.tree.leaves(tree)
    has_numpy = any(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    return has_numpy and not any(isinstance(leaf, jax.Array) for leaf in leaves)
