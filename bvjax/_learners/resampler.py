"""Drawing from a training set that may itself be a resample."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bvjax._base.pytree import Pytree, evolve
from bvjax._core.data import Data
from bvjax._core.groups import renumbered


class Resampler(Pytree):
    """The units to draw from: one for each copy of each row, or of each group."""

    data: Data
    units: Int[Array, " most"]  # each one's row or group; only the first `size` are real
    size: Int[Array, ""]

    @classmethod
    def of(cls, data: Data) -> Resampler:
        copies = data.copies
        if data.groups is not None:
            data = evolve(data, groups=(groups := renumbered(data.groups)))
            copies = jax.ops.segment_max(copies, groups, len(data)).clip(0)
        most = data.most_rows or len(data)
        return cls(
            data, jnp.repeat(jnp.arange(len(data)), copies, total_repeat_length=most), copies.sum()
        )

    def with_replacement(self, key: Array, share: float) -> Data:
        most = max(round(share * len(self.units)), 1)
        drawn = self.units[jax.random.randint(key, (most,), 0, self.size, jnp.int32)]
        is_wanted = jnp.arange(most) < jnp.maximum(jnp.round(share * self.size), 1)
        return self._taken(drawn, is_wanted, most if self.data.groups is None else len(self.units))

    def without_replacement(self, key: Array, share: float) -> Data:
        """Keep each row or group with probability `share`; all, if none was kept."""
        is_real = jnp.arange(len(self.units)) < self.size
        is_kept = is_real & jax.random.bernoulli(key, share, is_real.shape)
        return self._taken(self.units, jnp.where(is_kept.any(), is_kept, is_real), len(self.units))

    def _taken(self, units: Array, is_taken: Array, most: int) -> Data:
        count = jnp.zeros(len(self.data), jnp.int32).at[units].add(is_taken)
        count = count if self.data.groups is None else count[self.data.groups]
        return evolve(self.data, count=count, most_rows=most)
