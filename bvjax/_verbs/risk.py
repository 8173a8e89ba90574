"""`risk`: the total error alone, with a gradient that costs about as much again."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.pytree import evolve, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.functions import current
from bvjax._core.model import Model
from bvjax._core.moments import cause_of, count_causes
from bvjax._engine.reducer import Plan, Sum
from bvjax._engine.threads import compile_side_by_side, is_new
from bvjax._families.family import Family
from bvjax._families.scales import Votes
from bvjax._kernels import tangents
from bvjax._kernels.compiling import one_off_jit
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, as_learner
from bvjax._results import failures
from bvjax._sources.source import Sampler, Source, as_source
from bvjax._verbs.checks import check_run, loss_of
from bvjax._verbs.deviance import scoring_of, total_deviance
from bvjax._verbs.one_fit import OneFit
from bvjax._verbs.plan import RunOptions, has_reference, reference_plan
from bvjax._verbs.refits import Refits, program_of, run_fits
from bvjax._verbs.scaled import on_one_scale
from bvjax._verbs.streams import Streams


@entry_point
def risk(
    learner: Learner,
    source: Source,
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Array:
    """The `total` of `decompose`, as one differentiable scalar.

    If a replicate fails, it and its gradient are NaN. A gradient through discrete draws raises.
    """
    reducer = Risk.of(learner, source, key, loss)
    if (noise := reducer.noise()) is None:
        raise ValueError(
            f"The noise of this simulation under {reducer.loss.public} cannot be known, so it has "
            "no total. Use decompose(...).explainable, or score by the simulation's own family."
        )
    if reducer.sampler.criterion is not None:
        value, status_counts = OneFit.of(reducer.learner, reducer.sampler, reducer.loss).value()
        failures.warn_of_void_risk(status_counts, reducer.loss)
        return unless_failed(value, status_counts, noise)
    plan = RunOptions(replicates, chunk, devices).plan(
        reducer.learner, reducer.sampler, reducer.streams, reducer.loss
    )
    reducer = reducer.warm_started(reducer.learner)
    if has_reference(reducer.sampler, reducer.loss):
        # The total comes from the fit to the data. Replicates are run only to count failures.
        value, status_counts = _run(reducer.reference(), reference_plan(learner, plan))
        status_counts += _run(lax.stop_gradient(reducer), plan)[1]
    else:
        value, status_counts = _run(reducer, plan)
    failures.warn_of_void_risk(status_counts, reducer.loss)
    return unless_failed(value, status_counts, noise)


class Risk(Refits, Sum):
    """Sums each replicate's mean deviance, without any noise, and counts its status."""

    loss: Family = static()
    is_reference: bool = static(default=False)  # fits to the real data, and not to resamples

    @classmethod
    def of(cls, learner: Learner, source: Source, key: Array, loss: Family | None) -> Risk:
        learner, source = current(as_learner(learner, "learner")), as_source(source, "source")
        streams, loss = Streams.of(key), loss_of([(learner, source)], loss)
        (learner,), loss = on_one_scale(
            [learner], sampler := source.sampler(streams.test_key), loss
        )
        check_run([learner], sampler, loss)
        return cls(learner, None, sampler, streams, loss)

    def reference(self) -> Risk:
        return evolve(self, is_reference=True)

    def noise(self) -> Array | float | None:
        is_included = isinstance(self.loss, Votes) or self.sampler.observed(self.loss.public)
        return (
            _noise(self.sampler, self.loss) if self.sampler.knows_truth and not is_included else 0.0
        )

    def summand(self, indices: Array, wanted: Array) -> tuple[Array, Array]:
        status, deviance = self.each(self._score, indices)
        cause = cause_of(status, jnp.isfinite(deviance))
        ok, folds = wanted & (cause == Status.OK), (self.sampler.partitions or (1, 1))[1]
        mean = jnp.where(ok, deviance, 0).sum() * (folds / self.sampler.test.weight.sum())
        return mean, count_causes(jnp.where(wanted, cause, -1))

    def draw(self, index: Array) -> tuple[Data, Array]:
        if self.is_reference and self.sampler.pooled is not None:
            return self.sampler.pooled, self.streams.reference_key(index)
        return super().draw(index)

    def _score(self, index: Array, model: Model, data: Data) -> tuple[Array, Array]:
        rows = self.sampler.observed(self.loss.public) or self.sampler.scored(index)
        return model.status, total_deviance(self.loss, model.mean, rows)


class _Gradient(Sum):
    """The same sums with their gradient in some leaves. No chunk is kept, or fitted again."""

    risk: Risk
    leaves: tuple[int, ...] = static()

    def summand(
        self, indices: Array, wanted: Array
    ) -> tuple[tuple[Array, Array], dict[int, Array]]:
        def of_risk(risk: Risk) -> tuple[Array, Array]:
            return risk.summand(indices, wanted)

        partial, own = tangents.partial_in(of_risk, self.risk, self.leaves)
        return jax.value_and_grad(partial, has_aux=True)(own)


def value_and_gradient(
    reducer: Risk, leaves: tuple[int, ...], plan: Plan
) -> tuple[tuple[Array, Array], dict[int, Array]]:
    """The sums of `reducer`, and the gradient of the first in its leaves of these numbers."""
    return run_fits(_Gradient(reducer, leaves), plan, lambda state: state[0][1])


def compile_gradient(reducer: Risk, leaves: tuple[int, ...], plan: Plan) -> None:
    """Compile `warm_started` beside `value_and_gradient`, given a placeholder warm start."""

    def programs() -> Iterator[jax.stages.Traced]:
        yield from reducer.warm_start_programs()
        yield program_of(_Gradient(reducer, leaves), plan)

    is_blank = reducer.warm_start is not None
    if is_blank and plan.devices is None and is_new(_Gradient(reducer, leaves), plan.chunk):
        compile_side_by_side(programs())


def mean_risk(reducer: Risk, plan: Plan) -> Array:
    return unless_failed(*_run(reducer, plan), 0.0)


def _run(reducer: Risk, plan: Plan) -> tuple[Array, Array]:
    total, status_counts = _sums(reducer, plan)
    return total / plan.replicates, status_counts


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _sums(reducer: Risk, plan: Plan) -> tuple[Array, Array]:
    return run_fits(reducer, plan, lambda state: state[1])


@functools.partial(_sums.defjvp, symbolic_zeros=True)
def _sums_jvp(plan: Plan, primals: PyTree, changes: PyTree) -> tuple[PyTree, PyTree]:
    moving = tangents.moving(changes)
    (total, status_counts), gradient = value_and_gradient(primals[0], tuple(moving), plan)
    change = sum(jnp.sum(gradient[leaf] * moving[leaf]) for leaf in moving)
    return (total, status_counts), (change, tangents.zero_tangent(status_counts))


@one_off_jit
def _noise(sampler: Sampler, loss: Family) -> Array | None:
    scoring = scoring_of(sampler, loss)
    return None if scoring.noise is None else jnp.sum(scoring.share * scoring.safe(scoring.noise))


@jax.jit
def unless_failed(value: Array, status_counts: Array, noise: Array) -> Array:
    # A factor, since `where` would give a gradient of 0, which looks like an optimum.
    return (value + noise) * jnp.where(status_counts[1:].any(), jnp.nan, 1)
