"""Losses that are drawn as a number of claims, and then their size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, xlogy

from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._families.families import Gaussian, NegativeBinomial, Poisson
from bvjax._families.family import Family
from bvjax._kernels.bits import fold_in
from bvjax._sources.outcomes import Outcomes, Ratios

_COUNTS = 96  # over which an expectation is summed, in strides where there could be more
_REACH = 10  # standard deviations


class Compound(Outcomes):
    """Its rows hold the true rate as `y`, and the expected `claims`. `family` is that of a count.

    A mean claim is its expectation times a ratio seen in real rows with about as many claims.
    """

    ratios: Ratios

    @classmethod
    def of(cls, family: Family, data: Data, severity: Array) -> Compound:
        """From the real `data`, and the `severity` that was fitted to its rows."""
        has_claims = np.asarray((sizes := data.severities()).weight) > 0
        claims, y, mean = (
            np.asarray(own, float)[has_claims] for own in (data.claims, sizes.y, severity)
        )
        if not (mean > 0).all():
            raise ValueError("The severity must be positive in every row. Give it a log link.")
        counts = family if isinstance(family, NegativeBinomial) else Poisson()
        return cls(counts, jnp.ones(()), Ratios.of(claims, y / mean))

    def draw(self, key: Array, rows: Data) -> Data:
        mean, exposure = _expected(rows), _exposure(rows)
        claims = jnp.round(exposure * self.family.sample(key, mean / exposure, 1, exposure))
        y = rows.y * claims / mean * self.ratios.draw(fold_in(key, 9), claims)
        return evolve(rows, y=y, claims=claims)

    def variance(self, rows: Data) -> Array:
        return self._expected_deviance(Gaussian(), 0.0, rows)

    def noise(self, loss: Family, rows: Data) -> Array | None:
        power = 0.0 if loss == Gaussian() else getattr(loss, "power", 2)
        return self._expected_deviance(loss, power, rows) if power < 2 else None

    def _expected_deviance(self, loss: Family, power: float, rows: Data) -> Array:
        """That of the rate which a count implies, and that of the sizes around it."""
        of_ratio = self.ratios.mean(loss.unit_deviance(self.ratios.values, jnp.ones(1)))
        rate = jnp.where(rows.y > 0, rows.y, 1)

        def given(claims: Array) -> Array:
            implied = rate * claims / _expected(rows)
            size = jnp.where(claims > 0, implied, 1) ** (2 - power) * (claims > 0)
            return loss.unit_deviance(implied, rate) + size * of_ratio[self.ratios.stratum(claims)]

        return self._over_counts(given, _expected(rows), _exposure(rows))

    def _over_counts(self, term: Callable[[Array], Array], mean: Array, exposure: Array) -> Array:
        spread = jnp.sqrt(exposure * self.family.variance_function(mean / exposure))
        low = lax.stop_gradient(jnp.floor(jnp.maximum(mean - _REACH * spread, 0)))
        stride = lax.stop_gradient(jnp.ceil((mean + _REACH * spread - low) / _COUNTS))

        def log_chance(claims: Array) -> Array:
            if not isinstance(self.family, NegativeBinomial):
                return xlogy(claims, mean) - gammaln(claims + 1)
            shape = self.family.theta * exposure
            return (
                gammaln(claims + shape) - gammaln(claims + 1) + xlogy(claims, mean / (mean + shape))
            )

        @jax.checkpoint
        def add(sums: Array, number: Array) -> tuple[Array, None]:
            claims = low + stride * number
            chance = jnp.exp(log_chance(claims) - log_chance(jnp.floor(mean)))
            return sums + jnp.stack([chance * term(claims), chance]), None

        total, mass = lax.scan(add, jnp.zeros((2, len(mean))), jnp.arange(float(_COUNTS)))[0]
        return total / mass


def _expected(rows: Data) -> Array:
    assert rows.claims is not None
    return jnp.where(rows.claims > 0, rows.claims, 1)


def _exposure(rows: Data) -> Array:
    return jnp.where(rows.exposure > 0, rows.exposure, 1)
