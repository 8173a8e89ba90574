"""Loess in one variable."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import POSITIVE, Numbers, as_count, as_scalar, finite_or_zero, is_traced
from bvjax._base.pytree import evolve, static
from bvjax._base.status import unless_invalid
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._families.families import Gaussian
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace, no_gradient
from bvjax._solvers import loess

_REWEIGHTINGS = 3
_MOST_ROWS = 200_000  # each prediction reads every row


def _parameters(degree: int, span: Numbers) -> Any:
    """About the trace of the smoother: a local polynomial for each span, and the ends."""
    return 1.2 * (degree + 1) / span


class LoessModel(Model):
    """It keeps its training rows, and fits around each point that it is asked for."""

    _x: Array
    _y: Array
    _weight: Array
    _windows: loess.Windows
    _span: Array
    _degree: int = static()

    @property
    def parameters(self) -> Array:
        return self._y

    def with_parameters(self, parameters: Array) -> LoessModel:
        return evolve(self, _y=parameters)

    def mean(self, x: Points, offset: Array | None) -> Array:
        return self.at(self._layout.variable(x, "Loess")) + (0 if offset is None else offset)

    def effective_parameters(self, data: Data) -> Array:
        return _parameters(self._degree, self._span)

    def at(self, points: Array) -> Array:
        rows = self._x, self._y, self._weight
        return loess.smooth(self._degree, rows, (points, self._windows.radius(points)))


class Loess(Learner):
    """R's `loess(surface="direct")`. Rows of weight 0 are absent, and take no place in a window.

    Args:
        span: the share of the rows in each window.
        degree: of the local polynomials: 0, 1 or 2. A window with too few distinct points takes a
            lower one, so that one of zero width averages its ties.
        robust: whether to refit with less weight on outliers, as R's `family="symmetric"` does.
    """

    span: Array
    degree: int = static()
    robust: bool = static()

    def __init__(self, span: Numbers = 0.75, *, degree: int = 2, robust: bool = False) -> None:
        if (degree := as_count(degree, "degree", least=0)) > 2:
            raise ValueError(f"`degree` must be 0, 1 or 2, not {degree}. Narrow `span` instead.")
        self._set(span=as_scalar(span, "span", POSITIVE), degree=degree, robust=bool(robust))

    @property
    def is_linear(self) -> bool:
        return not self.robust

    def most_parameters(self, data: Data) -> float:
        return len(data) if is_traced(self.span) else _parameters(self.degree, float(self.span))

    def check(self, data: Data) -> None:
        if not is_traced((self.span, copies := data.copies)):
            rows = int(np.sum(np.asarray(copies)))
            if rows * float(self.span) < 1 - 1e-5:
                raise ValueError(
                    f"A `span` of {float(self.span):g} holds none of {rows:,} rows. Raise it."
                )

    def solve(self, data: Data, key: Array | None, warm_start: object = None) -> LoessModel:
        if len(data) > _MOST_ROWS:
            raise ValueError(
                f"Loess takes at most {_MOST_ROWS:,} rows. Use a GLM with a spline term."
            )
        layout, copies = Layout.of(data.x), data.copies
        # Each array is made safe on its own, so that those which replicates share stay shared.
        y = data.y_less_offset
        x, weight = map(finite_or_zero, (layout.variable(data.x, "Loess"), data.weight))
        has_window = POSITIVE.holds(self.span) & (loess.neighbours(copies.sum(), self.span) > 0)
        weight, copies = jnp.where(has_window, weight, 1), jnp.where(has_window, copies, 1)
        windows = loess.Windows.of(x, copies, jnp.where(has_window, self.span, 1))
        status = unless_invalid(data.is_valid(Gaussian()) & has_window)
        model = LoessModel(status, x, y, weight, windows, self.span, self.degree, _layout=layout)
        for _ in range(_REWEIGHTINGS * self.robust):
            model = evolve(model, _weight=weight * loess.robustness(y - model.at(x), copies))
        return model

    def search_space(self, name: str, data: Data) -> SearchSpace:
        self.require_settings([name])
        raise no_gradient(name)
