"""Users' own settings and trees, as pytrees that can cross `jax.jit`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import as_floats
from bvjax._base.pytree import Configurable, Pytree, brief, static


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """Anything at all, as a static field."""

    value: PyTree = dataclasses.field(hash=False)


class Partitioned(Pytree):
    """A user's tree, whose leaves that are not arrays, such as activations, are static."""

    arrays: list[PyTree]
    rest: _Fixed = static()

    @classmethod
    def of(cls, tree: PyTree) -> Partitioned:
        leaves, structure = jax.tree.flatten(tree)
        arrays = [
            leaf if isinstance(leaf, Array | np.ndarray | np.generic) else None for leaf in leaves
        ]
        others = [
            leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
        ]
        return cls(arrays, _Fixed((structure, others)))

    def joined(self) -> PyTree:
        structure, others = self.rest.value
        pairs = zip(self.arrays, others, strict=True)
        return structure.unflatten([other if array is None else array for array, other in pairs])


def as_settings(settings: Mapping[str, PyTree]) -> dict[str, Partitioned]:
    """Floats and arrays become leaves, and the rest static."""

    def convert(name: str, leaf: Any) -> PyTree:
        is_number = isinstance(leaf, float | np.ndarray | np.floating)
        return as_floats(leaf, name) if is_number and np.asarray(leaf).dtype.kind == "f" else leaf

    return {
        name: Partitioned.of(jax.tree.map(lambda leaf, name=name: convert(name, leaf), value))
        for name, value in settings.items()
    }


def joined(settings: Mapping[str, Partitioned]) -> dict[str, PyTree]:
    return {name: value.joined() for name, value in settings.items()}


class WithOwnSettings(Configurable):
    """Its constructor ends in `**settings`, which it keeps as `_settings`."""

    named: ClassVar[tuple[str, ...]]  # the parameters before them

    if TYPE_CHECKING:  # each subclass declares the field, to keep it last
        _settings: dict[str, Partitioned]

    @property
    def settings(self) -> dict[str, PyTree]:
        return joined(self._settings)

    def setting_names(self) -> list[str]:
        return [*self.named, *self._settings]

    def replace(self, **settings: PyTree) -> Self:
        self.require_settings(settings)
        own = self.settings
        for name, value in settings.items():
            # A float stays a leaf, even if its new value is typed as 1.
            is_float = isinstance(own.get(name), Array) and isinstance(value, int)
            own[name] = float(value) if is_float else value
        return type(self)(**{name: getattr(self, name) for name in self.named} | own)

    def _shown_settings(self) -> str:
        return "".join(f", {name}={brief(value)}" for name, value in self.settings.items())
