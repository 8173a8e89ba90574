"""The scale at which each penalty starts to affect a linear fit."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import NON_NEGATIVE, to_host
from bvjax._base.namespace import xp
from bvjax._core.data import Data
from bvjax._kernels.compiling import one_off_jit
from bvjax._learners.features import Features
from bvjax._learners.linear import LinearLearner
from bvjax._learners.penalty_matrix import is_matrix
from bvjax._learners.search_space import SearchSpace, breadth, typical
from bvjax._solvers.newton import cold_start
from bvjax._solvers.objective import Objective


class Sizes(NamedTuple):
    """For each coefficient, at the fit of the intercept alone."""

    curvature: Array  # of the deviance
    steepness: Array  # the size of its gradient
    l2: Array


def penalty_space(name: str, value: PyTree, features: Features, sizes: Sizes) -> SearchSpace:
    """The search space of `penalty`, `l1` or `k`, given what `null_sizes` found at k = 1."""
    curvature, steepness, l2 = to_host(sizes)
    if name == "k":
        return _space_of_k(value, features, curvature)
    if name == "penalty" and is_matrix(value):
        ratios = curvature / xp.where(l2 > 0, l2, np.inf)  # it is a multiple that is sought
        return SearchSpace(1.0, NON_NEGATIVE, typical(ratios), breadth(ratios))

    def size_of(own: Array) -> Array:
        return typical(xp.max(own, initial=0) if name == "l1" else own)

    # Beyond the gradient of the deviance, `l1` leaves nothing.
    every = (steepness / 10 if name == "l1" else curvature)[: len(features.names)]
    if isinstance(value, Mapping):
        labels = np.array(features.labels)
        return SearchSpace(
            value, NON_NEGATIVE, {term: size_of(every[labels == term]) for term in value}
        )
    every = every[: features.plain]
    if np.ndim(value):
        return SearchSpace(value, NON_NEGATIVE, xp.where(every > 0, every, 1))
    return SearchSpace(value, NON_NEGATIVE, size_of(every), breadth(every))


def _space_of_k(value: PyTree, features: Features, curvature: Array) -> SearchSpace:
    parts = features.by_factor(curvature)
    for curve, own in features.by_curve(curvature).items():
        roughness = np.array(curve.roughness, curvature.dtype)
        parts[curve.name] = own / np.where(roughness > 0, roughness, np.inf)
    if not parts:
        raise ValueError("`k` belongs to cred() terms, and to ordered() and smooth(). Add one.")
    if value is not None and not isinstance(value, Mapping):
        every = xp.concatenate(list(parts.values()))
        return SearchSpace(value, NON_NEGATIVE, typical(every), breadth(every))
    scales = {name: typical(own) for name, own in parts.items()}
    value = scales | dict(value or {})
    return SearchSpace(value, NON_NEGATIVE, {name: scales.get(name, 1.0) for name in value})


@one_off_jit
def null_sizes(learner: LinearLearner, data: Data) -> Sizes:
    design = (problem := learner.pose(data)[1]).standardize()
    objective = Objective.of(problem, design)
    eta = objective.move(cold_start(objective, problem.intercept)) + objective.offset
    weight = objective.weight * problem.likelihood.expected_curvature(eta)
    score = objective.weight * problem.likelihood.score(objective.y, eta)
    matrix, gradient, level_weight, *_ = design.columns.cross_products(weight, score)
    along = matrix[0] / jnp.where(matrix[0, 0] > 0, matrix[0, 0], 1)
    spread = design.scaling.spread
    curvature = (jnp.diagonal(matrix) - along * matrix[0])[1:] * spread**2
    steepness = jnp.abs(gradient - along * gradient[0])[1:] * spread
    return Sizes(jnp.concatenate([curvature, level_weight]), steepness, problem.penalty.l2)
