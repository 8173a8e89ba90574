"""Resampling real data."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import Numbers, is_traced, to_device
from bvjax._base.pytree import evolve, static
from bvjax._core.data import Data, as_data
from bvjax._core.layout import Layout
from bvjax._families.samplers import multinomial
from bvjax._kernels.bits import fold_in
from bvjax._sources.source import Resampling, Sampler, Source


class Bootstrap(Source):
    """Rows of `data`, or its groups, drawn with replacement and scored on `test`."""

    data: Data
    test: Data

    def __init__(self, data: Data, test: Data) -> None:
        Layout.of_data(as_data(data, "data")).accept_data(test, "test")
        if data.y.shape[1:] != test.y.shape[1:]:
            raise ValueError(
                f"`data.y` has shape {data.y.shape}, but `test.y` has shape {test.y.shape}. "
                "Give both the same number of outputs."
            )
        self._set(data=data, test=test)

    def sampler(self, key: Array) -> Sampler:
        data = self.data.for_scoring_on(self.test)
        test, bounds = self.test.scrubbed(), _size_bounds(data)
        if data.groups is None and not is_traced(data.weight) and np.asarray(data.weight).all():
            return _BootstrapSampler(test, data, None, np.int32(len(data)), *bounds)
        units = data.units()
        return _BootstrapSampler(test, data, jnp.asarray(units), units.max() + 1, *bounds)


def _size_bounds(data: Data) -> tuple[int, int | None]:
    """On a resample's rows, and on the distinct ones.

    With unequal groups the first is passed, but seldom. By Hoeffding's inequality, the second is
    passed with probability below 10⁻²¹.
    """
    if (sizes := data.unit_sizes()) is None:
        return len(data), None
    distinct = (1 - (1 - 1 / len(sizes)) ** len(sizes)) * sizes.sum() + 5 * np.linalg.norm(sizes)
    return int(sizes.sum() + 4 * sizes.std() * len(sizes) ** 0.5), int(distinct)


class _BootstrapSampler(Resampling):
    units: Array | None  # what each row is drawn with, or −1; by default each row on its own
    draws: Numbers  # how many units there are
    most_rows: int | None = static()
    most_distinct: int | None = static()

    def draw(self, key: Array, index: Array) -> Data:
        count = multinomial(fold_in(key, index), self.draws, len(self.pooled))
        if self.units is not None:
            count = count[self.units] * (self.units >= 0)
        return evolve(self.pooled.counted(count, self.most_rows), most_distinct=self.most_distinct)

    def padded(self) -> Self:
        longer = evolve(super().padded(), most_rows=None, most_distinct=None)
        if self.units is None:
            return longer
        spare = len(longer.pooled) - len(self.pooled)
        return evolve(longer, units=to_device(np.pad(self.units, (0, spare), constant_values=-1)))
