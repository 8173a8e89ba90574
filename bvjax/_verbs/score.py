"""Fitting a cohort of learners to every replicate, and tallying their predictions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._core.arrays import float_type
from bvjax._core.blocks import Block, fold_blocks, total
from bvjax._core.compiling import is_transformed, minor_jit
from bvjax._core.data import Data
from bvjax._core.entry import entry_point
from bvjax._core.families import Gaussian
from bvjax._core.family import Family
from bvjax._core.moments import Replicate, Tally, mean_of_groups
from bvjax._core.pytree import evolve, stack, static
from bvjax._core.status import Status
from bvjax._core.tangents import map_intact
from bvjax._learners.lean import lean_first
from bvjax._learners.learner import Cohort, Fits, Learner
from bvjax._results.errors import unless_rounded_away
from bvjax._results.terms import Evidence, Sample
from bvjax._sources.source import Study
from bvjax._verbs import engine, room
from bvjax._verbs.deviance import deviances, rows_per_block, scoring_of, total_deviance
from bvjax._verbs.job import Sum
from bvjax._verbs.plan import CohortJob, Request, Streams, reference_schedule, run_fits
from bvjax._verbs.sample import describe_sample, has_too_many_parameters
from bvjax._verbs.validate import Validator

_REFERENCE_GROUPS = 8


class _Scorer(CohortJob):
    """Its state is a `Tally`."""

    seeds: int = static()

    def start(self, size: int) -> Tally:
        return Tally.empty(self.cohort.size, len(self.study.test), with_seeds=self.seeds > 1)

    def step(self, state: Tally, indices: Array, wanted: Array, place: Array) -> Tally:
        return self.add(state, indices, wanted)

    def merge(self, states: Tally) -> Tally:
        return states.merged(self.loss, self.study.test.share)

    def differentiable_part(self, state: Tally) -> Sum:
        """Differentiating the tally itself would keep a copy of it for each chunk."""
        return _AnchoredSums(self, jax.lax.stop_gradient(state.anchor))

    def add(self, tally: Tally, indices: Array, wanted: Array, is_anchored: bool = False) -> Tally:
        results = map_intact(type(self)._replicate, self, indices, self.cohort.learner.batch_size)
        return tally.add(self.loss, self.study.test.share, indices[0], wanted, results, is_anchored)

    def _replicate(self, index: Array) -> Replicate:
        data, key = self.streams.draw(self.study, index)
        if self.seeds == 1:
            return _fit((self, data), key)
        keys = jax.random.split(key, self.seeds)
        return map_intact(_fit, (self, data), keys, self.cohort.learner.batch_size).over_seeds(
            self.loss
        )


def _fit(shared: tuple[_Scorer, Data], key: Array) -> Replicate:
    scorer, data = shared
    fits = scorer.cohort.fit(data, key, scorer.head_start)
    predictions, train_error = _predict(fits, scorer.study.test), jnp.zeros(scorer.cohort.size)
    if scorer.loss == Gaussian() and fits.squared_error is not None:
        train_error = fits.squared_error
    elif scorer.study.can_score_training(scorer.loss):
        mean = predictions if scorer.study.test_is_design else fits.mean
        weight = data.sum_blocks(lambda rows: total(rows.weight), rows_per_block())
        train_error = total_deviance(scorer.loss, mean, data) / weight
    return Replicate(fits.status, predictions, train_error, None)


class _AnchoredSums(Sum):
    """The parts of a tally that have a gradient, around an anchor that is already known."""

    scorer: _Scorer
    anchor: Array

    def summand(self, indices: Array, wanted: Array) -> dict[str, Array]:
        blank = evolve(self.scorer.start(0), anchor=self.anchor, farthest=self.anchor)
        tally = self.scorer.add(blank, indices, wanted, is_anchored=True)
        return {
            name: getattr(tally, name)
            for name in ("natural", "deviance", "train_error", "seed_variance")
        }


class _Reference(CohortJob, Sum):
    """Fits to the real data under several keys: the sums of their deviances, and their counts."""

    def summand(self, indices: Array, wanted: Array) -> tuple[Array, Array]:
        (index,), data = indices, self.study.pooled
        assert data is not None
        fits = self.cohort.fit(data, self.streams.reference_key(index), self.head_start)
        return _reference_sums(self.loss, fits, self.study.test, index)


def _reference_sums(
    loss: Family, fits: Fits, test: Data, index: Array | int
) -> tuple[Array, Array]:
    deviance = deviances(loss, lambda *_: _predict(fits, test), test)
    deviance *= jnp.where(fits.status == Status.OK, 1, jnp.nan)[:, None]
    count = (jnp.arange(_REFERENCE_GROUPS) == index % _REFERENCE_GROUPS).astype(deviance.dtype)
    return deviance[:, None] * count[None, :, None], count


@entry_point
def gather_evidence(
    learners: Sequence[Learner],
    study: Study,
    loss: Family,
    streams: Streams,
    request: Request,
    seeds: int,
) -> Evidence:
    """Evidence on each learner of one cohort, stacked."""
    if not learners[0].takes_padding or is_transformed((learners, study, streams)):
        return _gather(learners, study, loss, streams, request, seeds)
    evidence = _gather(learners, padded := study.padded(), loss, streams, request, seeds)
    return evidence if len(padded.test) == len(study.test) else evidence.at_first(len(study.test))


def _gather(
    learners: Sequence[Learner],
    study: Study,
    loss: Family,
    streams: Streams,
    request: Request,
    seeds: int,
) -> Evidence:
    cohort = learners[0].cohort(learners)
    request.count(study, least=2)
    if study.partitions is not None and seeds > 1:
        raise ValueError(
            "KFold gives no variance for `seeds` to part. Use `repeats`, or Bootstrap."
        )
    points = len(study.test)
    groups = Validator.groups(study) if study.partitions else Tally.groups(points)
    room.require_room(
        2 * groups * cohort.size * points * float_type().itemsize,
        f"The sums for {cohort.size:,} settings at {points:,} points",
        "Sweep fewer settings at a time, or score fewer points.",
    )
    schedule = request.schedule(cohort.learner, study, streams, loss, cohort.size * points * seeds)
    reference, sample, head_start = None, None, None
    if study.pooled is not None:
        work = cohort, study, loss, streams.rehearsal_key
        _, reference, sample, head_start = lean_first(_rehearse, work, lambda found: found[0])
    parts = cohort, jax.lax.stop_gradient(head_start), study, streams, loss
    if study.partitions is not None:
        return Validator(*parts).evidence(schedule)
    refits = reference_schedule(cohort.learner, schedule)
    if reference is not None and refits.replicates > 1:
        reference = engine.run(_Reference(*parts), refits)
    if sample is not None and study.pooled is not None:
        flags = [has_too_many_parameters(learner, study.pooled) for learner in learners]
        sample = evolve(sample, has_too_many_parameters=stack(flags))
    tally = run_fits(_Scorer(*parts, seeds), schedule, lambda tally: tally.outcomes)
    return _evidence(study, loss, seeds, tally, reference, sample)


@minor_jit
def _rehearse(work: tuple[Cohort, Study, Family, Array]) -> tuple[Any, Any, Any, Any]:
    """The pooled fits' status if it matters; their sums and `Sample` on real data; a head start."""
    cohort, study, loss, key = work
    data = study.pooled
    assert data is not None
    fits, head_start = cohort.rehearse(data, key)
    if not study.has_reference:
        return None if head_start is None else fits.status, None, None, head_start
    sample = describe_sample(loss, data, _predict(fits, data))
    return fits.status, _reference_sums(loss, fits, study.test, 0), sample, head_start


@functools.partial(minor_jit, static_argnames="seeds")
def _evidence(
    study: Study, loss: Family, seeds: int, tally: Tally, reference: Any, sample: Sample | None
) -> Evidence:
    scoring, spreads = (
        evolve(scoring_of(study, loss), seeds=seeds),
        tally.spread(loss, study.test.share),
    )
    if not study.can_score_training(loss):
        spreads = evolve(spreads, train_error=None)
    if reference is not None:
        reference = jax.vmap(mean_of_groups, (0, None))(reference[0], reference[1][:, None])
    evidence = jax.vmap(lambda *own: Evidence(scoring, *own))(spreads, reference, sample)
    if sample is None or study.pooled is None:
        return evidence
    return jax.vmap(unless_rounded_away, (0, None))(evidence, study.pooled)


def _predict(fits: Fits, rows: Data) -> Array:
    def put_block(means: Array, block: Block) -> Array:
        return block.put(means, fits.mean(*block.of((rows.x, rows.offset), axis=0)))

    blank = jnp.zeros((len(fits.status), len(rows)))
    return fold_blocks(put_block, blank, len(rows), rows_per_block())
