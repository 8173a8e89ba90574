"""Frozen dataclasses that are pytrees."""

import annotationlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced
from bvjax._base.namespace import xp
from bvjax._host.messages import suggestion


def static(**options: Any) -> Any:
    """Declare a field that belongs to the tree's structure, so that a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field)
)
class Pytree:
    """Subclasses are frozen dataclasses, registered with JAX.

    Unflattening skips `__init__`, whose checks would reject gradients and stacked values.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _has_own_init: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        added = list(annotationlib.get_annotations(cls, format=annotationlib.Format.STRING))
        needs_init = bool(added) and "__init__" not in vars(cls)
        extends = needs_init and cls._has_own_init
        cls._has_own_init |= "__init__" in vars(cls)
        dataclasses.dataclass(
            cls, frozen=True, eq=False, repr=False, init=needs_init and not extends
        )
        if extends:
            cls.__init__ = _with_keywords(cls, added)  # type: ignore[method-assign]
        fields = dataclasses.fields(cls)
        fixed = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in fixed]

        def flatten(self: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(self)
            return [values[name] for name in leaves], tuple(values[name] for name in fixed)

        def flatten_with_keys(self: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(self)
            keys = map(jax.tree_util.GetAttrKey, leaves)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Pytree:
            self = object.__new__(cls)
            vars(self).update(zip([*fixed, *leaves], [*structure, *children], strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _set(self, **fields: Any) -> None:
        """Assign fields from within `__init__`."""
        vars(self).update(fields)

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        shown = ", ".join(f"{name}={brief(getattr(self, name))}" for name in names)
        return f"{type(self).__name__}({shown})"


def _with_keywords(cls: type[Pytree], names: list[str]) -> Callable[..., None]:
    """The parent's constructor, with its defaults and checks, taking the added fields too."""
    parent, empty = cls.__init__, inspect.Parameter.empty
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(cls, name, empty))
        for name in names
        if name in {field.name for field in dataclasses.fields(cls)}
    ]

    def init(self: Pytree, *arguments: PyTree, **keywords: Any) -> None:
        own = {each.name: keywords.pop(each.name, each.default) for each in added}
        if missing := [name for name, value in own.items() if value is empty]:
            raise TypeError(f"{cls.__name__} needs the keyword argument `{missing[0]}`.")
        parent(self, *arguments, **keywords)
        self._set(**own)

    parameters = [*inspect.signature(parent).parameters.values(), *added]
    init.__signature__ = inspect.Signature(sorted(parameters, key=lambda each: each.kind))  # type: ignore[attr-defined]
    return init


class Configurable(Pytree):
    """A pytree whose constructor's arguments are its settings."""

    @classmethod
    @functools.cache
    def parameter_names(cls) -> list[str]:
        return list(inspect.signature(cls.__init__).parameters)[1:]

    def setting_names(self) -> list[str]:
        return self.parameter_names()

    def require_settings(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in (known := self.setting_names()):
                raise ValueError(
                    f"{type(self).__name__} has no setting {name!r}. {suggestion(name, known)}"
                )

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings, checked as the constructor checks them."""
        self.require_settings(settings)
        return type(self)(
            **{name: getattr(self, name) for name in self.parameter_names()} | settings
        )


def evolve[T](tree: T, **fields: Any) -> T:
    """A copy of a `Pytree` with other fields, unchecked."""
    changed = copy.copy(tree)
    vars(changed).update(fields)
    return changed


def with_leaves[T](tree: T, replacements: dict[int, Any]) -> T:
    """A copy of `tree` with the leaves of these numbers replaced."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | replacements).values())


def stack[T](trees: Sequence[T]) -> T:
    """Stack like trees along a new leading axis, on the host where they are concrete."""
    join: Any = jnp.stack if is_traced(trees) else np.stack
    return jax.tree.map(lambda *leaves: join(leaves), *trees)


def select[T](condition: jax.Array, chosen: T, otherwise: T) -> T:
    """`where` over like trees."""
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), chosen, otherwise)


def signature(tree: PyTree) -> Hashable:
    """What trees must share to be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return (structure, *map(np.shape, leaves))


def identity(tree: PyTree) -> Hashable:
    """Equal only for trees that are sure to be equal."""
    leaves = jax.tree.leaves(tree)
    marks = (
        id(v) if is_traced(v) or np.size(v) > 1000 else np.asarray(v).tobytes() for v in leaves
    )
    return signature(tree), *marks


def brief(value: object) -> str:
    """A value in a few characters."""
    if isinstance(value, float | np.number):
        return f"{value:g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, jax.tree_util.Partial):
        value = inspect.unwrap(value.func)
    if inspect.isroutine(value):
        return value.__name__
    if isinstance(value, jax.Array | np.ndarray):
        is_number = value.ndim == 0 and not is_traced(value) and value.dtype.kind in "fi"
        return f"{value.item():g}" if is_number else f"{value.dtype}{list(value.shape)}"
    return repr(value)
