"""What every fitted model offers. Sources know learners only through this."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import REAL, Numbers, aligned, as_column, is_traced, require, to_host
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import UNDETERMINED, Status
from bvjax._core.data import Data
from bvjax._core.design import (
    Design,
    Points,
)
from bvjax._core.functions import as_fitted
from bvjax._core.layout import Layout
from bvjax._core.rating import Rating
from bvjax._core.summary import Summary
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._host.frame_type import column_names
from bvjax._host.messages import refuse_rows
from bvjax._kernels.blocks import map_blocks
from bvjax._kernels.compiling import one_off_jit
from bvjax._kernels.entry import entry_point


class Model(Pytree):
    """A fitted model, or a stack of them along leading axes."""

    status: Array
    # Unknown until `trained_on` sets it.
    _layout: Layout = dataclasses.field(default=Layout(None, None), kw_only=True)

    @property
    def family(self) -> Family:
        return Gaussian()

    @entry_point
    def predict(self, x: Numbers, offset: Numbers = None) -> Array:
        """The mean at each row of `x`, which may be a frame if the training data was one.

        A model that was trained with an offset needs one: `offset`, or else the frame's column.
        A stack of models gives `(replicates, points)`. A model that failed predicts NaN.
        """
        if isinstance(x, Data):
            raise ValueError("`predict` takes predictors, not a Data. Pass a frame, or data.x.")
        offset, given, x = self._layout.accept_offset(x, offset), x, self.accept(x, "x")
        self = self.for_predicting(given if column_names(given) is None else x)
        if not isinstance(x, Design):
            require(x, "x", REAL)
        if offset is not None:
            offset = as_column(offset, "offset", len(x))
            require(offset, "offset", REAL, weight=_is_known(x))
        means = _predict(as_fitted(self), x, offset)
        is_plain = (
            not is_traced(means) and np.ndim(self.status) == 0 and int(self.status) == Status.OK
        )
        if is_plain and (is_nan := np.isnan(np.asarray(means))).any():
            remedy = self.explanation().strip() or UNDETERMINED
            refuse_rows(
                is_nan.reshape(len(x), -1).any(axis=1) & _is_known(x),
                "The model has no estimate",
                remedy,
            )
        return means

    def for_predicting(self, x: Numbers) -> Model:
        """Ready for `x` as the user gave it, and so are any models inside it."""

        def is_inner(node: object) -> bool:
            return isinstance(node, Model) and node is not self

        def prepared(node: Any) -> Any:
            return node.for_predicting(x) if is_inner(node) else node

        return jax.tree.map(prepared, self, is_leaf=is_inner)

    def trained_on(self, data: Data) -> Model:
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

    def log_probabilities(self, x: Points, offset: Array | None) -> Array | None:
        """Each class's log-probability, if the model has that more exactly than its `mean`."""
        return None

    @entry_point
    def summary(self, data: Data) -> Summary:
        """Coefficients with standard errors, and the deviance and dispersion on `data`."""
        self.accept_data(data, "data")
        self.family.require_outcomes(data.y, "y", data.prior_weight)
        return _summarize(as_fitted(self), data)

    def summarize(self, data: Data) -> Summary:
        """`summary` for one model, unchecked."""
        raise ValueError(
            f"A {type(self).__name__} has no summary. To simulate from it, pass `dispersion`."
        )

    def effective_parameters(self, data: Data) -> Array:
        """The trace of the hat matrix on the training `data`."""
        return data.copies.sum() - self.summarize(data).df_residual

    def leave_one_out(self, data: Data) -> Array:
        """Each training row's mean from a fit without it. See `Learner.for_one_fit`."""
        raise NotImplementedError

    def reml(self, data: Data) -> Array:
        """The negative log marginal likelihood of the training `data`."""
        raise NotImplementedError

    def ratings(self, data: Data) -> dict[str, Rating]:
        """A rating table for each term, from the training `data`."""
        return {}

    @property
    def parameters(self) -> Array:
        """For a learner that is linear in `y`: the vector through which `y` reaches the means."""
        raise ValueError(
            f"`exact` needs {type(self).__name__} to define `parameters` and `with_parameters`."
        )

    def with_parameters(self, parameters: Array) -> Model:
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
    shifted, codes = to_host((x.shifted, x.codes))
    return xp.isfinite(shifted).all(axis=1) & (codes >= 0).all(axis=1)


@jax.jit
def _predict(model: Model, x: Points, offset: Array | None) -> Array:
    if model.status.ndim == 0:
        means = model.unless_failed(model.mean(x, offset))
        is_known, means = aligned(jnp.asarray(_is_known(x)), means.T)
        return jnp.where(is_known, means, jnp.nan).T
    predict_each = jax.vmap(lambda one: _predict(one, x, offset))
    return map_blocks(predict_each, model, 2**22 // max(math.prod(x.shape), len(x), 1))


@one_off_jit
def _summarize(model: Model, data: Data) -> Summary:
    if model.status.ndim == 0:
        return model.summarize(data)
    return jax.lax.map(lambda one: _summarize(one, data), model)
