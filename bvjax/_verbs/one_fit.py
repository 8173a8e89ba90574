"""The risk and the statistics of a source that needs only one fit."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import Pytree, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.moments import cause_of, count_causes
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels import tangents
from bvjax._kernels.compiling import bare_jit
from bvjax._kernels.sums import dot
from bvjax._learners.lean import lean_first
from bvjax._learners.learner import Learner
from bvjax._results.terms import Repeats, Statistics
from bvjax._sources.source import Sampler
from bvjax._verbs.checks import check_run, refuse_reml
from bvjax._verbs.deviance import deviances, deviances_of, scoring_of
from bvjax._verbs.validate import HeldOut, validation


class OneFit(Pytree):
    """Leave-one-out deviance or REML, as a mean over the weight of the `data`."""

    learner: Learner
    warm_start: PyTree
    data: Data
    loss: Family = static()
    is_reml: bool = static()

    @classmethod
    def of(cls, learner: Learner, sampler: Sampler, loss: Family) -> OneFit:
        is_reml = sampler.criterion == "reml"
        if is_reml and loss != (learner.loss or Gaussian()):
            raise ValueError("REML is the learner's own likelihood, so it takes no other `loss`.")
        return cls(learner.for_one_fit(sampler.test.x, is_reml), None, sampler.test, loss, is_reml)

    def evaluate(self) -> tuple[Array, tuple[Array, PyTree]]:
        """The criterion; with the count of each status, and a warm start for other settings."""
        model, warm_start = self.learner.init_warm_start(self.data, None, self.warm_start)
        if self.is_reml:
            value = model.reml(self.data) / self.data.weight.sum()
        else:
            held_out = deviances_of(self.loss, model.leave_one_out(self.data), self.data)
            value = dot(held_out, self.data.share)
        status_counts = count_causes(cause_of(model.status, jnp.isfinite(value))[None])
        return value, (status_counts, jax.lax.stop_gradient(warm_start))

    def value(self) -> tuple[Array, Array]:
        return lean_first(_value, self, lambda found: found[1][1:])

    def value_and_gradient(self, leaves: tuple[int, ...]) -> PyTree:
        """`evaluate`, and the gradient in the leaves of these numbers."""
        run = functools.partial(_value_and_gradient, leaves)
        return lean_first(run, self, lambda found: found[0][1][0][1:])


def statistics(learner: Learner, sampler: Sampler, loss: Family, repeats: Repeats) -> Statistics:
    """Those of leaving out each row, with a leading axis of length 1."""
    refuse_reml(sampler)
    if repeats.names or sampler.criterion is None:
        raise ValueError("LeaveOneOut takes no `seeds` or `draws`, and goes with no other source.")
    check_run([learner], sampler, loss)
    work = OneFit.of(learner, sampler, loss)
    sums = lean_first(_held_out, work, lambda found: found.status_counts[:, 1:])
    return validation(scoring_of(sampler, loss), sums)


@bare_jit
def _value(work: OneFit) -> tuple[Array, Array]:
    value, (status_counts, _) = work.evaluate()
    return value, status_counts


@functools.partial(bare_jit, static_argnums=0)
def _value_and_gradient(leaves: tuple[int, ...], work: OneFit) -> PyTree:
    partial, own = tangents.partial_in(OneFit.evaluate, work, leaves)
    return jax.value_and_grad(partial, has_aux=True)(own)


@bare_jit
def _held_out(work: OneFit) -> HeldOut:
    data, model = work.data, work.learner.solve(work.data, None)
    deviance = deviances_of(work.loss, model.leave_one_out(data), data)
    cause = cause_of(model.status, jnp.isfinite(deviance))
    is_scored = (cause == Status.OK).astype(deviance.dtype)
    train_error = dot(finite_or_zero(deviances(work.loss, model.mean, data)), data.share)
    sums = HeldOut(
        deviance=(is_scored * finite_or_zero(deviance))[None],
        scored=is_scored[None],
        train_error=train_error[None],
        count=jnp.ones(1),
        status_counts=count_causes(jnp.where(data.weight == 0, -1, cause)),
    )
    return jax.tree.map(lambda leaf: leaf[None], sums)
