"""Generalized linear models."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax

from bvjax._core.arrays import NON_NEGATIVE, Numbers, as_scalar, as_setting
from bvjax._core.data import Data
from bvjax._core.family import Family, as_family
from bvjax._core.links import LINKS, Likelihood
from bvjax._core.pytree import as_pytree, evolve, stack, static
from bvjax._host.messages import suggestion
from bvjax._learners.features import Features
from bvjax._learners.learner import Cohort, Fits, Learner
from bvjax._learners.linear import LinearModel, all_but_penalty, penalty_fits, pose
from bvjax._solvers import glm
from bvjax._solvers.problem import Problem, Solution


class GLM(Learner):
    """Minimizes ½ Σ w·d(y, μ) + ½ Σ penalty·β². The intercept is free.

    Args:
        family: the family whose deviance d is minimized.
        link: "identity", "log", "inverse", "logit", "probit" or "cloglog". By default identity
            for Gaussian, logit for Binomial and log for the rest.
        penalty: a scalar, one value for each column, or a dict by term.
        intercept: whether to fit one.
        basis: a function from `x` to the matrix of columns.
        terms: the terms of the formula to use; by default all.
    """

    family: Family = static()
    link: str | None = static()
    penalty: Array | dict[str, Array]
    intercept: bool = static()
    basis: Callable[[Array], Array] | None
    terms: tuple[str, ...] | None = static()

    def __init__(
        self,
        family: Family,
        *,
        link: str | None = None,
        penalty: Numbers | Mapping[str, Numbers] = 0.0,
        intercept: bool = True,
        basis: Callable[[Array], Array] | None = None,
        terms: Sequence[str] | None = None,
    ) -> None:
        if link is not None and link not in LINKS:
            raise ValueError(f"There is no `link` {link!r}. {suggestion(link, LINKS)}")
        if isinstance(penalty, Mapping):
            penalty = {term: as_scalar(v, "penalty", NON_NEGATIVE) for term, v in penalty.items()}
        else:
            penalty = as_setting(penalty, "penalty", NON_NEGATIVE)
        self._set(
            family=as_family(family, "family"),
            link=link,
            penalty=penalty,
            intercept=bool(intercept),
            basis=None if basis is None else as_pytree(basis, "basis"),
            terms=None if terms is None else (terms,) if isinstance(terms, str) else tuple(terms),
        )

    @property
    def loss(self) -> Family:
        return self.family

    @property
    def is_linear(self) -> bool:
        return self._likelihood.is_least_squares

    @property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self.family, self.link or self.family.default_link)

    def check(self, data: Data) -> None:
        self.family.require_outcomes(data.y, "y", data.prior_weight)

    def solve(self, data: Data, key: Array | None, head_start: Any = None) -> LinearModel:
        features, problem = self.pose(data)
        return LinearModel.of(data.x, features, problem, glm.solve(problem, head_start))

    def rehearse(self, data: Data, key: Array | None) -> tuple[LinearModel, glm.HeadStart]:
        features, problem = self.pose(data)
        solution, pilot = glm.rehearse(problem, design := problem.standardize())
        return LinearModel.of(data.x, features, problem, solution), (design, pilot)

    def pose(self, data: Data) -> tuple[Features, Problem]:
        features = Features.of(data.x, self.basis, self.terms, self.intercept)
        return features, pose(data, features, self.penalty, self._likelihood, self.intercept)

    def cohort_key(self) -> Hashable:
        return all_but_penalty(self)

    def cohort(self, learners: Sequence["GLM"]) -> Cohort:
        if len(learners) == 1:
            return super().cohort(learners)
        return _Penalties(self, len(learners), stack([learner.penalty for learner in learners]))


class _Penalties(Cohort):
    """They share the draws and the standardized design, and then take turns."""

    penalties: Array | dict[str, Array]

    def fit(self, data: Data, key: Array, head_start: Any) -> Fits:
        features, problem = self.learner.pose(data)
        design, pilots = head_start or (None, None)

        def solve(each: tuple[Array, Any]) -> Solution:
            penalty, pilot = each
            return glm.solve(evolve(problem, penalty=penalty), pilot and (design, pilot))

        solutions = lax.map(solve, (self._per_column(features), pilots))
        return penalty_fits(data.x, features, problem, solutions)

    def rehearse(self, data: Data, key: Array) -> tuple[Fits, Any]:
        features, problem = self.learner.pose(data)
        design = problem.standardize()
        solutions, pilots = lax.map(
            lambda penalty: glm.rehearse(evolve(problem, penalty=penalty), design),
            self._per_column(features),
        )
        return penalty_fits(data.x, features, problem, solutions), (design, pilots)

    def _per_column(self, features: Features) -> Array:
        return jax.vmap(lambda penalty: features.per_column(penalty, "penalty"))(self.penalties)
