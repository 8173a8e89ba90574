"""Users' functions, kept from going stale.

`jax.jit` remembers a function by its identity, and so would miss a change in a variable that it
reads. Here each public call traces the function again, and reuses compiled programs only if its
fingerprint is what it was.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from bvjax._core.arrays import is_traced
from bvjax._core.fingerprint import fingerprint

T = TypeVar("T")
_MOST_CALLS = 64


@dataclasses.dataclass(frozen=True)
class _Call:
    """Arguments whose arrays are only shapes. Calls are equal whatever their numbers of rows."""

    structure: Any
    kinds: tuple[Any, ...]
    is_x64: bool
    leaves: tuple[Any, ...] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, arguments: Any) -> "_Call":
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [
            jax.ShapeDtypeStruct(v.shape, v.dtype) if isinstance(v, jax.Array | np.ndarray) else v
            for v in leaves
        ]
        kinds = tuple((v.shape[1:], v.dtype) if _is_shape(v) else v for v in shapes)
        return cls(structure, kinds, jax.config.read("jax_enable_x64"), tuple(shapes))

    def fingerprint(self, function: Callable[..., Any]) -> Any:
        def call(arrays: dict[int, Any]) -> list[Any]:
            leaves = (dict(enumerate(self.leaves)) | arrays).values()
            arguments, keywords = self.structure.unflatten(leaves)
            found, structure = jax.tree.flatten(function(*arguments, **keywords))
            results.extend([structure, *(v for v in found if not hasattr(v, "dtype"))])
            return [v for v in found if hasattr(v, "dtype")]

        results: list[Any] = []
        shapes = {i: leaf for i, leaf in enumerate(self.leaves) if _is_shape(leaf)}
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.enable_x64(self.is_x64), no_mesh:
            return fingerprint(jax.make_jaxpr(call)(shapes)), results


class _Watched:
    """A function as it behaved when it was first traced. `jit` knows it by this object."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._seen: list[tuple[_Call, Any]] = []

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        found, call = self.__wrapped__(*arguments, **keywords), _Call.of((arguments, keywords))
        if is_traced((arguments, keywords)) and all(call != known for known, _ in self._seen):
            self._seen.append((call, call.fingerprint(self.__wrapped__)))
        return found

    def is_stale(self) -> bool:
        try:
            return len(self._seen) > _MOST_CALLS or any(
                call.fingerprint(self.__wrapped__) != known for call, known in self._seen
            )
        except Exception:  # it no longer takes those arguments, and may never need to
            return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _latest, (self.__wrapped__,)


@functools.lru_cache(maxsize=256)
def _versions(function: Callable[..., Any]) -> list[_Watched]:
    return [_Watched(function)]


def _latest(function: Callable[..., Any]) -> _Watched:
    return _versions(function)[0]


def as_pytree(function: Callable[..., Any], name: str) -> Partial:
    """Wrap a user's function so that it can be a field and cross `jax.jit`."""
    if not callable(function):
        raise ValueError(f"`{name}` must be a function, not {type(function).__name__}.")
    return function if isinstance(function, Partial) else Partial(function)


def watched(function: Callable[..., Any], name: str) -> Partial:
    """`as_pytree`, for a function that runs inside compiled programs. See `current`."""
    own = as_pytree(function, name)
    return own if _is_watched(own) else Partial(_latest(own.func), *own.args, **own.keywords)


def current(tree: T) -> T:
    """`tree`, in which a watched function has a new identity if its behaviour has changed."""
    versions = {node.func for node in jax.tree.leaves(tree, _is_watched) if _is_watched(node)}
    for function in {version.__wrapped__ for version in versions}:
        if _latest(function).is_stale():
            _versions(function)[0] = _Watched(function)
    if all(version is _latest(version.__wrapped__) for version in versions):
        return tree

    def renewed(node: Any) -> Any:
        if not _is_watched(node):
            return node
        return Partial(_latest(node.func.__wrapped__), *node.args, **node.keywords)

    return jax.tree.map(renewed, tree, is_leaf=_is_watched)


def _is_watched(node: Any) -> bool:
    return isinstance(node, Partial) and isinstance(node.func, _Watched)


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)
