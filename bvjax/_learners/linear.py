"""The model that `GLM` and `Ridge` both make."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.blocks import dot, inner
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.family import Family
from bvjax._core.links import Likelihood
from bvjax._core.model import Layout, Model
from bvjax._core.pytree import evolve, signature, static
from bvjax._core.status import Status
from bvjax._learners.features import Features
from bvjax._learners.learner import Fits
from bvjax._learners.summary import Summary, goodness_of_fit
from bvjax._solvers.factor import factorize
from bvjax._solvers.problem import Problem, Solution


def pose(
    data: Data, features: Features, penalty: Any, likelihood: Likelihood, intercept: bool
) -> Problem:
    rows = evolve(data, x=features.matrix(data.x), groups=None)
    return Problem(rows, features.per_column(penalty, "penalty"), likelihood, intercept)


class LinearModel(Model):
    """link(mean) = intercept + columns·coef + offset."""

    _features: Features
    _solution: Solution
    _penalty: Array
    _likelihood: Likelihood = static()

    @classmethod
    def of(cls, x: Points, features: Features, problem: Problem, fit: Solution) -> "LinearModel":
        return cls(fit.status, Layout.of(x), features, fit, problem.penalty, problem.likelihood)

    @property
    def family(self) -> Family:
        return self._likelihood.family

    @property
    def coef(self) -> Array:
        """One coefficient for each column, in the column's own units."""
        return self.unless_failed(self._slopes)

    @property
    def intercept(self) -> Array:
        shift = jnp.sum(self._slopes * self._centre, axis=-1)
        return self.unless_failed(self._solution.coef[..., 0] - shift)

    @property
    def aliased(self) -> Array:
        """Which columns depend on earlier ones, and so have coefficient 0."""
        return self._solution.aliased[..., 1:]

    @property
    def iterations(self) -> Array:
        return self._solution.iterations

    @property
    def _slopes(self) -> Array:
        return self._solution.coef[..., 1:] / self._solution.scaling.spread

    @property
    def _centre(self) -> Array:
        return self._solution.scaling.centre + self._features.column_origin()

    @property
    def _names(self) -> tuple[str, ...]:
        return ("Intercept", *self._features.names)

    @property
    def parameters(self) -> Array:
        return self._solution.coef

    def with_parameters(self, parameters: Array) -> "LinearModel":
        return evolve(self, _solution=evolve(self._solution, coef=parameters))

    def mean(self, x: Points, offset: Array | None) -> Array:
        matrix, level = self._features.matrix(x), self._solution.coef[..., 0]
        centre = self._solution.scaling.centre
        if matrix.dtype == jnp.float64:  # precise enough to spare a centred copy of the matrix
            level -= dot(self._slopes, centre)
        else:
            matrix -= centre
        eta = level[..., None] + inner(self._slopes, matrix)
        eta += 0 if offset is None else offset
        return self._likelihood.link.inverse(jnp.where(self.status[..., None] == Status.OK, eta, 1))

    def culprits(self) -> list[str]:
        return [self._names[i] for i in np.flatnonzero(self._solution.blamed)]

    def summarize(self, data: Data) -> Summary:
        scaling, likelihood = self._solution.scaling, self._likelihood
        problem = pose(data, self._features, self._penalty, likelihood, scaling.intercept)
        information = problem.hessian(scaling, self._solution.coef, expected=True)
        factor = factorize(information, ~self._solution.aliased)
        # A penalized column spends only part of a degree of freedom.
        shrinkage = dot(scaling.penalties(self._penalty), factor.whitening**2).sum()
        mu = self.unless_failed(self.mean(data.x, data.offset))
        fit = goodness_of_fit(self.family, data, mu, factor.kept.sum() - shrinkage)

        slopes = factor.whitening[1:] / scaling.spread[:, None]
        roots = jnp.vstack([factor.whitening[0] - dot(self._centre, slopes), slopes])
        error = jnp.where(factor.kept, jnp.sqrt(fit[1] * jnp.sum(roots**2, axis=1)), jnp.nan)
        coef, shown = jnp.append(self.intercept, self.coef), slice(not scaling.intercept, None)
        error = self.unless_failed(error[shown])
        names = self._names[shown]
        return Summary(names, coef[shown], error, *fit, self.family, likelihood.link_name)


def all_but_penalty(learner: Any) -> Hashable:
    """A cohort key that is equal for linear learners which differ only in their penalty."""
    return signature(learner), *map(id, jax.tree.leaves(learner.basis))


def penalty_fits(x: Points, features: Features, problem: Problem, solutions: Solution) -> Fits:
    """The fits of one problem under several penalties. They share a scaling, and so a product."""
    scaling = jax.tree.map(lambda leaf: leaf[0], solutions.scaling)
    models = LinearModel.of(x, features, problem, evolve(solutions, scaling=scaling))
    return Fits(models.status, models.mean)
