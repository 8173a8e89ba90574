"""Ridge regression."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import NON_NEGATIVE, Numbers, as_floats, as_scalar
from bvjax._base.pytree import evolve, stack, static
from bvjax._core.data import Data
from bvjax._core.design import Points, refuse_factors
from bvjax._core.functions import watched
from bvjax._core.model import Model
from bvjax._families.links import LEAST_SQUARES
from bvjax._learners.features import Features
from bvjax._learners.linear import LinearLearner, LinearModel, penalty_of, pose
from bvjax._learners.path import Fits, Path
from bvjax._learners.penalties import null_sizes, penalty_space
from bvjax._learners.search_space import SearchSpace
from bvjax._solvers import ridge_criteria, ridge_path
from bvjax._solvers.problem import Method, Problem


class RidgeModel(LinearModel):
    def leave_one_out(self, data: Data) -> Array:
        if len(data) > (problem := self._problem(data)).x.width + 1:
            return super().leave_one_out(data)
        return data.y - ridge_criteria.residuals_left_out(problem, self._penalty.l2[0])


class MultiOutputModel(Model):
    """A fit for each output, along the axis before the columns in `coef`."""

    _models: LinearModel

    @property
    def coef(self) -> Array:
        return self._models.coef

    @property
    def intercept(self) -> Array:
        return self._models.intercept

    def mean(self, x: Points, offset: Array | None) -> Array:
        return jax.vmap(lambda model: model.mean(x, offset), out_axes=1)(self._models)


class Ridge(LinearLearner):
    """Minimizes Σ w·(y − μ)² + penalty·Σ β². The intercept is free.

    There may be more columns than rows. `penalty=0` gives the solution of least norm.
    """

    penalty: Array
    intercept: bool = static()
    basis: Callable[[Array], Array] | None
    _method: Method = static()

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
            basis=None if basis is None else watched(basis, "basis"),
            _method=Method(),
        )

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def takes_vectors(self) -> bool:
        return True

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> Model:
        if data.y.ndim > 1:
            models = jax.vmap(lambda y: self._solve(evolve(data, y=y)), 1)(data.y)
            return MultiOutputModel(models.status.max(), models)
        return self._solve(data)

    def _solve(self, data: Data) -> LinearModel:
        features, problem = self.pose(data)
        solutions, _ = ridge_path.solve(problem, as_floats(self.penalty, "penalty")[None])
        return RidgeModel.of(data.x, features, problem, ridge_path.only_one(solutions))

    def for_one_fit(self, x: Points, is_reml: bool) -> Ridge:
        return self

    def spectrum(self, data: Data) -> ridge_criteria.Spectrum:
        return ridge_criteria.Spectrum.of(self.pose(data)[1])

    def search_space(self, name: str, data: Data) -> SearchSpace:
        if name != "penalty":
            return super().search_space(name, data)
        features = self.features(data.x)
        return penalty_space(
            name, self.penalty, features, null_sizes(self, evolve(data, y=jnp.zeros(len(data))))
        )

    def features(self, x: Points) -> Features:
        return Features.of(x, self.basis, None, self.intercept)

    def pose(self, data: Data) -> tuple[Features, Problem]:
        refuse_factors(data.x, "Ridge")
        features = self.features(data.x)
        penalty = penalty_of(features, self.penalty, jnp.zeros(()), None)
        return features, pose(data, features, penalty, LEAST_SQUARES, self.intercept, self._method)

    def as_path(self, learners: Sequence[Ridge]) -> Path:
        return _Penalties(self, len(learners), stack([learner.penalty for learner in learners]))


class _Penalties(Path[Ridge]):
    penalties: Array

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        features, problem = self.learner.pose(data)
        solutions, squared_error = ridge_path.solve(problem, self.penalties)
        models = LinearModel.of(data.x, features, problem, solutions)
        return Fits(models.status, models.mean, squared_error)
