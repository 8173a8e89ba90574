"""Ridge regression."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from bvjax._core.arrays import NON_NEGATIVE, Numbers, as_scalar
from bvjax._core.data import Data
from bvjax._core.families import Gaussian
from bvjax._core.links import Likelihood
from bvjax._core.pytree import as_pytree, stack, static
from bvjax._learners.features import Features
from bvjax._learners.learner import Cohort, Fits, Learner
from bvjax._learners.linear import LinearModel, pose
from bvjax._solvers import ridge


class Ridge(Learner):
    """Minimizes Σ w·(y − μ)² + penalty·Σ β². The intercept is free.

    There may be more columns than rows. `penalty=0` gives the solution of least norm.
    """

    penalty: Array
    intercept: bool = static()
    basis: Callable[[Array], Array] | None

    def __init__(
        self,
        penalty: Numbers = 1.0,
        *,
        intercept: bool = True,
        basis: Callable[[Array], Array] | None = None,
    ) -> None:
        self._set(
            penalty=as_scalar(penalty, "penalty", NON_NEGATIVE),
            intercept=bool(intercept),
            basis=None if basis is None else as_pytree(basis, "basis"),
        )

    @property
    def is_linear(self) -> bool:
        return True

    def solve(self, data: Data, key: Array | None, head_start: Any = None) -> LinearModel:
        features = Features.of(data.x, self.basis, None, self.intercept)
        penalty = features.per_column(self.penalty, "penalty")
        problem = pose(data, features, penalty, Likelihood(Gaussian(), "identity"), self.intercept)
        return LinearModel.of(data.x, features, problem, ridge.solve(problem))

    def cohort(self, learners: Sequence["Ridge"]) -> Cohort:
        return _Penalties(stack(learners), len(learners))


class _Penalties(Cohort):
    """Under `vmap`, what does not depend on the penalty is computed once."""

    def fit(self, data: Data, key: Array, head_start: Any) -> Fits:
        return Fits.of(jax.vmap(lambda ridge: ridge.solve(data, key))(self.learners))

    def rehearse(self, data: Data, key: Array) -> tuple[Fits, None]:
        return self.fit(data, key, None), None
