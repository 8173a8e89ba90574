"""Users' functions, kept from going stale.

`jax.jit` remembers a function by its identity, and so would miss a change in a variable that it
reads. Here each public call traces the function again, and reuses compiled programs only if its
fingerprint is what it was.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial, PyTreeDef
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced
from bvjax._core.fingerprint import comparable, fingerprint

_MOST_CALLS = 64


@dataclasses.dataclass(frozen=True)
class _Call:
    """Arguments whose arrays are only shapes."""

    structure: PyTreeDef
    leaves: tuple[Hashable, ...]
    is_x64: bool

    @classmethod
    def of(cls, arguments: PyTree) -> _Call:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(
            jax.ShapeDtypeStruct(v.shape, v.dtype) if isinstance(v, jax.Array | np.ndarray) else v
            for v in leaves
        )
        return cls(structure, shapes, jax.config.read("jax_enable_x64"))

    def fingerprint(self, function: Callable[..., PyTree]) -> Any:
        def call(arrays: dict[int, Array]) -> list[Array]:
            leaves = (dict(enumerate(self.leaves)) | arrays).values()
            arguments, keywords = self.structure.unflatten(leaves)
            found, structure = jax.tree.flatten(function(*arguments, **keywords))
            results.extend([structure, *(comparable(v) for v in found if not hasattr(v, "dtype"))])
            return [v for v in found if hasattr(v, "dtype")]

        results: list[Hashable] = []
        shapes = {i: leaf for i, leaf in enumerate(self.leaves) if _is_shape(leaf)}
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.enable_x64(self.is_x64), no_mesh:
            return fingerprint(jax.make_jaxpr(call)(shapes)), results


class _Watched:
    """A function as it behaved when it was traced. `jit` knows it by this object."""

    def __init__(self, function: Callable[..., PyTree], name: str) -> None:
        self.__wrapped__, self.name = function, name
        self.seen: list[tuple[_Call, Hashable]] = []

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        found, call = self.__wrapped__(*arguments, **keywords), _Call.of((arguments, keywords))
        if is_traced((arguments, keywords)) and all(call != known for known, _ in self.seen):
            self.seen.append((call, call.fingerprint(self.__wrapped__)))
        return found

    def has_changed(self) -> bool:
        try:
            return any(call.fingerprint(self.__wrapped__) != known for call, known in self.seen)
        except Exception:  # it no longer takes those arguments, and may never need to
            return True

    def is_repeatable(self) -> bool:
        """Whether two traces agree at all, which they do not if each makes new objects."""
        call = self.seen[0][0]
        return call.fingerprint(self.__wrapped__) == call.fingerprint(self.__wrapped__)

    @property
    def latest(self) -> list[_Watched]:
        """A box that holds the function's latest version."""
        return _box(_Identity(self.__wrapped__), self.name)

    def contents(self) -> Hashable:
        return tuple(known for _, known in self.seen)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watched, (self.__wrapped__, self.name)


class _Identity:
    """A key for a function, which may be an object that cannot be hashed."""

    def __init__(self, function: Callable[..., PyTree]) -> None:
        self.function = function
        try:
            self._key: tuple[int, object] = hash(function), function
        except TypeError:
            self._key = id(function), None

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._key == other._key


@functools.lru_cache(maxsize=256)
def _box(identity: _Identity, name: str) -> list[_Watched]:
    return [_Watched(identity.function, name)]


def as_pytree(function: Callable[..., PyTree], name: str) -> Partial:
    """Wrap a user's function so that it can be a field and cross `jax.jit`."""
    if not callable(function):
        raise ValueError(f"`{name}` must be a function, not {type(function).__name__}.")
    return function if isinstance(function, Partial) else Partial(function)


def watched(function: Callable[..., PyTree], name: str) -> Partial:
    """`as_pytree`, for a function that runs inside compiled programs. See `current`."""
    if _is_watched(own := as_pytree(function, name)):
        return own
    return Partial(_box(_Identity(own.func), name)[0], *own.args, **own.keywords)


def current[T](tree: T) -> T:
    """`tree`, in which a watched function has a new identity if its behaviour has changed."""
    for own in {own.latest[0] for own in _watched_in(tree)}:
        if len(own.seen) > _MOST_CALLS or own.has_changed():
            own.latest[0] = _Watched(own.__wrapped__, own.name)
    return _renewed(tree)


def are_in(tree: PyTree) -> bool:
    return bool(_watched_in(tree))


def have_changed(tree: PyTree) -> bool:
    return any(own.has_changed() and own.is_repeatable() for own in _watched_in(tree))


def traced_afresh[T](tree: T, use: Callable[[T], PyTree]) -> T:
    """`tree`, whose functions have the fingerprints of just the calls that `use` makes."""

    def renew(node: PyTree) -> PyTree:
        if not _is_watched(node):
            return node
        return Partial(_Watched(node.func.__wrapped__, node.func.name), *node.args, **node.keywords)

    if _watched_in(tree):
        jax.eval_shape(use, tree := jax.tree.map(renew, tree, is_leaf=_is_watched))
    return tree


def as_fitted[T](model: T) -> T:
    """`current`, but for a basis: the coefficients belong to it as it was, so a change raises."""
    bases = [own for own in _watched_in(model) if own.name == "basis"]
    model = current(model)
    for own in bases:
        if own is not own.latest[0] and own.has_changed() and own.is_repeatable():
            raise ValueError(
                "`basis` reads a variable that has changed since this model was fitted. Fit it "
                "again, or bind the value with functools.partial."
            )
    return model


def _watched_in(tree: PyTree) -> set[_Watched]:
    return {node.func for node in jax.tree.leaves(tree, _is_watched) if _is_watched(node)}


def _renewed[T](tree: T) -> T:
    def renew(node: PyTree) -> PyTree:
        is_old = _is_watched(node) and node.func is not node.func.latest[0]
        return Partial(node.func.latest[0], *node.args, **node.keywords) if is_old else node

    is_current = all(own is own.latest[0] for own in _watched_in(tree))
    return tree if is_current else jax.tree.map(renew, tree, is_leaf=_is_watched)


def _is_watched(node: PyTree) -> bool:
    return isinstance(node, Partial) and isinstance(node.func, _Watched)


def _is_shape(leaf: PyTree) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)
