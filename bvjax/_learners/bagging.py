"""Bagging, and so random forests."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import as_count
from bvjax._base.pytree import static
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.layout import Layout
from bvjax._families.family import Family
from bvjax._kernels.batching import map_items
from bvjax._learners.ensemble import (
    MOST_MEMBERS,
    Ensemble,
    EnsembleModel,
    Member,
    as_share,
    first_failure,
)
from bvjax._learners.learner import Learner, as_learner
from bvjax._learners.resampler import Resampler

_FLOATS_AT_ONCE = 2**22


class BaggingModel(EnsembleModel):
    """The arithmetic mean of its members' predictions."""

    @property
    def family(self) -> Family:
        return self._members.model.family

    def means(self, x: Points, offset: Array | None, sizes: Sequence[int]) -> Array:
        return self._averages(lambda member: member.mean(x, offset), sizes)


class Bagging(Ensemble):
    """The mean of `size` fits of `learner`, each to rows or groups drawn with replacement.

    Args:
        rows: how many are drawn, as a share of those that there are.
        features: the share of the columns that each member sees. A `Tree` draws them anew for
            each split, which makes a random forest.
    """

    counted_by: ClassVar[str] = "size"

    size: int = static()

    def __init__(
        self, learner: Learner, size: int, *, rows: float = 1.0, features: float = 1.0
    ) -> None:
        self._set(
            learner=as_learner(learner, "learner"),
            size=as_count(size, "size", least=1, most=MOST_MEMBERS),
            rows=as_share(rows, "rows"),
            features=as_share(features, "features"),
        )

    @property
    def loss(self) -> Family | None:
        return self.learner.loss

    @property
    def is_random(self) -> bool:
        return True

    @property
    def takes_vectors(self) -> bool:
        return self.learner.takes_vectors

    def check(self, data: Data) -> None:
        self.learner.check(data)

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> BaggingModel:
        first, key = jax.random.split(self.require_key(key))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self.size))
        data = self.rows_to_fit(data)
        resampler, warm_start = Resampler.of(data), self.inner_warm_start(data, first)

        def fit(key: Array) -> Member:
            row_key, fit_key = jax.random.split(key)
            return self.fit_member(
                resampler.with_replacement(row_key, self.rows), fit_key, warm_start
            )

        at_once = self.learner.batch_size or max(_FLOATS_AT_ONCE // len(data), 1)
        members = map_items(fit, keys, at_once)
        return BaggingModel(first_failure(members), members, _layout=Layout.of(data.x))
