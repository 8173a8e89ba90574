"""What bagging and boosting share: an inner learner, and members on some rows and columns."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced
from bvjax._base.pytree import Pytree, evolve, identity, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.design import Points, matrix_of, refuse_factors
from bvjax._core.model import Model
from bvjax._kernels import backend
from bvjax._learners.composite import Composite
from bvjax._learners.learner import Learner
from bvjax._learners.path import Fits, Path, solve_from
from bvjax._learners.tree import columns_drawn, drawing_columns, is_plain_tree

MOST_MEMBERS = 100_000


class Member(Pytree):
    model: Model
    columns: Array | None

    def mean(self, x: Points, offset: Array | None) -> Array:
        return self.model.mean(_some_columns(x, self.columns), offset)


class EnsembleModel(Model):
    """Its first members make the ensemble of any smaller size."""

    _members: Member

    def mean(self, x: Points, offset: Array | None) -> Array:
        return self.means(x, offset, [len(self._members.model.status)])[0]

    def means(self, x: Points, offset: Array | None, sizes: Sequence[int]) -> Array:
        raise NotImplementedError

    def statuses(self, sizes: Sequence[int]) -> Array:
        """Those of the smaller ensembles. Invalid data, unlike a member, fails at every size."""
        is_members = self.status == first_failure(self._members)
        has_failed = jnp.cumsum(self._members.model.status)[np.array(sizes) - 1] > 0
        return jnp.where(is_members & ~has_failed, Status.OK, self.status)

    def explanation(self) -> str:
        failed = np.flatnonzero(self._members.model.status)
        if len(failed) == 0:
            return ""
        first = jax.tree.map(lambda leaf: leaf[failed[0]], self._members.model)
        return f" Member {failed[0]} is the first to fail.{first.explanation()}"

    def _averages(self, term: Callable[[Member], Array], sizes: Sequence[int]) -> Array:
        """The mean of term(member) over the first members, for each of `sizes`."""
        shape = jax.eval_shape(
            lambda each: term(jax.tree.map(lambda leaf: leaf[0], each)), self._members
        ).shape
        counts = np.array(sizes).reshape(-1, *[1] * len(shape))

        # Summed around the first member, so that float32 keeps the others' differences.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add(state: tuple[Array, Array], each: tuple[Member, Array]) -> tuple[Any, None]:
            (first, sums), own = state, term(each[0])[None]
            first = jnp.where(each[1] == 0, lax.stop_gradient(own), first)
            return (first, sums + jnp.where(each[1] < counts, own - first, 0)), None

        start = jnp.zeros((1, *shape)), jnp.zeros((len(sizes), *shape))
        numbers = jnp.arange(len(self._members.model.status))
        first, sums = lax.scan(add, start, (self._members, numbers))[0]
        return first + sums / counts.astype(sums.dtype)


class Ensemble(Composite):
    counted_by: ClassVar[str]  # the setting that gives the number of members

    learner: Learner
    rows: float = static()
    features: float = static()

    @property
    def batch_size(self) -> int | None:
        return backend.batch_size(on_cpu=1)

    def path_key(self) -> Hashable:
        return identity(evolve(self, **{self.counted_by: 0}))

    def as_path(self, learners: Sequence[Self]) -> Path:
        sizes = tuple(getattr(learner, self.counted_by) for learner in learners)
        return _Sizes(evolve(self, **{self.counted_by: max(sizes)}), len(sizes), sizes)

    def rows_to_fit(self, data: Data) -> Data:
        """Only those drawn, where fits run in turn and so gain nothing by sharing `x`.

        Users' code is promised every row.
        """
        ignores_absent = is_plain_tree(self.learner) or self.learner.takes_padding
        return data.drawn_only() if ignores_absent and self.batch_size else data

    def inner_warm_start(self, data: Data, key: Array | None) -> PyTree:
        """What members on all the columns can share."""
        if self.features < 1 and drawing_columns(self.learner, self.features) is None:
            return None
        return self.learner.init_warm_start(*lax.stop_gradient((data, key)))[1]

    def fit_member(self, data: Data, key: Array | None, warm_start: PyTree) -> Member:
        learner = (
            drawing_columns(self.learner, self.features) if self.features < 1 else self.learner
        )
        if learner is not None:
            return Member(solve_from(learner, warm_start, data, key), None)
        assert key is not None
        column_key, key = jax.random.split(key)
        width = math.prod(data.x.shape[1:])
        drawn = jax.random.permutation(column_key, width)[: columns_drawn(self.features, width)]
        data = evolve(data, x=_some_columns(data.x, columns := jnp.sort(drawn)))
        try:
            return Member(self.learner.solve(data, key), columns)
        except ValueError as error:
            raise ValueError(
                f"With `features` below 1, a member sees only some columns, without names. {error}"
            ) from None

    def require_key(self, key: Array | None) -> Array:
        if key is None:
            raise ValueError(f"{type(self).__name__} draws at random, so `fit` needs a `key`.")
        return key


class _Sizes(Path):
    """The largest ensemble holds all the others."""

    sizes: tuple[int, ...] = static()

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        model = self.learner.solve(data, key)
        return Fits(
            model.statuses(self.sizes), lambda x, offset: model.means(x, offset, self.sizes)
        )


def as_share(value: float, name: str) -> float:
    if is_traced(value) or np.ndim(value) or not 0 < value <= 1:
        raise ValueError(f"`{name}` must be a plain number above 0 and at most 1, not {value!r}.")
    return float(value)


def first_failure(members: Member) -> Array:
    status = members.model.status
    return status[jnp.argmax(status != Status.OK)]


def _some_columns(x: Points, columns: Array | None) -> Points:
    if columns is None:
        return x
    refuse_factors(x, "An ensemble with `features` below 1")
    return matrix_of(x)[:, columns]
