"""Regression trees."""

import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, PyTree

from bvjax._base.arrays import SAFE, as_count, finite_or_zero, is_traced, to_device
from bvjax._base.pytree import evolve, signature, static
from bvjax._base.status import Status, unless_invalid
from bvjax._core.data import Data
from bvjax._core.design import Points, stored_values
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._families.families import Gaussian, PowerFamily
from bvjax._families.family import Family, as_family
from bvjax._kernels import backend
from bvjax._kernels.batching import map_each
from bvjax._kernels.codes import sum_by_codes
from bvjax._kernels.sums import first_place
from bvjax._kernels.tangents import with_absent_rows
from bvjax._learners.learner import Learner
from bvjax._learners.path import Fits, Path
from bvjax._solvers.trees.bins import RUN
from bvjax._solvers.trees.histogram import Histogram
from bvjax._solvers.trees.sorted_rows import SortedRows
from bvjax._solvers.trees.splits import Rule, Splits, parents

_MOST_DEPTH = 64
_MOST_ROWS = 2**24  # float32 counts them exactly

Index = SortedRows | Histogram  # of the values of `x`, which all fits to it can share


class TreeModel(Model):
    """Each leaf predicts the weighted mean of its rows."""

    _splits: Splits
    _means: Array
    _family: Family = static()

    @property
    def family(self) -> Family:
        return self._family

    def mean(self, x: Points, offset: Array | None) -> Array:
        means = jnp.take(self._means, self._splits.leaves(_matrix(self._layout, x)), mode="clip")
        if offset is None:
            return means
        _require_offsets(self._family)
        return means + offset if self._family == Gaussian() else means * jnp.exp(offset)


class Tree(Learner):
    """Greedy splits, each at the midpoint that lowers the deviance most.

    Args:
        depth: the most splits between the root and a leaf.
        family: whose deviance is lowered. No leaf has its mean on the edge of its range.
        min_leaf: the fewest rows in a leaf, whatever their weights.
    """

    depth: int = static()
    family: Family = static()
    min_leaf: int = static()
    _features: float = static()
    _sizes: tuple[int, ...] | None = static()  # bounds on each column's distinct values, if few

    def __init__(self, depth: int = 3, *, family: Family = Gaussian(), min_leaf: int = 1) -> None:
        depth = as_count(depth, "depth", least=0, most=_MOST_DEPTH)
        family, min_leaf = as_family(family, "family"), as_count(min_leaf, "min_leaf", least=1)
        self._set(depth=depth, family=family, min_leaf=min_leaf, _features=1.0, _sizes=None)

    @property
    def loss(self) -> Family:
        return self.family

    @property
    def batch_size(self) -> int | None:
        return backend.batch_size(on_cpu=1)

    def check(self, data: Data) -> None:
        self.family.require_outcomes(data.y, "y", data.prior_weight)

    def init_warm_start(
        self, data: Data, key: Array | None, earlier: PyTree = None
    ) -> tuple[Model, Index]:
        index = self._index(data)
        return self.solve(data, key, index), index

    def specialized(self, x: Points | None = None) -> Tree:
        if x is None or is_traced(x):
            return self
        counts = []
        for column in np.asarray(stored_values(x)).reshape(len(x), -1).T:
            counts.append(_rounded_up(len(np.unique(column))))
            if not _suit_histograms(counts[-1], self.depth, len(x)):
                return self
        # A formula stores only the columns that are not dummies.
        layout = Layout.of(x)
        sizes = np.full(jax.eval_shape(functools.partial(_matrix, layout), x).shape[1], 2)
        sizes[list(layout.schema.loose if layout.schema else range(len(counts)))] = counts
        return evolve(self, _sizes=tuple(sizes.tolist()))

    def _index(self, data: Data) -> Index:
        x, sizes = finite_or_zero(_matrix(Layout.of(data.x), data.x)), self._sizes
        if sizes is None or not _suit_histograms(max(sizes), self.depth, len(x)):
            return SortedRows.of(x)
        if len(sizes) != x.shape[1]:  # an ensemble has drawn some of the columns
            sizes = (max(sizes),) * x.shape[1]
        return Histogram.of(x, sizes, self.depth)

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> TreeModel:
        return self._grow(data, key, warm_start)

    def path_key(self) -> Hashable:
        return signature(evolve(self, depth=0))

    def as_path(self, learners: Sequence[Tree]) -> Path:
        if len(depths := [own.depth for own in learners]) == 1:
            return super().as_path(learners)
        return _Depths(evolve(self, depth=max(depths)), len(depths), to_device(np.array(depths)))

    def _grow(
        self, data: Data, key: Array | None, index: Index | None, depths: Array | None = None
    ) -> TreeModel:
        """The tree, or a stack of its tops down to each of `depths`."""
        if len(data) > _MOST_ROWS:
            raise ValueError(f"Tree takes at most {_MOST_ROWS:,} rows. Merge or sample them.")
        layout, valid = Layout.of(data.x), data.is_valid(self.family) & data.copies.any()
        x, (y, weight) = finite_or_zero(_matrix(layout, data.x)), self._without_offset(data, valid)
        tried = columns_drawn(self._features, x.shape[1])
        # Around one outcome, so that float32 sums keep their digits. An outlier would carry a mean.
        heaviest = first_place(weight == weight.max())
        level = lax.stop_gradient(y[heaviest]) * (self.family == Gaussian())
        y -= level
        rows = lax.stop_gradient((x, y, weight, jnp.where(weight > 0, data.copies, 0)))
        rule = Rule(*rows, self.family, self.depth, self.min_leaf, tried)
        keys = None if key is None or tried == x.shape[1] else jax.random.split(key, self.depth)
        splits, leaf = (index or self._index(data)).grow(rule, keys)

        def leaf_sums(rows: tuple[Splits, Array, Array], weight: Array) -> Array:
            return _sums(rows[2], weight, rows[0].leaves(rows[1]), rule.nodes)

        def model(splits: Splits, leaf: Array) -> TreeModel:
            sums = _sums(y, jnp.where(weight > 0, weight, 0), leaf, rule.nodes)
            size, total = with_absent_rows(leaf_sums, sums, (splits, x, y), weight)
            means = jnp.where(size > 0, level + total / jnp.where(size > 0, size, 1), SAFE)
            is_inside = self.family.means.holds(means).all()
            status = jnp.where(is_inside, Status.OK, Status.SEPARATED)
            status = unless_invalid(valid, status)
            means = jnp.where(is_inside, means, SAFE)
            return TreeModel(status, splits, means, self.family, _layout=layout)

        if depths is None:
            return model(splits, leaf)
        return map_each(lambda depth: model(top := splits.cut_at(depth), top.leaves(x)), depths)

    def _without_offset(self, data: Data, valid: Array) -> tuple[Array, Array]:
        """Outcomes and weights that have the same deviance without it."""
        live = valid & ((data.weight > 0) | data.is_safe_zero_weight(self.family))
        y, weight = jnp.where(live, data.y, SAFE), jnp.where(live, data.weight, 0)
        if data.offset is None:
            return y, weight
        _require_offsets(self.family)
        offset = jnp.where(live, data.offset, 0)
        if isinstance(self.family, PowerFamily):
            return y * jnp.exp(-offset), weight * jnp.exp((2 - self.family.power) * offset)
        return y - offset, weight


