"""Credibility: each level's mean, shrunk toward the whole."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import (
    NON_NEGATIVE,
    PROPORTION,
    Numbers,
    as_count,
    as_scalar,
    as_setting,
    is_traced,
)
from bvjax._base.pytree import evolve, static
from bvjax._base.status import unless_invalid
from bvjax._core.data import Data
from bvjax._core.design import Design, Points
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._core.summary import Summary, goodness_of_fit
from bvjax._families.families import Gaussian
from bvjax._host.messages import refuse_rows, suggestion
from bvjax._kernels.entry import entry_point
from bvjax._learners.between import between_variance, overshrinking
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace, breadth, typical
from bvjax._solvers.credibility import LevelSums

_METHODS = ("unbiased", "iterative")
_MOST_LEVELS = 2**24 - 1  # float32 holds every code


class CredibilityModel(Model):
    """premium = z·(the level's mean) + (1 − z)·collective_mean."""

    _z: Array
    _premiums: Array  # the last is the collective mean, which an unseen level gets
    _within: Array | None
    _between: Array | None

    @property
    def z(self) -> Array:
        return self.unless_failed(self._z)

    @property
    def premiums(self) -> Array:
        return self.unless_failed(self._premiums[..., :-1])

    @property
    def collective_mean(self) -> Array:
        return self.unless_failed(self._premiums[..., -1])

    @property
    def within(self) -> Array | None:
        """The variance of an outcome of weight 1 around its level's mean, if it was estimated."""
        return None if self._within is None else self.unless_failed(self._within)

    @property
    def between(self) -> Array | None:
        """The variance of the levels' true means, if it was estimated. It may be negative."""
        return None if self._between is None else self.unless_failed(self._between)

    @property
    def parameters(self) -> Array:
        return self._premiums

    def with_parameters(self, parameters: Array) -> CredibilityModel:
        return evolve(self, _premiums=parameters)

    def accept(self, x: Numbers, name: str) -> Points:
        _require_codes(x := super().accept(x, name), self._z.shape[-1], name)
        return x

    def mean(self, x: Points, offset: Array | None) -> Array:
        codes, is_code = _codes(x, len(self._z))
        return jnp.where(is_code, self._premiums[codes], jnp.nan) + (
            0 if offset is None else offset
        )

    def summarize(self, data: Data) -> Summary:
        z, mu = self._z, self.unless_failed(self.mean(data.x, data.offset))
        rank = z.sum() + 1 - jnp.where(z.any(), jnp.sum(z**2) / z.sum(), 0)
        fit = goodness_of_fit(self.family, data, mu, rank)
        weight = _experience(data, len(z)).weight
        labels = self._layout.schema.factors[0].levels if self._layout.schema else range(len(z))
        error = jnp.where(z > 0, jnp.sqrt(fit.dispersion * z / weight), jnp.nan)
        return Summary(tuple(map(str, labels)), self.premiums, error, *fit, self.family, "identity")

    @entry_point
    def ratings(self, data: Data) -> dict[str, Rating]:
        summary, experience = self.summary(data), _experience(data, len(self._z))
        name = self._layout.schema.factors[0].name if self._layout.schema else "level"
        z, weight, mean = (
            np.asarray(v, float) for v in (self.z, experience.weight, experience.mean)
        )
        with np.errstate(divide="ignore"):
            variance = float(summary.dispersion * summary.overdispersion) / weight
        between = between_variance(mean, variance)
        # The premium's own error, were Z right, and that of the collective mean.
        square = z * np.where(z > 0, variance, 0) + (1 - z) / np.sum(1 / (between + variance))
        error = np.sqrt(square + overshrinking(z, variance, between))
        figures = {"z": z, "estimate": self.premiums, "error": error, "weight": weight}
        figures["own"] = experience.origin + experience.mean
        return {
            name: Rating.of(
                (name,), summary.names, "premium", complement=self.collective_mean, **figures
            )
        }


class Credibility(Learner):
    """Each level's weighted mean gets credibility Z, and the collective mean the rest.

    Args:
        levels: how many there are. `x` holds their codes from 0, or is one `cred` term.
        z: a given Z, or one for each level. The collective mean is then the weighted mean.
        k: gives Z = w / (w + k), for a level of weight w, and the credibility-weighted mean.
        method: with neither, Bühlmann-Straub estimates k, the "unbiased" or "iterative" way.
    """

    levels: int = static()
    z: Array | None
    k: Array | None
    method: str = static()

    def __init__(
        self, levels: int, *, z: Numbers = None, k: Numbers = None, method: str = "unbiased"
    ) -> None:
        if z is not None and k is not None:
            raise ValueError("Pass `z` or `k`, not both: k decides Z. Set the other to None.")
        if method not in _METHODS:
            raise ValueError(f"There is no `method` {method!r}. {suggestion(method, _METHODS)}")
        if method != "unbiased" and (z is not None or k is not None):
            raise ValueError("`method` is a way to estimate k. Leave it out beside `z` or `k`.")
        if (levels := as_count(levels, "levels", least=1)) > _MOST_LEVELS:
            raise ValueError(
                f"`levels` can be at most {_MOST_LEVELS:,}. Renumber those that occur."
            )
        z = None if z is None else as_setting(z, "z", PROPORTION)
        if z is not None and z.shape not in [(), (levels,)]:
            raise ValueError(f"`z` has shape {z.shape}. Pass one value, or one for each level.")
        k = None if k is None else as_scalar(k, "k", NON_NEGATIVE)
        self._set(levels=levels, z=z, k=k, method=method)

    @property
    def is_linear(self) -> bool:
        return self.z is not None or self.k is not None

    @property
    def merges_ties(self) -> bool:
        return self.is_linear

    def most_parameters(self, data: Data) -> float:
        return self.levels

    def check(self, data: Data) -> None:
        _require_codes(data.x, self.levels, "x", data.weight)
        if not self.is_linear and not is_traced((data.x, data.weight)):
            live, (codes, _) = np.asarray(data.weight) > 0, _codes(data.x, self.levels, np)
            if data.count is None and len(np.unique(codes[live])) == live.sum():
                raise ValueError(
                    "Bühlmann-Straub needs a level with two rows, to see the variance within one. "
                    "Pass a row for each period, or give `k`."
                )

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> CredibilityModel:
        is_code = _codes(data.x, self.levels)[1]
        valid = data.is_valid(Gaussian()) & (is_code | (data.prior_weight == 0)).all()
        valid &= (data.weight > 0).any()
        experience, within, between = _experience(data, self.levels), None, None
        if self.z is not None:
            valid &= PROPORTION.holds(self.z).all()
            z, collective = jnp.where(experience.weight > 0, self.z, 0), experience.overall()
            own = z * experience.mean
        elif self.k is not None:
            valid &= NON_NEGATIVE.holds(self.k)
            z, own, collective = experience.shrunk(self.k, jnp.ones(()))
        else:
            valid &= experience.freedom > 0
            within, between = experience.variances(iterate=self.method == "iterative")
            z, own, collective = experience.shrunk(within, jnp.where(between > 0, between, 0))
        premiums = jnp.append(own + (1 - z) * collective, collective)
        status = unless_invalid(valid)
        return CredibilityModel(
            status, z, premiums + experience.origin, within, between, _layout=Layout.of(data.x)
        )

    def search_space(self, name: str, data: Data) -> SearchSpace:
        if name not in ("z", "k"):
            return super().search_space(name, data)
        if getattr(self, other := "k" if name == "z" else "z") is not None:
            raise ValueError(f"`{other}` is given, so `{name}` cannot be tuned. Set it to None.")
        if name == "z":
            return SearchSpace(0.5 if self.z is None else self.z, PROPORTION)
        weight = _experience(data, self.levels).weight
        return SearchSpace(
            0.0 if self.k is None else self.k, NON_NEGATIVE, typical(weight), breadth(weight)
        )


def _codes(x: Points, levels: int, xp: Any = jnp) -> tuple[Array, Array]:
    """Each row's level, and whether it has one. In a design, `levels` stands for an unseen one."""
    if isinstance(x, Design):
        if x.names or [len(factor) for factor in x.schema.factors] != [levels]:
            raise ValueError(
                f"Credibility({levels}) takes a formula of one cred() term with {levels} levels, "
                f"not {x.schema}. For more terms, use bv.GLM with `k`."
            )
        return x.codes_of(x.schema.factors[0]), xp.ones(len(x), bool)
    if math.prod(x.shape[1:]) != 1:
        raise ValueError(f"Credibility takes one column of codes, but `x` has shape {x.shape}.")
    values = xp.asarray(x).reshape(len(x))
    is_code = (values >= 0) & (values < levels) & (values == xp.round(values))
    return xp.where(is_code, values, 0).astype(int), is_code


def _require_codes(x: Points, levels: int, name: str, weight: Any = 1) -> None:
    if not is_traced((x, weight)):
        bad = ~_codes(x, levels, np)[1] & (np.asarray(weight) != 0)
        problem = f"`{name}` must hold whole codes from 0 to {levels - 1}, but does not"
        refuse_rows(bad, problem, "Number the levels from 0, or raise `levels`.", np.ravel(x))


def _experience(data: Data, levels: int) -> LevelSums:
    # Each array is made safe on its own, so that those which replicates share stay shared.
    y = data.y_less_offset
    weight = jnp.where(NON_NEGATIVE.holds(data.weight), data.weight, 0)
    return LevelSums.of(_codes(data.x, levels)[0], y, weight, data.copies.sum(), levels)
