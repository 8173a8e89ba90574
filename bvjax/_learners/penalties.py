"""The sizes at which a linear learner's penalties start to tell."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import NON_NEGATIVE
from bvjax._core.data import Data
from bvjax._kernels.compiling import minor_jit
from bvjax._learners.features import Features
from bvjax._learners.linear import LinearLearner
from bvjax._learners.search_space import SearchSpace, breadth, typical
from bvjax._solvers.newton import cold_start
from bvjax._solvers.objective import Objective


def penalty_space(
    name: str, value: PyTree, features: Features, sizes: tuple[Array, Array]
) -> SearchSpace:
    """The search space of `penalty`, `l1` or `k`, given what `null_sizes` found."""
    curvature, steepness = map(np.asarray, sizes)
    if name == "k":
        if not features.factors:
            raise ValueError("`k` belongs to cred() terms, and the model has none. Add one.")
        parts = {factor: np.asarray(own) for factor, own in features.by_factor(sizes[0]).items()}
        if value is None or isinstance(value, Mapping):
            value = {factor: typical(own) for factor, own in parts.items()} | dict(value or {})
        every = np.concatenate(list(parts.values()))
    else:
        # Beyond the gradient of the deviance, `l1` leaves nothing.
        every = (steepness / 10 if name == "l1" else curvature)[: len(features.names)]
        parts = {term: every[np.array(features.terms) == term] for term in features.terms}
    size_of: Any = (lambda own: typical(np.max(own, initial=0))) if name == "l1" else typical
    if isinstance(value, Mapping):
        return SearchSpace(
            value, NON_NEGATIVE, {term: size_of(parts.get(term, ())) for term in value}
        )
    if np.ndim(value):
        return SearchSpace(value, NON_NEGATIVE, np.array(list(map(size_of, every))))
    return SearchSpace(value, NON_NEGATIVE, size_of(every), breadth(every))


@minor_jit
def null_sizes(learner: LinearLearner, data: Data) -> tuple[Array, Array]:
    """The curvature of the deviance in each coefficient, and the size of its gradient there.

    Both are taken at the fit of the intercept alone.
    """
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
    return jnp.concatenate([curvature, level_weight]), steepness
