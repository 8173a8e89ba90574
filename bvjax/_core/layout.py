"""What a model was trained on, against which new predictors are checked."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax import Array

from bvjax._base.arrays import Numbers
from bvjax._base.pytree import Pytree, static
from bvjax._core.data import Data, as_data
from bvjax._core.design import (
    Design,
    Points,
    as_design_or_points,
    matrix_of,
    refuse_factors,
    schema_of,
)
from bvjax._host import extras
from bvjax._host.frame_type import Frame, column_names
from bvjax._host.messages import listing
from bvjax._host.schema import Schema

Names = tuple[Hashable, ...] | None


class Layout(Pytree):
    """What a model's predictors look like: a row's shape, and any formula, names and offset."""

    row_shape: tuple[int, ...] | None = static()  # None if it is not known
    schema: Schema | None = static()
    column_names: tuple[Hashable, ...] | None = static(default=None)
    has_offset: bool = static(default=False)
    offset_name: str | None = static(default=None)

    @classmethod
    def of(cls, x: Points) -> Layout:
        return cls(x.shape[1:], schema_of(x))

    @classmethod
    def of_data(cls, data: Data) -> Layout:
        described = data.column_names, data.offset is not None, data.offset_name
        return cls(data.x.shape[1:], schema_of(data.x), *described)

    def accept_data(self, data: Data, name: str) -> None:
        """Check that `data` is described as the training data was."""
        self.accept(as_data(data, name).x, f"{name}.x")
        require_same_columns(self.column_names, data.column_names, name)
        if self.has_offset and data.offset is None:
            raise ValueError(
                f"The training data has an offset, but `{name}` has none. Give it one, or offset=0."
            )

    def accept_offset(self, x: Numbers, offset: Numbers) -> Numbers:
        """The offset that goes with `x`, which is read from a frame as it was in training."""
        if offset is not None or not self.has_offset:
            return offset
        if self.offset_name in (column_names(x) or ()):
            return extras.load(".frames").read_offset(x, self.offset_name)
        column = f"a frame with the column {self.offset_name!r}, or " * bool(self.offset_name)
        raise ValueError(
            f"The model was trained with an offset. Pass {column}`offset`; offset=0 leaves it out."
        )

    def accept(self, x: Numbers, name: str) -> Points:
        """Convert `x`, and check that its columns mean what the training columns meant."""
        if (names := column_names(x)) is not None:
            if self.schema is not None:
                return Design.from_frame(x, self.schema)
            x = _by_name(x, names, self.column_names, name)
        x = as_design_or_points(x, name)
        if self.schema is not None and isinstance(x, Design):
            self.schema.require_same_coding(x.schema, name)
        elif self.schema is not None and self.schema.factors:
            raise ValueError(
                f"The formula has cred() terms, so `{name}` must be a frame or a design."
            )
        if self.row_shape is None:
            return x
        if x.shape[1:] != self.row_shape and {x.shape[1:], self.row_shape} != {(), (1,)}:
            raise ValueError(
                f"`{name}` has shape {x.shape}, but the training rows have shape "
                f"{('n', *self.row_shape)}. Pass the same columns.".replace("'", "")
            )
        return x

    @property
    def origin(self) -> np.ndarray:
        return np.zeros(1) if self.schema is None else self.schema.origin

    def matrix(self, x: Points, learner: str) -> Array:
        """The columns less `origin`, for a learner that a shift does not change."""
        refuse_factors(x, learner)
        return matrix_of(x, self.origin)

    def variable(self, x: Points, learner: str) -> Array:
        if (matrix := self.matrix(x, learner)).shape[1] != 1:
            raise ValueError(
                f"{learner} takes one variable, but `x` has shape {x.shape}. "
                "Pass one column, or use Ridge with a `basis`."
            )
        return matrix[:, 0]


def require_same_columns(known: Names, given: Names, name: str) -> None:
    if None not in (known, given) and known != given:
        raise ValueError(
            f"`{name}` has the columns {listing(given or ())}, but the training data has "
            f"{listing(known or ())}. Pass the same ones in the same order."
        )


def _by_name(frame: Frame, given: tuple[Hashable, ...], known: Names, name: str) -> Any:
    """The columns of `frame` that the training data had, in its order."""
    if known is None or known == given:
        return frame
    if len(set(known)) < len(known) or any(given.count(own) != 1 for own in known):
        require_same_columns(known, given, name)
    return frame[list(known)] if hasattr(frame, "loc") else frame.select(list(known))
