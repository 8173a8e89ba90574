"""Fitting a path of learners to every replicate, and taking the moments of their predictions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import float_type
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
from bvjax._kernels.compiling import is_transformed, minor_jit
from bvjax._kernels.entry import entry_point
from bvjax._learners.lean import lean_first
from bvjax._learners.learner import Fits, Learner, Path
from bvjax._results.errors import unless_rounded_away
from bvjax._results.terms import Sample, Statistics
from bvjax._sources.source import Sampler
from bvjax._verbs.deviance import deviances, rows_per_block, scoring_of, total_deviance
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
        return _reference_sums(self.loss, fits, self.sampler.test, index)


def _reference_sums(
    loss: Family, fits: Fits, test: Data, index: Array | int
) -> tuple[Array, Array]:
    deviance = deviances(loss, lambda *_: _predict(fits, test), test)
    deviance *= jnp.where(fits.status == Status.OK, 1, jnp.nan)[:, None]
    count = (jnp.arange(_REFERENCE_GROUPS) == index % _REFERENCE_GROUPS).astype(deviance.dtype)
    return deviance[:, None] * count[None, :, None], count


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
    reference, sample, warm_start = None, None, None
    if sampler.pooled is not None:
        work = path, sampler, loss, streams.init_key
        _, reference, sample, warm_start = lean_first(
            _init_warm_start, work, lambda found: found[0]
        )
    parts = path, jax.lax.stop_gradient(warm_start), sampler, streams, loss
    if sampler.partitions is not None:
        return Validator(*parts).statistics(plan)
    refits = reference_plan(path.learner, plan)
    if reference is not None and refits.replicates > 1:
        reference = run_chunks(_Reference(*parts), refits)
    if sample is not None and sampler.pooled is not None:
        flags = [has_too_many_parameters(learner, sampler.pooled) for learner in learners]
        sample = evolve(sample, has_too_many_parameters=stack(flags))
    moments = run_fits(_Scorer(*parts, seeds), plan, lambda moments: moments.outcomes)
    return _statistics(sampler, loss, seeds, moments, reference, sample)


@minor_jit
def _init_warm_start(work: tuple[Path, Sampler, Family, Array]) -> tuple[Any, Any, Any, Any]:
    """The pooled fits' status if it matters; their sums and `Sample` on real data; a warm start."""
    path, sampler, loss, key = work
    data = sampler.pooled
    assert data is not None
    fits, warm_start = path.init_warm_start(data, key)
    if not sampler.has_reference:
        return None if warm_start is None else fits.status, None, None, warm_start
    sample = describe_sample(loss, data, _predict(fits, data))
    return fits.status, _reference_sums(loss, fits, sampler.test, 0), sample, warm_start


@functools.partial(minor_jit, static_argnames="seeds")
def _statistics(
    sampler: Sampler,
    loss: Family,
    seeds: int,
    moments: Moments,
    reference: Any,
    sample: Sample | None,
) -> Statistics:
    scoring, estimates = (
        evolve(scoring_of(sampler, loss), seeds=seeds),
        moments.estimates(loss, sampler.test.share),
    )
    if not sampler.can_score_training(loss):
        estimates = evolve(estimates, train_error=None)
    if reference is not None:
        reference = jax.vmap(mean_of_groups, (0, None))(reference[0], reference[1][:, None])
    statistics = jax.vmap(lambda *own: Statistics(scoring, *own))(estimates, reference, sample)
    if sample is None or sampler.pooled is None:
        return statistics
    return jax.vmap(unless_rounded_away, (0, None))(statistics, sampler.pooled)


def _predict(fits: Fits, rows: Data) -> Array:
    def put_block(means: Array, block: Block) -> Array:
        return block.put(means, fits.mean(*block.of((rows.x, rows.offset), axis=0)))

    blank = jnp.zeros((len(fits.status), len(rows)))
    return fold_blocks(put_block, blank, len(rows), rows_per_block())
