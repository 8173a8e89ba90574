"""How simulated outcomes scatter around their means."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.data import Data
from bvjax._core.families import Gaussian, PowerFamily
from bvjax._core.family import Family
from bvjax._core.pytree import Pytree, static

# The fewest rows whose ratios may stand for those of their weight.
_LEAST_STRATUM = 50
_MOST_STRATA = 50


class Outcomes(Pytree):
    """Draws from a family. Each method takes rows whose `y` is the true mean."""

    family: Family = static()
    dispersion: Array

    def sample(self, key: Array, rows: Data) -> Array:
        return self.family.sample(key, rows.y, self.dispersion, rows.weight)

    def variance(self, rows: Data) -> Array:
        return self.dispersion * self.family.variance_function(rows.y) / _positive(rows.weight)

    def deviance(self, rows: Data) -> Array:
        return self.family.noise(rows.y, self.dispersion, _positive(rows.weight))

    def noise(self, loss: Family, rows: Data) -> Array | None:
        if loss == self.family:
            return self.deviance(rows)
        return self.variance(rows) if loss == Gaussian() else None


class ResampledRatios(Outcomes):
    """The mean times a ratio y / μ seen in a real row of similar weight.

    Claim sizes are too skewed for any Gamma: no one dispersion gives both their deviance and
    their variance. `ratios` is sorted by weight, and has mean 1 in each stratum.
    """

    family: PowerFamily = static()
    ratios: Array
    lightest: Array  # the least weight in each stratum
    first: Array
    size: Array
    second_moment: Array
    mean_deviance: Array

    @classmethod
    def of(cls, family: PowerFamily, data: Data, mu: Array) -> "ResampledRatios":
        weight = np.asarray(data.weight)
        rows = np.flatnonzero(weight > 0)
        rows = rows[np.argsort(weight[rows], kind="stable")]
        weight, ratios = weight[rows], np.asarray(data.y, float)[rows] / np.asarray(mu)[rows]
        first = _strata(weight)
        size = np.diff(first, append=len(rows))

        def means(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values, first) / size

        ratios /= np.repeat(means(ratios), size)
        moments = means((ratios - 1) ** 2), means(np.asarray(family.deviance(ratios, 1), float))
        arrays = map(jnp.asarray, (ratios, weight[first], first, size, *moments))
        return cls(family, jnp.ones(()), *arrays)

    def sample(self, key: Array, rows: Data) -> Array:
        stratum = self._stratum(rows)
        pick = jax.random.randint(key, stratum.shape, 0, self.size[stratum])
        return rows.y * self.ratios[self.first[stratum] + pick]

    def variance(self, rows: Data) -> Array:
        return rows.y**2 * self.second_moment[self._stratum(rows)]

    def deviance(self, rows: Data) -> Array:
        return rows.y ** (2 - self.family.power) * self.mean_deviance[self._stratum(rows)]

    def _stratum(self, rows: Data) -> Array:
        return jnp.sum(rows.weight[:, None] >= self.lightest[1:], axis=1)


def _strata(weight: np.ndarray) -> np.ndarray:
    """Where each stratum of sorted weights starts. Equal weights stay together."""
    least, starts = max(_LEAST_STRATUM, len(weight) // _MOST_STRATA), [0]
    while starts[-1] + 2 * least <= len(weight):
        start = int(np.searchsorted(weight, weight[starts[-1] + least - 1], side="right"))
        if start + least > len(weight):
            break
        starts.append(start)
    return np.array(starts)


def _positive(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1)
