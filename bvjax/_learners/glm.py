"""Generalized linear models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array

from bvjax._core.arrays import NON_NEGATIVE, Numbers, as_scalar, as_setting
from bvjax._core.data import Data
from bvjax._core.family import Family, as_family
from bvjax._core.links import LINKS, Likelihood
from bvjax._core.pytree import as_pytree, static
from bvjax._host.messages import suggestion
from bvjax._learners.features import Features
from bvjax._learners.learner import Learner
from bvjax._learners.linear import LinearModel, pose
from bvjax._solvers import glm
from bvjax._solvers.problem import Problem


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
        features, problem = self._pose(data)
        return LinearModel.of(data.x, features, problem, glm.solve(problem, head_start))

    def rehearse(self, data: Data, key: Array | None) -> tuple[LinearModel, Any]:
        features, problem = self._pose(data)
        solution, pilot = glm.rehearse(problem)
        return LinearModel.of(data.x, features, problem, solution), pilot

    def _pose(self, data: Data) -> tuple[Features, Problem]:
        features = Features.of(data.x, self.basis, self.terms, self.intercept)
        penalty = features.per_column(self.penalty, "penalty")
        return features, pose(data, features, penalty, self._likelihood, self.intercept)
