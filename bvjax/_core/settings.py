"""Users' own settings and trees, as pytrees that can cross `jax.jit`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import as_floats
from bvjax._base.pytree import Pytree, static


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """Anything at all, as a static field."""

    value: PyTree = dataclasses.field(hash=False)


class Parted(Pytree):
    """A user's tree, whose leaves that are not arrays, such as activations, are static."""

    arrays: list[PyTree]
    rest: _Fixed = static()

    @classmethod
    def of(cls, tree: PyTree) -> Parted:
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


def as_settings(settings: Mapping[str, PyTree]) -> dict[str, Parted]:
    """Floats and arrays become leaves, and the rest static."""

    def convert(name: str, leaf: Any) -> PyTree:
        is_number = isinstance(leaf, float | np.ndarray | np.floating)
        return as_floats(leaf, name) if is_number and np.asarray(leaf).dtype.kind == "f" else leaf

    return {
        name: Parted.of(jax.tree.map(lambda leaf, name=name: convert(name, leaf), value))
        for name, value in settings.items()
    }


def joined(settings: Mapping[str, Parted]) -> dict[str, PyTree]:
    return {name: value.joined() for name, value in settings.items()}


def changed(settings: Mapping[str, PyTree], changes: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """A float stays a leaf, even if its new value is typed as 1."""
    return dict(settings) | {
        name: float(new) if isinstance(settings.get(name), Array) and isinstance(new, int) else new
        for name, new in changes.items()
    }
