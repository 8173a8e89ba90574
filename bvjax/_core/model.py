"""What every fitted model offers. Sources know learners only through this."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.arrays import REAL, Numbers, as_column, is_traced, require
from bvjax._core.blocks import map_blocks
from bvjax._core.data import Data, as_data
from bvjax._core.design import (
    Design,
    Points,
    as_design_or_points,
    matrix_of,
    refuse_factors,
    schema_of,
)
from bvjax._core.entry import entry_point
from bvjax._core.families import Gaussian
from bvjax._core.family import Family
from bvjax._core.functions import current
from bvjax._core.pytree import Pytree, evolve, static
from bvjax._core.status import UNDETERMINED, Status
from bvjax._host import extras
from bvjax._host.labels import column_names
from bvjax._host.messages import listing, refuse_rows
from bvjax._host.schema import Schema

Names = tuple[Any, ...] | None


class Layout(Pytree):
    """What a model's predictors look like: a row's shape, and any formula, names and offset."""

    row_shape: tuple[int, ...] = static()
    schema: Schema | None = static()
    column_names: tuple[Any, ...] | None = static(default=None)
    has_offset: bool = static(default=False)
    offset_name: str | None = static(default=None)

    @classmethod
    def of(cls, x: Points) -> "Layout":
        return cls(x.shape[1:], schema_of(x))

    @classmethod
    def of_data(cls, data: Data) -> "Layout":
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


def _by_name(frame: Any, given: tuple[Any, ...], known: Names, name: str) -> Any:
    """The columns of `frame` that the training data had, in its order."""
    if known is None or known == given:
        return frame
    if len(set(known)) < len(known) or any(given.count(own) != 1 for own in known):
        require_same_columns(known, given, name)
    return frame[list(known)] if hasattr(frame, "loc") else frame.select(list(known))


class Model(Pytree):
    """A fitted model, or a stack of them along leading axes."""

    status: Array
    _layout: Layout

    @property
    def family(self) -> Family:
        return Gaussian()

    @entry_point
    def predict(self, x: Numbers, offset: Numbers = None) -> Array:
        """The mean at each row of `x`, which may be a frame if the training data was one.

        A model that was trained with an offset needs one: `offset`, or else the frame's column.
        A stack of models gives `(replicates, points)`. A model that failed predicts NaN.
        """
        offset, x = self._layout.accept_offset(x, offset), self.accept(x, "x")
        if not isinstance(x, Design):
            require(x, "x", REAL)
        if offset is not None:
            offset = as_column(offset, "offset", len(x))
            require(offset, "offset", REAL, weight=_is_known(x))
        means = _predict(current(self, is_fitted=True), x, offset)
        is_plain = not is_traced(means) and self.status.ndim == 0 and int(self.status) == Status.OK
        if is_plain and (is_nan := np.isnan(np.asarray(means))).any():
            refuse_rows(is_nan & _is_known(x), "The model has no estimate", UNDETERMINED)
        return means

    def trained_on(self, data: Data) -> "Model":
        """The model, knowing the names and the offset that its data had."""
        return evolve(self, _layout=Layout.of_data(data))

    def accept_data(self, data: Data, name: str) -> None:
        self._layout.accept_data(data, name)
        self.accept(data.x, f"{name}.x")

    def accept(self, x: Numbers, name: str) -> Points:
        return self._layout.accept(x, name)

    def mean(self, x: Points, offset: Array | None) -> Array:
        """`predict` for one model, unchecked. Its gradient is finite even if the fit failed."""
        raise NotImplementedError

    @entry_point
    def summary(self, data: Data) -> Any:
        """Coefficients with standard errors, and the deviance and dispersion on `data`."""
        self.accept_data(data, "data")
        self.family.require_outcomes(data.y, "y", data.prior_weight)
        return _summarize(current(self, is_fitted=True), data)

    def summarize(self, data: Data) -> Any:
        """`summary` for one model, unchecked."""
        raise ValueError(
            f"A {type(self).__name__} has no coefficients, and so no summary. "
            "To simulate from it, pass `dispersion`."
        )

    def effective_parameters(self, data: Data) -> Array:
        """The trace of the hat matrix on the training `data`."""
        return data.copies.sum() - self.summarize(data).df_residual

    def ratings(self, data: Data) -> dict[str, Any]:
        """For each factor under credibility, a table of its levels in the training `data`."""
        return {}

    @property
    def parameters(self) -> Array:
        """For a learner that is linear in `y`: the vector through which `y` reaches the means."""
        raise NotImplementedError

    def with_parameters(self, parameters: Array) -> "Model":
        raise NotImplementedError

    def explanation(self) -> str:
        """What more is known of a failure, as sentences that each start with a space."""
        return ""

    def unless_failed(self, values: Array) -> Array:
        """`values`, with NaN for each model that failed."""
        return jnp.where((self.status == Status.OK).T, values.T, jnp.nan).T


def _is_known(x: Points) -> Any:
    """The rows that could be encoded."""
    if not isinstance(x, Design):
        return True
    xp: Any = jnp if is_traced(x) else np
    shifted, codes = xp.asarray(x.shifted), xp.asarray(x.codes)
    return xp.isfinite(shifted).all(axis=1) & (codes >= 0).all(axis=1)


@jax.jit
def _predict(model: Model, x: Points, offset: Array | None) -> Array:
    if model.status.ndim == 0:
        return jnp.where(_is_known(x), model.unless_failed(model.mean(x, offset)), jnp.nan)
    predict_each = jax.vmap(lambda one: _predict(one, x, offset))
    return map_blocks(predict_each, model, 2**22 // max(math.prod(x.shape), len(x), 1))


@jax.jit
def _summarize(model: Model, data: Data) -> Any:
    if model.status.ndim == 0:
        return model.summarize(data)
    return jax.lax.map(lambda one: _summarize(one, data), model)
