"""Learners that are fitted together."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.pytree import Pytree, static
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.model import Model

if TYPE_CHECKING:
    from bvjax._learners.base import BaseLearner


class Fits(NamedTuple):
    """A path's models of one training set, with the learners along the first axis."""

    status: Array
    mean: Callable[[Points, Array | None], Array]
    squared_error: Array | None = None  # the mean on the training set, if fitting found it anyway


class Path[L: BaseLearner](Pytree):
    """Learners that differ in a setting, as on a regularization path, and so can share work."""

    learner: L
    size: int = static()

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        raise NotImplementedError

    def init_warm_start(self, data: Data, key: Array) -> tuple[Fits, PyTree]:
        return self.fit(data, key, None), None


class Copies(Path):
    """Identical learners, which are fitted once."""

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        return self._fits(solve_from(self.learner, warm_start, data, key))

    def init_warm_start(self, data: Data, key: Array) -> tuple[Fits, PyTree]:
        model, warm_start = self.learner.init_warm_start(data, key)
        return self._fits(model), warm_start

    def _fits(self, model: Model) -> Fits:
        def mean(x: Points, offset: Array | None) -> Array:
            return jnp.broadcast_to(means := model.mean(x, offset), (self.size, *means.shape))

        return Fits(jnp.broadcast_to(model.status, self.size), mean)


def solve_from(learner: BaseLearner, warm_start: PyTree, data: Data, key: Array | None) -> Model:
    """A user's `solve` need not take a warm start."""
    return learner.solve(data, key) if warm_start is None else learner.solve(data, key, warm_start)
