"""`xp.where` and the rest: NumPy's function for NumPy's arrays, and otherwise JAX's.

Small work that is written with these runs on the host at once, and can still be traced.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def is_numpy(tree: PyTree) -> bool:
    """Whether it holds NumPy's arrays, and none of JAX's."""
    leaves = jax.tree.leaves(tree)
    others = [leaf for leaf in leaves if not isinstance(leaf, (np.ndarray, np.generic))]
    return len(others) < len(leaves) and not any(isinstance(leaf, jax.Array) for leaf in others)


class _Namespace:
    def __getattr__(self, name: str) -> Callable[..., PyTree]:
        by_numpy, by_jax = getattr(np, name), getattr(jnp, name)

        def call(*arguments: PyTree, **keywords: PyTree) -> PyTree:
            return (by_numpy if is_numpy(arguments) else by_jax)(*arguments, **keywords)

        setattr(self, name, call)
        return call


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _Namespace()
