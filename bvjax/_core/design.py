"""The predictors made from a frame."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import Numbers, aligned, as_points, float_type, to_device, to_host
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, static
from bvjax._host.frame_type import Frame
from bvjax._host.schema import CredTerm, Schema


class Design(Pytree):
    """A formula's columns. `np.asarray(design)` gives their values, and `names` their names.

    Numbers are stored less `schema.origin`, so that narrowing to float32 keeps their spread. A
    factor, or a curve of few values, is one column of `codes`, which are floats so that `jax.grad`
    accepts a `Data`. The `cred` factors come last there, and are not among the columns. A row of
    weight 0 that cannot be encoded holds NaN, and the code −1.
    """

    shifted: Array
    codes: Array
    schema: Schema = static()

    @classmethod
    def from_frame(cls, frame: Frame, schema: Schema) -> Design:
        """Encode a new frame as the frame behind `schema` was."""
        shifted, codes, runs, tables = schema.encode(frame, float_type())
        return cls.of(shifted, codes, dataclasses.replace(schema, runs=runs, tables=tables))

    @classmethod
    def of(cls, shifted: np.ndarray, codes: np.ndarray, schema: Schema) -> Design:
        return cls(to_device(shifted), to_device(codes), schema)

    def codes_of(self, factor: CredTerm) -> Array:
        """Each row's level, or the number of levels where it is unseen."""
        return self.codes[:, len(self.schema.runs) + self.schema.factors.index(factor)].astype(int)

    def pick(self, picked: np.ndarray) -> Array:
        """Some of the columns, less the schema's origin."""
        schema = self.schema
        run, code, place = np.zeros((3, len(schema.names)), int)
        place[schema.loose] = np.arange(len(schema.loose))
        for number, own in enumerate(schema.runs):
            run[own], code[own] = number, np.arange(1, len(own) + 1)
        if not code[picked].any():
            is_whole = np.array_equal(picked, schema.loose)
            return self.shifted if is_whole else self.shifted[:, place[picked]]
        found = self.codes[:, run[picked]] == code[None, picked].astype(np.float32)
        found = found.astype(self.shifted.dtype)
        for number, table in enumerate(schema.tables):
            if table and (is_own := np.isin(picked, schema.runs[number])).any():
                rows = table.rows[:, (code[picked] - 1) * is_own].astype(found.dtype)
                taken = xp.take(rows, self.codes[:, number].astype(int) - 1, axis=0, mode="clip")
                found = xp.where(is_own[None], taken, found)
        if code[picked].all():
            return found
        return xp.where(code[None, picked] > 0, found, self.shifted[:, place[picked]])

    @property
    def names(self) -> tuple[str, ...]:
        return self.schema.names

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), len(self.names)

    def __len__(self) -> int:
        return len(self.shifted)

    def __getitem__(self, index: Any) -> Design | Array:
        """Some rows are still a design; anything else is plain values."""
        is_rows = not isinstance(index, tuple) and (isinstance(index, slice) or np.ndim(index) == 1)
        return jax.tree.map(lambda leaf: leaf[index], self) if is_rows else values_of(self)[index]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        stored = to_host(self).pick(np.arange(len(self.names)))
        return np.asarray(stored + self.schema.origin, dtype)


Points = Array | Design


def as_design_or_points(x: Numbers, name: str) -> Points:
    return x if isinstance(x, Design) else as_points(x, name)


def schema_of(x: Points) -> Schema | None:
    return x.schema if isinstance(x, Design) else None


def values_of(
    x: Points, origin: np.ndarray | float = 0.0, picked: Sequence[int] | None = None
) -> Array:
    """The `picked` columns of `x` less `origin`. Two origins cancel in float64, on the host."""
    columns = np.arange(x.shape[-1]) if picked is None else np.array(picked, int)
    if not isinstance(x, Design):
        values = (
            jnp.subtract(*aligned(x, np.asarray(origin, float_type()))) if np.any(origin) else x
        )
        return values if picked is None else values[:, columns]
    shift = (x.schema.origin - origin)[columns]
    lost = columns[np.abs(shift) * 1e-7 > 1e-3 * x.schema.span[columns]]
    if float_type() == np.float32 and len(lost):
        raise ValueError(
            f"{x.names[lost[0]]!r} varies too little around its size for float32 to resolve, "
            "except beside an intercept. Use center(x), or turn on jax_enable_x64."
        )
    return values_of(x.pick(columns), -shift)


def matrix_of(x: Points, origin: np.ndarray | float = 0.0) -> Array:
    """The values less `origin`, with one row for each point."""
    return values_of(x, origin).reshape(len(x), math.prod(x.shape[1:]))


def stored_values(x: PyTree) -> Array:
    return jax.tree.leaves(x)[0]


def refuse_factors(x: Points, learner: str) -> None:
    if isinstance(x, Design) and (terms := x.schema.with_strength):
        raise ValueError(
            f"{learner} cannot fit {terms[0].term}. Use bv.GLM with `k`, or a plain term."
        )
