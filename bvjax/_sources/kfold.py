"""Cross-validation."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from bvjax._base.arrays import SAFE, as_count, is_traced, to_device
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve, static
from bvjax._core.data import Data, as_data
from bvjax._core.design import Design
from bvjax._core.ties import merge_ties, weight_and_mean, weighted
from bvjax._families.family import Family
from bvjax._host.labels import nests
from bvjax._kernels.bits import draw_lots, fold_in
from bvjax._sources.source import Resampling, Sampler, Source

_MOST_LABELS = 10**9  # repeats × rows
_MOST_MERGED_CELLS = 2**25


class KFold(Source):
    """Train on all but one of the shuffled `folds` of `data`, and score the one left out.

    Rows that share a group stay in one fold. Each of the `repeats` shuffles anew.
    """

    data: Data
    folds: int = static()
    repeats: int = static()

    def __init__(self, data: Data, folds: int = 5, *, repeats: int = 1) -> None:
        self._set(
            data=as_data(data, "data"),
            folds=as_count(folds, "folds", least=2),
            repeats=as_count(repeats, "repeats", least=1),
        )
        if self.repeats * len(data) > _MOST_LABELS:
            raise ValueError(f"`repeats` × rows can be at most {_MOST_LABELS:,}. Repeat less.")
        if not is_traced(units := data.units()) and self.folds > (count := units.max() + 1):
            raise ValueError(
                f"`folds` is {folds:,}, but only {count:,} "
                f"{'rows' if data.groups is None else 'groups'} have any weight. Use fewer folds."
            )

    def sampler(self, key: Array) -> Sampler:
        data, units = self.data.scrubbed(), self.data.units()
        with jax.ensure_compile_time_eval():
            lots = draw_lots(fold_in(key, np.arange(self.repeats)), len(data))
        absent = np.arange(len(data)) > units.max()
        order = xp.argsort(xp.where(absent[None], np.uint32(2**32 - 1), lots), stable=True)
        fold = xp.argsort(order)[:, units] % self.folds
        return Folds(
            data,
            data,
            jax.device_put(fold.astype(np.min_scalar_type(self.folds))),
            self.folds,
            self._most_rows(),
        )

    def check_tunable(self, names: Sequence[str]) -> None:
        """Folds say nothing of a factor each of whose levels lies in one group."""
        data, tunes_k = self.data, any(name.rpartition(".")[2] == "k" for name in names)
        if not tunes_k or not isinstance(data.x, Design) or data.groups is None or is_traced(data):
            return
        live = np.asarray(data.weight) > 0
        for factor in data.x.schema.factors:
            if nests(np.asarray(data.groups)[live], np.asarray(data.x.codes_of(factor))[live]):
                raise ValueError(
                    f"With these groups, no held-out level of {factor.term} is seen in training, "
                    "so its k cannot be tuned. Drop the groups, or that term."
                )

    def _most_rows(self) -> int:
        """All but the smallest fold that there could be."""
        if (sizes := self.data.unit_sizes()) is None:
            return self.data.most_rows or len(self.data)
        return int(np.sort(sizes)[len(sizes) // self.folds :].sum())


class Folds(Resampling):
    """Replicate number repeat·folds + f leaves out fold f."""

    fold: Int[Array, "repeats rows"]
    folds: int = static()
    most_rows: int | None = static()

    @property
    def partitions(self) -> tuple[int, int]:
        return len(self.fold), self.folds

    def draw(self, key: Array, index: Array) -> Data:
        return self.pooled.counted(~self._is_held(index), self.most_rows)

    def scored(self, index: Array) -> Data:
        return self.pooled.counted(self._is_held(index))

    def rows_drawn(self) -> PyTree:
        return super().rows_drawn(), self.fold

    def padded(self) -> Self:
        longer = super().padded()
        fold = np.pad(self.fold, ((0, 0), (0, len(longer.pooled) - len(self.pooled))))
        return evolve(longer, fold=to_device(fold), most_rows=None)

    def _is_held(self, index: Array) -> Array:
        return self.fold[index // self.folds] == (index % self.folds).astype(self.fold.dtype)

    def merged(self, loss: Family) -> tuple[Sampler, float]:
        data, (repeats, folds) = self.pooled, self.partitions
        pooled, cell = merge_ties(data)
        cells = len(pooled)
        if 4 * cells > 3 * len(data) or repeats * folds * max(cells, folds) > _MOST_MERGED_CELLS:
            return self, 0.0

        def sums(values: np.ndarray) -> np.ndarray:
            """By replicate and cell: in the fold, and in the other folds."""
            places = (cell + cells * fold.astype(int) for fold in np.asarray(self.fold))
            flat = np.array([np.bincount(own, values, folds * cells) for own in places])
            held = flat.reshape(repeats, folds, cells)
            return np.array([held, (1 - np.eye(folds)) @ held]).reshape(2, -1, cells)

        weight = np.asarray(data.weight, float)
        weights, means = weight_and_mean(sums(weight), sums(weighted(data)))
        # A deviance is that of the cell's mean, plus a part that no prediction changes.
        mean = weighted(data).sum() / weight.sum()
        typical = mean if loss.means.holds(mean) else SAFE
        outcomes = np.where(weight > 0, data.y, typical), np.asarray(means)[0]
        by_row, by_cell = (np.asarray(loss.deviance(y, typical), float) for y in outcomes)
        within = weight @ by_row - np.sum(np.asarray(weights)[0] * by_cell) / repeats
        return _MergedFolds(pooled, pooled, weights, means, folds), within / weight.sum()


class _MergedFolds(Resampling):
    """One row for each distinct `x`, with its weight and mean outside and inside training."""

    weight: Float[Array, "2 replicates cells"]
    y: Float[Array, "2 replicates cells"]
    folds: int = static()

    @property
    def partitions(self) -> tuple[int, int]:
        return self.y.shape[1] // self.folds, self.folds

    def draw(self, key: Array, index: Array) -> Data:
        return self._side(1, index)

    def scored(self, index: Array) -> Data:
        return self._side(0, index)

    def _side(self, side: int, index: Array) -> Data:
        y, weight = (jnp.take(v[side], index, axis=0, mode="clip") for v in (self.y, self.weight))
        return evolve(self.pooled, y=y, prior_weight=weight)
