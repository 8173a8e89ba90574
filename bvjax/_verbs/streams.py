"""The random keys of a run."""

import numpy as np
from jax import Array

from bvjax._base.arrays import Numbers, as_key
from bvjax._base.pytree import Pytree, evolve
from bvjax._core.data import Data
from bvjax._kernels.bits import fold_in, split
from bvjax._sources.source import Sampler


class Streams(Pytree):
    """The independent keys of a run."""

    test_key: Array
    data_key: Array
    fit_key: Array
    init_key: Array
    first: Numbers = 0  # the number of the replicate that has index 0

    @classmethod
    def of(cls, key: Array) -> Streams:
        return cls(*split(as_key(key), 4)).starting_at(0)

    def starting_at(self, first: int) -> Streams:
        return evolve(self, first=np.int32(first))

    def draw(self, sampler: Sampler, index: Array) -> tuple[Data, Array]:
        """A replicate's training set, and the key for fitting it."""
        index += self.first
        return sampler.draw(self.data_key, index), fold_in(self.fit_key, index)

    def redraw(self, sampler: Sampler, index: Array, number: Array) -> tuple[Data, Array]:
        """Likewise, for one of several sets of outcomes on its design."""
        index += self.first
        data = sampler.redraw_outcomes(self.data_key, index, number)
        return data, fold_in(fold_in(self.fit_key, index), number)

    def reference_key(self, index: Array) -> Array:
        return fold_in(self.init_key, index)
