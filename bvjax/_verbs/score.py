"""Fitting a path of learners to every replicate, and taking the moments of their predictions."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base import xp
from bvjax._base.arrays import float_type, without_gradient
from bvjax._base.pytree import evolve, stack, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.moments import Moments, Replicate, mean_of_groups
from bvjax._engine import memory
from bvjax._engine.reducer import Sum
from bvjax._engine.run import run_chunks
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels.blocks import Block, fold_blocks, map_items, total
from bvjax._kernels.compiling import is_transformed, minor_jit, numpy_if_small
from bvjax._kernels.entry import entry_point
from bvjax._learners.lean import lean_first
from bvjax._learners.learner import Fits, Learner, Path
from bvjax._results.errors import unless_rounded_away
from bvjax._results.terms import Scoring, Statistics
from bvjax._sources.source import Sampler
from bvjax._verbs.deviance import (
    deviances_of,
    rows_per_block,
    scoring_of,
    total_deviance,
)
from bvjax._verbs.plan import PathReducer, RunOptions, Streams, reference_plan, run_fits
from bvjax._verbs.sample import describe_sample, has_too_many_parameters
from bvjax._verbs.validate import Validator

_REFERENCE_GROUPS = 8


class _Scorer(PathReducer):
    """Its state is a `Moments`."""

    seeds: int = static()

    def init(self, size: int) -> Moments:
        return Moments.empty(self.path.size, len(self.sampler.test), with_seeds=self.seeds > 1)

    def update(self, state: Moments, indices: Array, wanted: Array, place: Array) -> Moments:
        return self.add(state, indices, wanted)

    def merge(self, states: Moments) -> Moments:
        return states.merged(self.loss, self.sampler.test.share)

    def differentiable_part(self, state: Moments) -> Sum:
        """Differentiating the moments themselves would keep a copy of them for each chunk."""
        return _AnchoredSums(self, jax.lax.stop_gradient(state.anchor))

    def add(
        self, moments: Moments, indices: Array, wanted: Array, is_anchored: bool = False
    ) -> Moments:
        results = map_items(self._replicate, indices, self.path.learner.batch_size)
        return moments.add(
            self.loss, self.sampler.test.share, indices[0], wanted, results, is_anchored
        )

    def _replicate(self, index: Array) -> Replicate:
        data, key = self.streams.draw(self.sampler, index)
        if self.seeds == 1:
            return _fit(self, data, key)
        keys = jax.random.split(key, self.seeds)
        each = map_items(functools.partial(_fit, self, data), keys, self.path.learner.batch_size)
        return each.over_seeds(self.loss)


def _fit(scorer: _Scorer, data: Data, key: Array) -> Replicate:
    fits = scorer.path.fit(data, key, scorer.warm_start)
    predictions, train_error = _predict(fits, scorer.sampler.test), jnp.zeros(scorer.path.size)
    if scorer.loss == Gaussian() and fits.squared_error is not None:
        train_error = fits.squared_error
    elif scorer.sampler.can_score_training(scorer.loss):
        mean = predictions if scorer.sampler.test_is_design else fits.mean
        weight = data.sum_blocks(lambda rows: total(rows.weight), rows_per_block())
        train_error = total_deviance(scorer.loss, mean, data) / weight
    return Replicate(fits.status, predictions, train_error, None)


class _AnchoredSums(Sum):
    """The parts of the moments that have a gradient, around an anchor that is already known."""

    scorer: _Scorer
    anchor: Array

    def summand(self, indices: Array, wanted: Array) -> dict[str, Array]:
        blank = evolve(self.scorer.init(0), anchor=self.anchor, farthest=self.anchor)
        moments = self.scorer.add(blank, indices, wanted, is_anchored=True)
        return {
            name: getattr(moments, name)
            for name in ("natural", "deviance", "train_error", "seed_variance")
        }


class _Reference(PathReducer, Sum):
    """Fits to the real data under several keys: the sums of their deviances, and their counts."""

    def summand(self, indices: Array, wanted: Array) -> tuple[Array, Array]:
        (index,), data = indices, self.sampler.pooled
        assert data is not None
        fits = self.path.fit(data, self.streams.reference_key(index), self.warm_start)
        test = self.sampler.test
        return _reference_sums(self.loss, _predict(fits, test), fits.status, test, index)


@numpy_if_small
def _reference_sums(
    loss: Family, means: Array, status: Array, test: Data, index: Array
) -> tuple[Array, Array]:
    deviance = deviances_of(loss, means, test) * xp.where(status == Status.OK, 1, np.nan)[:, None]
    is_member = np.arange(_REFERENCE_GROUPS)[:, None, None] == index % _REFERENCE_GROUPS
    return deviance[None] * is_member, is_member.astype(deviance.dtype)


@entry_point
def gather_statistics(
    learners: Sequence[Learner],
    sampler: Sampler,
    loss: Family,
    streams: Streams,
    options: RunOptions,
    seeds: int,
) -> Statistics:
    """The statistics of each learner of one path, stacked."""
    points = len(sampler.test)
    if learners[0].takes_padding and not is_transformed((learners, sampler, streams)):
        sampler = sampler.padded()
    statistics = _gather(learners, sampler, loss, streams, options, seeds)
    return statistics if len(sampler.test) == points else statistics.at_first(points)


def _gather(
    learners: Sequence[Learner],
    sampler: Sampler,
    loss: Family,
    streams: Streams,
    options: RunOptions,
    seeds: int,
) -> Statistics:
    path = learners[0].as_path(learners)
    options.count(sampler, least=2)
    if sampler.partitions is not None and seeds > 1:
        raise ValueError(
            "KFold gives no variance for `seeds` to part. Use `repeats`, or Bootstrap."
        )
    points = len(sampler.test)
    groups = Validator.groups(sampler) if sampler.partitions else Moments.groups(points)
    memory.require_memory(
        2 * groups * path.size * points * float_type().itemsize,
        f"The sums for {path.size:,} settings at {points:,} points",
        "Sweep fewer settings at a time, or score fewer points.",
    )
    plan = options.plan(path.learner, sampler, streams, loss, path.size * points * seeds)
    pooled = _PooledFits.of(path, sampler, streams.init_key)
    parts = path, without_gradient(pooled.warm_start), sampler, streams, loss
    if sampler.partitions is not None:
        return Validator(*parts).statistics(plan)
    moments = run_fits(_Scorer(*parts, seeds), plan, lambda moments: moments.outcomes)
    statistics = _statistics(evolve(scoring_of(sampler, loss), seeds=seeds), moments)
    if not sampler.can_score_training(loss):
        statistics = evolve(statistics, estimates=evolve(statistics.estimates, train_error=None))
    if pooled.means is None or (data := sampler.pooled) is None:
        return statistics

    if (refits := reference_plan(path.learner, plan)).replicates > 1:
        sums = run_chunks(_Reference(*parts), refits)
    else:
        sums = _reference_sums(loss, pooled.means[0], pooled.status, sampler.test, 0)
    sample = describe_sample(loss, evolve(data, x=None), pooled.means[1])
    flags = stack([has_too_many_parameters(learner, data) for learner in learners])
    sample = evolve(sample, has_too_many_parameters=flags)
    statistics = evolve(statistics, reference=_mean_of_groups(*sums), sample=sample)
    return unless_rounded_away(statistics, data)


class _PooledFits(NamedTuple):
    status: Array | None  # if anything is taken from the fits
    means: tuple[Array, Array] | None  # on real data, at the scored points and at its own rows
    warm_start: Any

    @classmethod
    def of(cls, path: Path, sampler: Sampler, key: Array) -> _PooledFits:
        if sampler.pooled is None or not (sampler.has_reference or path.learner.has_warm_start):
            return cls(None, None, None)
        return lean_first(_fit_pooled, (path, sampler, key), lambda found: found.status)


@minor_jit
def _fit_pooled(work: tuple[Path, Sampler, Array]) -> _PooledFits:
    path, sampler, key = work
    assert sampler.pooled is not None
    fits, warm_start = path.init_warm_start(sampler.pooled, key)
    if not sampler.has_reference:
        return _PooledFits(None if warm_start is None else fits.status, None, warm_start)
    means = _predict(fits, sampler.test), without_gradient(_predict(fits, sampler.pooled))
    return _PooledFits(fits.status, means, warm_start)


@numpy_if_small
def _statistics(scoring: Scoring, moments: Moments) -> Statistics:
    estimates = moments.estimates(scoring.loss, scoring.share)
    return Statistics(scoring.repeated(len(moments.anchor)), estimates)


_mean_of_groups = numpy_if_small(mean_of_groups)


def _predict(fits: Fits, rows: Data) -> Array:
    def put_block(means: Array, block: Block) -> Array:
        return block.put(means, fits.mean(*block.of((rows.x, rows.offset), axis=0)))

    blank = jnp.zeros((len(fits.status), len(rows)))
    return fold_blocks(put_block, blank, len(rows), rows_per_block())
