"""The table of a fitted model's coefficients."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import SAFE, is_traced
from bvjax._base.pytree import Pytree, static
from bvjax._core.data import Data
from bvjax._core.groups import by_unit
from bvjax._families.family import Family
from bvjax._host import extras
from bvjax._host.tables import Table, Tabular, number
from bvjax._kernels.sums import norm

if TYPE_CHECKING:
    import pandas as pd

_PLAIN_OVERDISPERSION = 1.1


class Summary(Tabular, Pytree):
    """Coefficients, intercept first, with standard errors from the expected information.

    An aliased column has coefficient 0 and standard error NaN, as has one that `l1` holds at 0.
    `z` gives each `cred` factor the credibility of its levels, in the order of `model.levels`,
    and `effect_error` the standard errors of their `model.effects`, against the mean effect.
    `overdispersion`, at least 1, is how far the rows or groups scatter beyond the `dispersion`.
    `df` gives each `smooth` or `ordered` term its effective degrees of freedom.
    """

    names: tuple[str, ...] = static()
    coef: Array
    std_error: Array
    deviance: Array
    dispersion: Array
    df_residual: Array
    overdispersion: Array
    _family: Family = static()
    _link: str = static()
    z: dict[str, Array] = dataclasses.field(default_factory=dict)
    effect_error: dict[str, Array] = dataclasses.field(default_factory=dict)
    level_weight: dict[str, Array] = dataclasses.field(default_factory=dict)  # the h in h / (h + k)
    df: dict[str, Array] = dataclasses.field(default_factory=dict)
    _correlation: Array | None = None

    @property
    def _covariance(self) -> np.ndarray:
        """Of the coefficients of one concrete fit, with 0 for those that have no error."""
        error = np.asarray(self.std_error, float)
        return np.nan_to_num(np.asarray(self._correlation) * np.outer(error, error))

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each coefficient."""
        figures = {"coef": np.asarray(self.coef), "std_error": np.asarray(self.std_error)}
        return extras.load(".tariff").frame_of(("term",), self.names, figures)

    def table(self) -> Table | None:
        if is_traced(self) or self.deviance.ndim:
            return None
        coef = np.asarray(self.coef, float)
        columns = {"coef": coef, "std error": np.asarray(self.std_error)}
        if self.overdispersion > _PLAIN_OVERDISPERSION:
            columns["with overdispersion"] = (
                columns["std error"] * float(self.overdispersion) ** 0.5
            )
        if self._link == "log":
            columns["relativity"] = np.exp(coef)
        rows = [
            [name, *map(number, row)]
            for name, *row in zip(self.names, *columns.values(), strict=True)
            if name.rpartition("[")[0] not in self.df or not name.startswith("smooth(")
        ]
        note = (
            f"Deviance {number(float(self.deviance))} on {float(self.df_residual):,.10g} "
            f"degrees of freedom. Dispersion {number(float(self.dispersion))}."
        )
        factors = [
            f"cred {name}: {len(z):,} levels, with Z from {z.min():.3g} to {z.max():.3g}."
            for name, z in self.z.items()
        ]
        factors += [
            f"{term}: {df:.3g} effective degrees of freedom." for term, df in self.df.items()
        ]
        return Table(f"{self._family}, {self._link} link", ["", *columns], rows, [*factors, note])


class Goodness(NamedTuple):
    deviance: Array
    dispersion: Array
    df_residual: Array
    overdispersion: Array


def goodness_of_fit(family: Family, data: Data, mu: Array, rank: Array) -> Goodness:
    is_safe = data.is_safe_zero_weight(family) & family.means.holds_without_overflow(mu)
    live = (data.weight > 0) | is_safe
    y, mu = jnp.where(live, data.y, SAFE), jnp.where(live, mu, SAFE)
    freedom = data.copies.sum() - rank
    pearson = jnp.sum(data.weight * (y - mu) ** 2 / family.variance_function(mu))
    estimate = jnp.where(freedom > 0, pearson / freedom, jnp.nan)
    dispersion = jnp.ones(()) if family.has_unit_dispersion else estimate
    deviance = jnp.sum(data.weight * family.unit_deviance(y, mu))
    if data.groups is None and not family.has_unit_dispersion:
        return Goodness(deviance, dispersion, freedom, jnp.ones(()))
    # Unlike Pearson's ratio, this one is not carried by rows of tiny exposure.
    residual = by_unit(data.groups, data.weight * (y - mu) / jnp.sqrt(jnp.maximum(data.copies, 1)))
    expected = dispersion * jnp.sum(data.weight * family.variance_function(mu))
    ratio = (norm(residual) / jnp.sqrt(expected)) ** 2 * data.copies.sum() / freedom
    return Goodness(deviance, dispersion, freedom, jnp.where((ratio > 1) & (freedom > 0), ratio, 1))
