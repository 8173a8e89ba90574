"""The predictors made from a frame."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.arrays import Numbers, as_floats, as_points, float_type
from bvjax._core.pytree import Pytree, static
from bvjax._host.schema import CredTerm, Schema


class Design(Pytree):
    """A formula's columns. `np.asarray(design)` gives their values, and `names` their names.

    They are stored less `schema.origin`, so that narrowing to float32 keeps their spread. Each
    `cred` factor is not among them, but is one column of `codes`.
    """

    shifted: Array
    codes: Array | None
    schema: Schema = static()

    @classmethod
    def from_frame(cls, frame: Any, schema: Schema) -> "Design":
        """Encode a new frame as the frame behind `schema` was."""
        values, codes = schema.encode(frame)
        return cls.of(values - schema.origin, codes, schema)

    @classmethod
    def of(cls, shifted: np.ndarray, codes: np.ndarray | None, schema: Schema) -> "Design":
        with jax.ensure_compile_time_eval():
            return cls(as_floats(shifted, "x"), jax.tree.map(jnp.asarray, codes), schema)

    def codes_of(self, factor: CredTerm) -> Array:
        """Each row's level, or the number of levels where it is unseen."""
        assert self.codes is not None
        return self.codes[:, self.schema.factors.index(factor)]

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
        return jax.tree.map(lambda leaf: leaf[index], self) if is_rows else values_of(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.shifted) + self.schema.origin, dtype)


Points = Array | Design


def as_design_or_points(x: Numbers, name: str) -> Points:
    return x if isinstance(x, Design) else as_points(x, name)


def schema_of(x: Points) -> Schema | None:
    return x.schema if isinstance(x, Design) else None


def values_of(
    x: Points, origin: np.ndarray | float = 0.0, picked: Sequence[int] | None = None
) -> Array:
    """The `picked` columns of `x` less `origin`. Two origins cancel in float64, on the host."""
    stored, shift = (x.shifted, x.schema.origin - origin) if isinstance(x, Design) else (x, -origin)
    columns = np.arange(np.size(shift)) if picked is None else np.array(picked, int)
    if isinstance(x, Design) and float_type() == np.float32:
        for column in columns[(np.abs(shift) * 1e-7 > 1e-3 * x.schema.span)[columns]]:
            raise ValueError(
                f"{x.names[column]!r} varies too little around its size for float32 to resolve, "
                "except beside an intercept. Use center(x), or turn on jax_enable_x64."
            )
    values = stored + np.asarray(shift, float_type()) if np.any(shift) else stored
    return values if picked is None else values[:, columns]


def stored_values(x: Points) -> Array:
    return jax.tree.leaves(x)[0]


def refuse_factors(x: Points, learner: str) -> None:
    if isinstance(x, Design) and x.schema.factors:
        raise ValueError(
            f"{learner} cannot fit {x.schema.factors[0].term}. Use bv.GLM with `k`, or a plain factor."
        )
