"""The levels of a linear model's `cred` factors: their effects, credibility and errors."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._base.arrays import aligned, to_device, to_host
from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._core.rating import Rating
from bvjax._core.summary import Summary
from bvjax._families.links import Likelihood
from bvjax._host.schema import CredTerm
from bvjax._kernels.blocks import sum_by_level
from bvjax._kernels.sums import dot
from bvjax._learners.between import between_variance, overshrinking
from bvjax._learners.features import Features
from bvjax._solvers import inference
from bvjax._solvers.hessian import Hessian, Inverse
from bvjax._solvers.problem import Solution
from bvjax._solvers.scaling import Scaling


def recentred(features: Features, x: Design, weight: Array, fit: Solution) -> Solution:
    """With the effects of each factor summing to 0, as they do at the optimum beside an intercept.

    Only k tells their mean from the intercept, and in float32 a tiny k is lost in rounding. No
    training row's prediction changes, but that of an unseen level does.
    """
    coef, scaling, size = fit.coef, fit.scaling, fit.coef.shape[-1]
    scale = jnp.pad(scaling.per_unit(jnp.ones(size - 1)), (1, 0), constant_values=1)
    centre = jnp.pad(scaling.centre, (1, size - 1 - len(scaling.centre)))
    places = features.by_factor(jnp.arange(1, size))
    for factor in features.factors:
        is_seen = sum_by_level(weight, x.codes_of(factor), len(factor)) > 0
        seen = jnp.zeros(size).at[places[factor.name]].set(is_seen)
        mean = dot(coef, seen * scale) / jnp.maximum(seen.sum(), 1)
        move = (-seen / scale).at[0].set(1 - dot(centre, seen))
        coef += lax.stop_gradient(jnp.multiply(*aligned(mean[..., None], move)))
    return evolve(fit, coef=coef)


def effective_weights(
    features: Features, x: Design, fisher_weight: Array, k: Mapping[str, Array]
) -> dict[str, Array]:
    """The h of each level's credibility h / (h + k): usually its Fisher weight.

    A parent is known only through its children, whose own effects blur it. Its h is then
    Jewell's: the sum of their k·Z.
    """
    factors = {factor.name: factor for factor in features.factors}
    nesting = {pair for pair in x.schema.nesting if set(pair) <= set(factors)}

    def by_level(name: str, values: Array) -> Array:
        return sum_by_level(values, x.codes_of(factors[name]), len(factors[name]))

    def reciprocal(weight: Array) -> Array:
        return jnp.where(weight > 0, 1 / jnp.where(weight > 0, weight, 1), 0)

    effective: dict[str, Array] = {}
    weights = {name: by_level(name, fisher_weight) for name in factors}
    # Children first: a child has more ancestors than any of its parents.
    for name in sorted(factors, key=lambda name: sum(child == name for _, child in nesting))[::-1]:
        below = {child for parent, child in nesting if parent == name}
        variance = own = reciprocal(weights[name])
        for child in sorted(below - {inner for outer, inner in nesting if outer in below}):
            z = effective[child] / (effective[child] + k[child])
            kept = k[child] * z * reciprocal(weights[child])
            rows = fisher_weight * jnp.take(kept, x.codes_of(factors[child]), mode="clip")
            variance += reciprocal(by_level(name, rows)) - own
        effective[name] = reciprocal(variance) if below else weights[name]
    return effective


def effect_variances(
    features: Features, scaling: Scaling, hessian: Hessian, inverse: Inverse
) -> dict[str, Array]:
    """The variance of each effect less its factor's mean effect, at a dispersion of 1."""
    scale = jnp.pad(scaling.per_unit(jnp.ones(len(hessian.l2) - 1)), (1, 0))
    places = features.by_factor(jnp.arange(1, len(scale)))
    shares = [jnp.zeros_like(scale).at[own].set(1 / len(own)) for own in places.values()]
    found = inference.variances_around(hessian, inverse, scale, shares)
    return {name: own[places[name]] for name, own in zip(places, found, strict=True)}


def level_weights(features: Features, name: str, data: Data[Any]) -> np.ndarray:
    factor = next(own for own in features.factors if own.name == name)
    codes = to_host(data.x).codes_of(factor)
    return np.bincount(codes, np.asarray(data.weight, float), len(factor) + 1)[:-1]


def rate_levels(
    effects: Mapping[CredTerm, Array],
    summary: Summary,
    likelihood: Likelihood,
    data: Data,
    mu: Array,
) -> dict[str, Rating]:
    """A table for each factor, from the training rows that have weight and their fitted means."""
    link, weight = likelihood.link.forward, np.asarray(data.weight, float)
    by_row = weight * np.array([np.ones(len(mu)), data.y, mu, _fisher_weight(likelihood, mu)])
    summary, x = jax.device_get((summary, data.x))
    unit = "relativity" if likelihood.link_name == "log" else "effect"

    def rating(factor: CredTerm, effect: np.ndarray) -> Rating:
        codes, size, name = x.codes_of(factor), len(factor), factor.name
        weight, actual, expected, fisher = (np.bincount(codes, own, size) for own in by_row)
        z, error, level_weight = (
            np.asarray(own[name], float)
            for own in (summary.z, summary.effect_error, summary.level_weight)
        )
        with np.errstate(all="ignore"):
            observed, fitted = np.asarray(link(to_device(np.array([actual, expected]) / weight)))
            own = effect + (observed - fitted) * fisher / level_weight
            variance = float(summary.dispersion * summary.overdispersion) / level_weight
            between = between_variance(effect / z, variance)
        square = error**2 * float(summary.overdispersion) + between / size
        error = np.sqrt(square + overshrinking(z, variance, between))
        figures = {"weight": weight, "z": z, "own": own, "estimate": effect, "error": error}
        return Rating.of(factor.columns, factor.levels, unit, complement=0, **figures)

    return {factor.name: rating(factor, np.asarray(own)) for factor, own in effects.items()}


@functools.partial(jax.jit, static_argnums=0)
def _fisher_weight(likelihood: Likelihood, mu: Array) -> Array:
    return likelihood.expected_curvature(likelihood.link.forward(mu))
