"""From learners and samplers to their statistics."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import float_type, without_gradient
from bvjax._base.pytree import evolve, stack
from bvjax._core.estimates import mean_of_groups
from bvjax._engine import memory, shards
from bvjax._engine.reducer import Plan
from bvjax._engine.run import run_chunks
from bvjax._engine.threads import compile_side_by_side, is_new, on_threads
from bvjax._families.family import Family
from bvjax._kernels.compiling import is_transformed, numpy_if_small, one_off_jit
from bvjax._kernels.entry import entry_point
from bvjax._learners.lean import first_tried, lean_first
from bvjax._learners.learner import Learner, has_warm_start
from bvjax._learners.path import Path
from bvjax._results.errors import unless_rounded_away
from bvjax._results.terms import Repeats, Statistics
from bvjax._sources.source import Sampler
from bvjax._verbs.checks import check_run
from bvjax._verbs.plan import RunOptions, has_reference, reference_plan
from bvjax._verbs.refits import PathReducer, program_of, run_fits
from bvjax._verbs.sample import describe_sample, has_too_many_parameters
from bvjax._verbs.score import Reference, Scorer, predict, reference_sums
from bvjax._verbs.streams import Streams
from bvjax._verbs.validate import Validator

_PooledWork = tuple[Path, Sampler, Array, Family]


@dataclasses.dataclass(frozen=True)
class Study:
    """One path of learners on one sampler, with a plan. Scored rows past `points` are padding."""

    learners: Sequence[Learner]
    reducer: Scorer | Validator
    plan: Plan
    points: int
    first: int

    @classmethod
    def of(
        cls,
        learners: Sequence[Learner],
        sampler: Sampler,
        loss: Family,
        streams: Streams,
        options: RunOptions,
        repeats: Repeats,
    ) -> Study:
        check_run(learners, sampler, loss)
        points = len(sampler.test)
        options.count(sampler, least=2)
        if sampler.partitions is not None and repeats.names:
            raise ValueError(
                f"Folds give no variance for `{repeats.names[0]}` to part. "
                "Use `repeats`, or another source."
            )
        if learners[0].takes_padding and not is_transformed((learners, sampler, streams)):
            sampler = sampler.padded()
        path = learners[0].specialized(sampler.shared_x).as_path(learners)
        kind = Scorer if sampler.partitions is None else Validator
        reducer = kind(path, None, sampler, streams, loss, repeats)
        memory.require_memory(
            2 * reducer.groups * path.size * points * (loss.width or 1) * float_type().itemsize,
            f"The sums for {path.size:,} settings at {points:,} points",
            "Sweep fewer settings at a time, or score fewer points.",
        )
        kept = path.size * len(sampler.test) * (loss.width or 1) * math.prod(repeats)
        return cls(
            learners,
            reducer,
            options.plan(path.learner, sampler, streams, loss, kept),
            points,
            options.first,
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

    def statistics(self, first: int | None, count: int | None) -> Statistics:
        """Those of each learner, stacked: over all its replicates, or `count` from the `first`."""
        plan = self.plan if count is None else dataclasses.replace(self.plan, replicates=count)
        reducer, of_real_data = self._started
        reducer = evolve(
            reducer, streams=reducer.streams.starting_at(self.first if first is None else first)
        )
        statistics = reducer.statistics(run_fits(reducer, plan, lambda sums: sums.status_counts))
        statistics = evolve(statistics, **of_real_data)
        if not (sampler := reducer.sampler).knows_truth and sampler.pooled is not None:
            statistics = unless_rounded_away(statistics, sampler.pooled)
        return statistics if len(sampler.test) == self.points else statistics.at_first(self.points)

    @functools.cached_property
    def _started(self) -> tuple[Scorer | Validator, dict[str, PyTree]]:
        """The reducer with its warm start, and what the fits to the real data add to statistics."""
        if (work := self._pooled_work) is None:
            return self.reducer, {}
        pooled = lean_first(_fit_pooled, work, lambda found: found.status)
        reducer = evolve(self.reducer, warm_start=without_gradient(pooled.warm_start))
        if not pooled.means:
            return reducer, {}
        return reducer, self._of_real_data(reducer, pooled.status, *pooled.means)

    @property
    def fills_one_core(self) -> bool:
        reducer, plan = self.reducer, self.plan
        is_one_chunk = plan.chunk == plan.replicates and not is_transformed(reducer)
        return is_one_chunk and _may_share(reducer.path.learner, reducer.sampler, plan.devices)

    @property
    def _pooled_work(self) -> _PooledWork | None:
        path, sampler = self.reducer.path, self.reducer.sampler
        work = path, sampler, self.reducer.streams.init_key, self.reducer.loss
        is_needed = has_reference(sampler, self.reducer.loss) or has_warm_start(path.learner)
        return work if is_needed and sampler.pooled else None

    def _of_real_data(
        self,
        reducer: PathReducer,
        status: Array | None,
        scored: Array,
        fitted: Array,
    ) -> dict[str, PyTree]:
        """What the fits to the data itself show: the total, and how samples would differ."""
        loss, test, data = reducer.loss, reducer.sampler.test, reducer.sampler.pooled
        assert data is not None
        if (refits := reference_plan(reducer.path.learner, self.plan, self.first)).replicates > 1:
            sums = run_chunks(Reference(**vars(reducer)), refits)
        else:
            sums = reference_sums(loss, scored, status, test, 0)
        flags = stack([has_too_many_parameters(learner, data) for learner in self.learners])
        sample = describe_sample(loss, data.with_x(None), fitted)
        sample = evolve(sample, has_too_many_parameters=flags)
        return {"reference": _mean_of_groups(*sums), "sample": sample}


@entry_point
def statistics_of(
    studies: Sequence[Study], first: int | None, count: int | None
) -> list[Statistics]:
    compile_side_by_side(program for study in studies for program in study.programs())
    if len(studies) > 1 and all(study.fills_one_core for study in studies):
        return on_threads(
            [functools.partial(study.statistics, first, count) for study in studies],
            shards.count(None),
        )
    return [study.statistics(first, count) for study in studies]


def shared_among_cores(
    places: list[int], learner: Learner, sampler: Sampler, options: RunOptions
) -> list[list[int]]:
    """A long path on a few large folds, in a part for each core."""
    if options.chunk is not None or not _may_share(learner, sampler, options.devices):
        return [places]
    return shards.split_path(places, len(sampler.test), options.count(sampler))


def _may_share(learner: Learner, sampler: Sampler, devices: object) -> bool:
    """Threads could deadlock in users' LAPACK calls. `takes_padding` implies no user code."""
    is_bare = devices is None and not is_transformed((learner, sampler))
    return is_bare and learner.takes_padding and sampler.partitions is not None


class _PooledFits(NamedTuple):
    status: Array | None  # if anything is taken from the fits
    means: tuple[Array, Array] | None  # on real data, at the scored points and at its own rows
    warm_start: PyTree


@one_off_jit
def _fit_pooled(work: _PooledWork) -> _PooledFits:
    path, sampler, key, loss = work
    assert sampler.pooled is not None
    if not has_reference(sampler, loss):
        path = evolve(path, learner=path.learner.rough())
    fits, warm_start = path.init_warm_start(sampler.pooled, key)
    if not has_reference(sampler, loss):
        return _PooledFits(None if warm_start is None else fits.status, None, warm_start)
    means = predict(loss, fits, sampler.test), without_gradient(predict(loss, fits, sampler.pooled))
    return _PooledFits(fits.status, means, warm_start)


_mean_of_groups = numpy_if_small(mean_of_groups)