class _Depths(Path[Tree]):
    """The deepest tree holds all the others."""

    depths: Int[Array, " learners"]

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        models = self.learner._grow(data, key, warm_start, self.depths)
        return Fits(models.status, lambda *rows: map_each(lambda one: one.mean(*rows), models))

    def init_warm_start(self, data: Data, key: Array) -> tuple[Fits, Index]:
        return self.fit(data, key, index := self.learner._index(data)), index


def is_plain_tree(learner: Learner) -> bool:
    return type(learner).solve is Tree.solve


def drawing_columns(learner: Learner, share: float) -> Learner | None:
    """A tree that draws a `share` of the columns for each split. No other learner can."""
    return evolve(learner, _features=share) if is_plain_tree(learner) else None


def columns_drawn(share: float, width: int) -> int:
    """Rounded up, but not by the rounding of `share` itself."""
    return math.ceil(share * width - 1e-9)


def _sums(y: Array, weight: Array, leaf: Array, nodes: int) -> Array:
    return sum_by_codes([weight, weight * y], leaf[None], 0 * leaf, nodes).T


def _require_offsets(family: Family) -> None:
    if not isinstance(family, Gaussian | PowerFamily):
        raise ValueError(
            f"A Tree under {family} cannot take an offset. Use bv.Boosting, which can."
        )


def _matrix(layout: Layout, x: Points) -> Array:
    """The columns, at least one; and each factor's sum of dummies, to split off its base level."""
    matrix, schema = layout.matrix(x, "Tree"), layout.schema
    for run in schema.runs if schema else ():
        if len(run) > 1:
            matrix = jnp.column_stack([matrix, matrix[:, run.start : run.stop].sum(axis=1)])
    return matrix if matrix.shape[1] else jnp.zeros((len(x), 1))


def _suit_histograms(size: int, depth: int, rows: int) -> bool:
    return max(size, RUN) * parents(depth) <= rows


def _rounded_up(size: int) -> int:
    """To four binary digits, so that like designs share a program."""
    step = 2 ** max(size.bit_length() - 4, 0)
    return -(-size // step) * step
