"""The predictors made from a frame."""

from typing import Any

import jax
import numpy as np
from jax import Array

from bvjax._core.arrays import Numbers, as_floats, as_points, float_type
from bvjax._core.pytree import Pytree, static
from bvjax._host.schema import Schema


class Design(Pytree):
    """A formula's columns. `np.asarray(design)` gives their values, and `names` their names.

    They are stored less `schema.origin`, so that narrowing to float32 keeps their spread.
    """

    shifted: Array
    schema: Schema = static()

    @classmethod
    def from_frame(cls, frame: Any, schema: Schema) -> "Design":
        """Encode a new frame as the frame behind `schema` was."""
        return cls(as_floats(schema.encode(frame), "x"), schema)

    @property
    def names(self) -> tuple[str, ...]:
        return self.schema.names

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shifted.shape

    def __len__(self) -> int:
        return len(self.shifted)

    def __getitem__(self, index: Any) -> "Design | Array":
        """Some rows are still a design; anything else is plain values."""
        is_rows = not isinstance(index, tuple) and (isinstance(index, slice) or np.ndim(index) == 1)
        return Design(self.shifted[index], self.schema) if is_rows else values_of(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.shifted) + self.schema.origin, dtype)


Points = Array | Design


def as_design_or_points(x: Numbers, name: str) -> Points:
    return x if isinstance(x, Design) else as_points(x, name)


def schema_of(x: Points) -> Schema | None:
    return x.schema if isinstance(x, Design) else None


def values_of(x: Points, origin: np.ndarray | float = 0.0) -> Array:
    """The values of `x` less `origin`. The two origins cancel in float64, on the host."""
    stored, shift = (x.shifted, x.schema.origin - origin) if isinstance(x, Design) else (x, -origin)
    return stored + np.asarray(shift, float_type()) if np.any(shift) else stored


def stored_values(x: Points) -> Array:
    return jax.tree.leaves(x)[0]
