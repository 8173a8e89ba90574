"""The model of a `GLM` under `Categorical`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import aligned
from bvjax._base.pytree import evolve, static
from bvjax._base.status import Status
from bvjax._core.data import refuse_offset
from bvjax._core.design import Points
from bvjax._core.model import Model
from bvjax._families.family import Family
from bvjax._kernels.sums import dot, matvec
from bvjax._learners.features import Features
from bvjax._solvers import softmax
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.problem import Solution


class SoftmaxModel(Model):
    """The probabilities are softmax(intercept + coef·columns). Both sum to 0 over the classes."""

    _features: Features
    _solution: Solution
    _family: Family = static()

    @property
    def family(self) -> Family:
        return self._family

    @property
    def coef(self) -> Array:
        """`(classes, columns)`, in the columns' own units."""
        return self.unless_failed(self._slopes[..., : len(self._features.names)])

    @property
    def effects(self) -> dict[str, Array]:
        """For each `cred` factor, what its levels add to each class."""
        return self._features.by_factor(self.unless_failed(self._slopes))

    @property
    def levels(self) -> dict[str, tuple[Hashable, ...]]:
        """For each of those factors, its levels in the order of `effects`."""
        return {factor.name: factor.levels for factor in self._features.factors}

    @property
    def intercept(self) -> Array:
        origin, centre = self._features.dense_origin(), self._solution.scaling.centre
        centre = jnp.add(*aligned(centre, jnp.pad(origin, (0, centre.shape[-1] - len(origin)))))
        return self.unless_failed(self._by_class[..., 0] - matvec(self._slopes, centre))

    @property
    def aliased(self) -> Array:
        return self._solution.aliased[..., 1 : 1 + len(self._features.names)]

    @property
    def _by_class(self) -> Array:
        coef = self._solution.coef
        contrasts = softmax.contrasts(coef.shape[-2] + 1).astype(coef.dtype)
        return dot(jnp.broadcast_to(contrasts, (*coef.shape[:-2], *contrasts.shape)), coef)

    @property
    def _slopes(self) -> Array:
        return self._by_class[..., 1:] / self._solution.scaling.spread[..., None, :]

    def log_probabilities(self, x: Points, offset: Array | None) -> Array:
        refuse_offset(offset, "Softmax regression")
        scaling, inputs = self._solution.scaling, spelled_out(self._features.inputs(x))
        logs = jax.nn.log_softmax(scaling.predictor(inputs, self._by_class), axis=0)
        is_undetermined = jnp.abs(scaling.predictor(inputs, self._solution.null)) > 1
        return jnp.where(is_undetermined[None], jnp.nan, logs).T

    def mean(self, x: Points, offset: Array | None) -> Array:
        return jnp.exp(self.log_probabilities(x, offset))

    def explanation(self) -> str:
        is_separated = self.status == Status.SEPARATED
        return " Some class has no rows, or the columns part it from the rest." * bool(is_separated)


def spelled_out(x: Inputs) -> Inputs:
    """With a column for every dummy and level."""
    levels = map(jax.nn.one_hot, x.level_codes, x.levels, strict=True)
    return Inputs(jnp.hstack([evolve(x, levels=()).dense(), *levels]))
