"""How simulated outcomes scatter around their means."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import to_device
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._core.data import Data
from bvjax._families.classes import Categorical
from bvjax._families.families import Binomial, Gaussian, PowerFamily
from bvjax._families.family import Family
from bvjax._kernels.bits import fold_in
from bvjax._kernels.blocks import sum_by_level

# The fewest rows whose ratios may stand for those of their weight.
_LEAST_STRATUM = 50
_MOST_STRATA = 50


class Outcomes(Pytree):
    """Draws from a family. Each method takes rows whose `y` is the true mean."""

    family: Family = static()
    dispersion: Array

    def draw(self, key: Array, rows: Data) -> Data:
        y = self.family.sample(key, rows.y, self.dispersion, self._by_output(rows.weight, rows))
        return evolve(rows, y=y, claims=None)

    def variance(self, rows: Data) -> Array:
        """Summed over any outputs, as `deviance` is."""
        variance = self.family.variance_function(rows.y).reshape(len(rows), -1).sum(axis=1)
        return self.dispersion * variance / _positive(rows.weight)

    def deviance(self, rows: Data) -> Array:
        weight = self._by_output(_positive(rows.weight), rows)
        return self.family.noise(rows.y, self.dispersion, weight).reshape(len(rows), -1).sum(axis=1)

    def noise(self, loss: Family, rows: Data) -> Array | None:
        if loss == self.family:
            return self.deviance(rows)
        return self.variance(rows) if loss == Gaussian() else None

    def _by_output(self, weight: Array, rows: Data) -> Array:
        is_by_point = rows.y.ndim == 1 or isinstance(self.family, Categorical)
        return weight if is_by_point else jnp.broadcast_to(weight[:, None], rows.y.shape)


class Ratios(Pytree):
    """Real outcomes over their fitted means, sorted by weight and of mean 1 in each stratum."""

    values: Array
    lightest: Array  # the least weight in each stratum
    first: Array
    size: Array

    @classmethod
    def of(cls, weight: np.ndarray, ratios: np.ndarray) -> Ratios:
        order = np.argsort(weight, kind="stable")
        first = _strata(weight := weight[order])
        size, ratios = np.diff(first, append=len(order)), ratios[order]
        ratios /= np.repeat(np.add.reduceat(ratios, first) / size, size)
        return cls(*map(to_device, (ratios, weight[first], first, size)))

    def stratum(self, weight: Array) -> Array:
        return jnp.sum(weight[:, None] >= self.lightest[None, 1:], axis=1)

    def draw(self, key: Array, weight: Array) -> Array:
        stratum = self.stratum(weight)
        pick = jax.random.randint(key, stratum.shape, 0, self.size[stratum])
        return self.values[self.first[stratum] + pick]

    def mean(self, values: Array) -> Array:
        """In each stratum, of a value for each ratio."""
        strata = jnp.repeat(jnp.arange(len(self.size)), self.size, total_repeat_length=len(values))
        return sum_by_level(values, strata, len(self.size)) / self.size.astype(values.dtype)


class ResampledRatios(Outcomes):
    """A claim with some chance, whose size is its mean times a ratio seen at a similar weight.

    Claims are too skewed for any Gamma or Tweedie: no one dispersion gives their share of zeros,
    their deviance and their variance.
    """

    family: PowerFamily = static()
    intensity: Array | None  # of claims, per unit of weight·μ²⁻ᵖ; None if every row has one
    ratios: Ratios

    @classmethod
    def of(cls, family: PowerFamily, data: Data, mu: Array) -> ResampledRatios:
        live = np.asarray(data.weight) > 0
        weight, y, means = (np.asarray(own, float)[live] for own in (data.weight, data.y, mu))
        scale = weight * means ** (2 - family.power)
        intensity = None if y.all() else _intensity(scale, int(np.count_nonzero(y)))
        chance = 1 if intensity is None else -np.expm1(-intensity * scale)
        ratios = Ratios.of(weight[y > 0], (y * chance / means)[y > 0])
        return cls(family, jnp.ones(()), jax.tree.map(jnp.asarray, intensity), ratios)

    def draw(self, key: Array, rows: Data) -> Data:
        y = rows.y / (chance := self._chance(rows)) * self.ratios.draw(key, rows.weight)
        if self.intensity is not None:
            y *= Binomial().sample(fold_in(key, 9), chance)
        return evolve(rows, y=y, claims=None)

    def variance(self, rows: Data) -> Array:
        chance = self._chance(rows)
        return rows.y**2 * (self._mean((self.ratios.values - 1) ** 2, rows) + (1 - chance)) / chance

    def deviance(self, rows: Data) -> Array:
        size = rows.y / (chance := self._chance(rows))
        of_ratio = self.family.unit_deviance(self.ratios.values, jnp.ones(1))
        of_claim = size ** (2 - self.family.power) * self._mean(of_ratio, rows)
        if self.intensity is None:
            return of_claim
        of_claim += self.family.unit_deviance(size, rows.y)
        return chance * of_claim + (1 - chance) * self.family.unit_deviance(0 * size, rows.y)

    def _chance(self, rows: Data) -> Array:
        if self.intensity is None:
            return jnp.ones_like(rows.y)
        claims = self.intensity * _positive(rows.weight) * rows.y ** (2 - self.family.power)
        return jnp.minimum(-jnp.expm1(-claims), 1 - jnp.finfo(claims.dtype).eps)

    def _mean(self, values: Array, rows: Data) -> Array:
        return self.ratios.mean(values)[self.ratios.stratum(rows.weight)]


def _intensity(scale: np.ndarray, claimants: int) -> float:
    """The λ at which Σ(1 − exp(−λ·scale)) is `claimants`. Newton's method rises to it from 0."""
    intensity, shortfall = 0.0, float(claimants)
    while shortfall > 1e-9 * claimants:
        intensity += shortfall / (scale @ np.exp(-intensity * scale))
        shortfall = claimants + np.expm1(-intensity * scale).sum()
    return intensity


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
