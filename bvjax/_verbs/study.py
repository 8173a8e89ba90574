"""From learners and samplers to their statistics."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import float_type, without_gradient
from bvjax._base.pytree import evolve, stack
from bvjax._core.moments import mean_of_groups
from bvjax._engine import chunks, memory, shards
from bvjax._engine.reducer import Plan
from bvjax._engine.run import run_chunks
from bvjax._engine.threads import compile_side_by_side, is_new, on_threads
from bvjax._families.family import Family
from bvjax._kernels.compiling import is_transformed, minor_jit, numpy_if_small
from bvjax._kernels.entry import entry_point
from bvjax._learners.lean import first_tried, lean_first
from bvjax._learners.learner import Learner, Path
from bvjax._results.errors import unless_rounded_away
from bvjax._results.terms import Statistics
from bvjax._sources.source import Sampler
from bvjax._verbs.plan import (
    PathReducer,
    RunOptions,
    Streams,
    check_run,
    program_of,
    reference_plan,
    run_fits,
)
from bvjax._verbs.sample import describe_sample, has_too_many_parameters
from bvjax._verbs.score import Reference, Scorer, predict, reference_sums
from bvjax._verbs.validate import Validator

_LEAST_SHARE = 4  # learners
_LEAST_CELLS_TO_SHARE = 2**20


@dataclasses.dataclass(frozen=True)
class Study:
    """One path of learners on one sampler, with a plan. Scored rows past `points` are padding."""

    learners: Sequence[Learner]
    reducer: Scorer | Validator
    plan: Plan
    points: int

    @classmethod
    def of(
        cls,
        learners: Sequence[Learner],
        sampler: Sampler,
        loss: Family,
        streams: Streams,
        options: RunOptions,
        seeds: int,
    ) -> Study:
        check_run(learners, sampler, loss)
        path, points = learners[0].as_path(learners), len(sampler.test)
        options.count(sampler, least=2)
        if sampler.partitions is not None and seeds > 1:
            raise ValueError(
                "KFold gives no variance for `seeds` to part. Use `repeats`, or Bootstrap."
            )
        if learners[0].takes_padding and not is_transformed((learners, sampler, streams)):
            sampler = sampler.padded()
        if sampler.pooled is not None:
            path = evolve(path, learner=path.learner.for_design(sampler.pooled.x))
        kind = Scorer if sampler.partitions is None else Validator
        reducer = kind(path, None, sampler, streams, loss, seeds)
        memory.require_memory(
            2 * reducer.groups * path.size * points * float_type().itemsize,
            f"The sums for {path.size:,} settings at {points:,} points",
            "Sweep fewer settings at a time, or score fewer points.",
        )
        kept = path.size * len(sampler.test) * seeds
        return cls(
            learners, reducer, options.plan(path.learner, sampler, streams, loss, kept), points
        )

    def programs(self) -> Iterator[jax.stages.Traced]:
        """The large programs that `statistics` will call, unless a like study has run before."""
        if is_transformed(reducer := self.reducer) or self.plan.devices is not None:
            return
        if not is_new(reducer, self.plan.chunk):
            return
        if (work := self._pooled_work) is not None:
            yield (pooled := _fit_pooled.trace(first_tried(work)))
            reducer = evolve(reducer, warm_start=pooled.out_info.warm_start)
        yield program_of(reducer, self.plan)

    def statistics(self) -> Statistics:
        """Those of each learner, stacked."""
        pooled = _PooledFits(None, None, None)
        if (work := self._pooled_work) is not None:
            pooled = lean_first(_fit_pooled, work, lambda found: found.status)
        reducer = evolve(self.reducer, warm_start=without_gradient(pooled.warm_start))
        statistics = reducer.statistics(run_fits(reducer, self.plan, lambda sums: sums.outcomes))
        if pooled.means is not None:
            statistics = self._with_real_data(statistics, reducer, pooled.status, *pooled.means)
        if not (sampler := reducer.sampler).knows_truth and sampler.pooled is not None:
            statistics = unless_rounded_away(statistics, sampler.pooled)
        return statistics if len(sampler.test) == self.points else statistics.at_first(self.points)

    @property
    def fills_one_core(self) -> bool:
        reducer, plan = self.reducer, self.plan
        is_one_chunk = plan.chunk == plan.replicates and not is_transformed(reducer)
        return is_one_chunk and _may_share(reducer.path.learner, reducer.sampler, plan.devices)

    @property
    def _pooled_work(self) -> tuple[Path, Sampler, Array] | None:
        path, sampler = self.reducer.path, self.reducer.sampler
        is_needed = sampler.has_reference or path.learner.has_warm_start
        return (
            (path, sampler, self.reducer.streams.init_key) if is_needed and sampler.pooled else None
        )

    def _with_real_data(
        self,
        statistics: Statistics,
        reducer: PathReducer,
        status: Array | None,
        scored: Array,
        fitted: Array,
    ) -> Statistics:
        """With what the fits to the data itself show: the total, and how samples would differ."""
        loss, test, data = reducer.loss, reducer.sampler.test, reducer.sampler.pooled
        assert data is not None
        if (refits := reference_plan(reducer.path.learner, self.plan)).replicates > 1:
            sums = run_chunks(Reference(**vars(reducer)), refits)
        else:
            sums = reference_sums(loss, scored, status, test, 0)
        flags = stack([has_too_many_parameters(learner, data) for learner in self.learners])
        sample = describe_sample(loss, data.with_x(None), fitted)
        sample = evolve(sample, has_too_many_parameters=flags)
        return evolve(statistics, reference=_mean_of_groups(*sums), sample=sample)


@entry_point
def statistics_of(studies: Sequence[Study]) -> list[Statistics]:
    compile_side_by_side(program for study in studies for program in study.programs())
    if len(studies) > 1 and all(study.fills_one_core for study in studies):
        return on_threads([study.statistics for study in studies], shards.count(None))
    return [study.statistics() for study in studies]


def shared_among_cores(
    places: list[int], learner: Learner, sampler: Sampler, options: RunOptions
) -> list[list[int]]:
    """A long path on a few large folds, in equal parts, of which the last may reach back."""
    parts = min(shards.count(None), len(places) // _LEAST_SHARE)
    is_large = len(places) * len(sampler.test) >= _LEAST_CELLS_TO_SHARE
    is_one_chunk = options.chunk is None and options.count(sampler) <= chunks.FEW
    if parts < 2 or not (
        is_large and is_one_chunk and _may_share(learner, sampler, options.devices)
    ):
        return [places]
    size = -(-len(places) // parts)
    return [places[: first + size][-size:] for first in range(0, len(places), size)]


def _may_share(learner: Learner, sampler: Sampler, devices: object) -> bool:
    """Users' code could deadlock in LAPACK, but a learner that takes padding runs none."""
    is_bare = devices is None and not is_transformed((learner, sampler))
    return is_bare and learner.takes_padding and sampler.partitions is not None


class _PooledFits(NamedTuple):
    status: Array | None  # if anything is taken from the fits
    means: tuple[Array, Array] | None  # on real data, at the scored points and at its own rows
    warm_start: PyTree


@minor_jit
def _fit_pooled(work: tuple[Path, Sampler, Array]) -> _PooledFits:
    path, sampler, key = work
    assert sampler.pooled is not None
    if not sampler.has_reference:
        path = evolve(path, learner=path.learner.rough())
    fits, warm_start = path.init_warm_start(sampler.pooled, key)
    if not sampler.has_reference:
        return _PooledFits(None if warm_start is None else fits.status, None, warm_start)
    means = predict(fits, sampler.test), without_gradient(predict(fits, sampler.pooled))
    return _PooledFits(fits.status, means, warm_start)


_mean_of_groups = numpy_if_small(mean_of_groups)
