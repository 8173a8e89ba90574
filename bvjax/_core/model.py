"""What every fitted model offers. Sources know learners only through this."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.arrays import REAL, Numbers, as_column, require
from bvjax._core.blocks import map_blocks
from bvjax._core.data import Data, as_data
from bvjax._core.design import (
    Design,
    Points,
    as_design_or_points,
    matrix_of,
    refuse_factors,
    schema_of,
    stored_values,
)
from bvjax._core.families import Gaussian
from bvjax._core.family import Family
from bvjax._core.pytree import Pytree, static
from bvjax._core.status import Status
from bvjax._host.schema import Schema


class Layout(Pytree):
    """What a model's predictors look like: a row's shape, and their formula if they have one."""

    row_shape: tuple[int, ...] = static()
    schema: Schema | None = static()

    @classmethod
    def of(cls, x: Points) -> "Layout":
        return cls(x.shape[1:], schema_of(x))

    def accept(self, x: Numbers, name: str) -> Points:
        """Convert `x`, and check that its columns mean what the training columns meant."""
        if self.schema is not None and hasattr(x, "columns"):
            return Design.from_frame(x, self.schema)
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


class Model(Pytree):
    """A fitted model, or a stack of them along leading axes."""

    status: Array
    _layout: Layout

    @property
    def family(self) -> Family:
        return Gaussian()

    def predict(self, x: Numbers, offset: Numbers = None) -> Array:
        """The mean at each row of `x`, which may be a frame if the training data was one.

        A stack of models gives `(replicates, points)`. A model that failed predicts NaN.
        """
        x = self.accept(x, "x")
        require(stored_values(x), "x", REAL)
        if offset is not None:
            offset = as_column(offset, "offset", len(x))
            require(offset, "offset", REAL)
        return _predict(self, x, offset)

    def accept(self, x: Numbers, name: str) -> Points:
        return self._layout.accept(x, name)

    def mean(self, x: Points, offset: Array | None) -> Array:
        """`predict` for one model, unchecked. Its gradient is finite even if the fit failed."""
        raise NotImplementedError

    def summary(self, data: Data) -> Any:
        """Coefficients with standard errors, and the deviance and dispersion on `data`."""
        self.accept(as_data(data, "data").x, "data.x")
        self.family.require_outcomes(data.y, "y", data.prior_weight)
        return _summarize(self, data)

    def summarize(self, data: Data) -> Any:
        """`summary` for one model, unchecked."""
        raise ValueError(
            f"A {type(self).__name__} has no coefficients, and so no summary. "
            "To simulate from it, pass `dispersion`."
        )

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


@jax.jit
def _predict(model: Model, x: Points, offset: Array | None) -> Array:
    if model.status.ndim == 0:
        return model.unless_failed(model.mean(x, offset))
    predict_each = jax.vmap(lambda one: _predict(one, x, offset))
    return map_blocks(predict_each, model, 2**22 // max(math.prod(x.shape), len(x), 1))


@jax.jit
def _summarize(model: Model, data: Data) -> Any:
    if model.status.ndim == 0:
        return model.summarize(data)
    return jax.lax.map(lambda one: _summarize(one, data), model)
