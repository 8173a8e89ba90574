"""Fitting a cohort of learners to every replicate, and tallying their predictions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._core.arrays import SAFE, finite_or_zero
from bvjax._core.blocks import Block, fold_blocks, total
from bvjax._core.compiling import wide_jit
from bvjax._core.data import Data
from bvjax._core.families import Gaussian
from bvjax._core.family import Family
from bvjax._core.moments import Tally
from bvjax._core.pytree import evolve, static
from bvjax._core.status import Status
from bvjax._learners.learner import Cohort, Fits
from bvjax._results.terms import Evidence, Scoring
from bvjax._sources.source import Study
from bvjax._verbs import engine
from bvjax._verbs.plan import Streams, chunk_size

_ROWS_PER_BLOCK = 1024


class _Scorer(engine.Job):
    """Its state is a `Tally`."""

    cohort: Cohort
    head_start: Any
    study: Study
    streams: Streams
    loss: Family = static()

    @property
    def share(self) -> Array:
        return self.study.test.weight / self.study.test.weight.sum()

    def start(self, size: int) -> Tally:
        return Tally.empty(self.cohort.size, len(self.study.test))

    def step(self, state: Tally, indices: Array, wanted: Array, place: Array) -> Tally:
        results = jax.vmap(self._replicate)(indices)
        return state.add(self.loss, self.share, indices[0], wanted, *results)

    def merge(self, earlier: Tally, later: Tally) -> Tally:
        return earlier.merge(self.loss, self.share, later)

    def _replicate(self, index: Array) -> tuple[Array, Array, Array]:
        data, key = self.streams.draw(self.study, index)
        fits = self.cohort.fit(data, key, self.head_start)
        train_error = jnp.zeros(self.cohort.size)
        if self.study.can_score_training(self.loss):
            train_error = _mean_deviance(self.loss, fits, data)
        return fits.status, _predict(fits, self.study.test), train_error


def gather_evidence(
    cohort: Cohort, study: Study, loss: Family, streams: Streams, replicates: int, chunk: int | None
) -> Evidence:
    """Evidence on each learner of the cohort, stacked."""
    chunk = chunk_size(chunk, replicates, study, cohort.size * len(study.test))
    reference, head_start = _rehearse(cohort, study, streams.rehearsal_key)
    scorer = _Scorer(cohort, head_start, study, streams, loss)
    return _evidence(scorer, engine.run(scorer, replicates, chunk), reference)


def scoring_of(study: Study, loss: Family) -> Scoring:
    test = study.test
    known = {"truth": test.y, "noise": study.noise(loss)} if study.knows_truth else {"y": test.y}
    return Scoring(loss, test.weight, **known, groups=test.groups, is_sample=study.test_is_sample)


@wide_jit
def _rehearse(cohort: Cohort, study: Study, key: Array) -> tuple[Array | None, Any]:
    """The predictions of the fits to real data, if there is any, and a head start."""
    if study.pooled is None:
        return None, None
    fits, head_start = cohort.rehearse(study.pooled, key)
    if study.knows_truth:
        return None, head_start
    void = jnp.where(fits.status == Status.OK, 1, jnp.nan)
    return _predict(fits, study.test) * void[:, None], head_start


@wide_jit
def _evidence(scorer: _Scorer, tally: Tally, references: Array | None) -> Evidence:
    scoring, spreads = (
        scoring_of(scorer.study, scorer.loss),
        tally.spread(scorer.loss, scorer.share),
    )
    if not scorer.study.can_score_training(scorer.loss):
        spreads = evolve(spreads, train_error=None)
    return jax.vmap(lambda *found: Evidence(scoring, *found))(spreads, references)


def _predict(fits: Fits, rows: Data) -> Array:
    def add_block(means: Array, block: Block) -> Array:
        return block.add(means, fits.mean(*block.of((rows.x, rows.offset), axis=0)))

    blank = jnp.zeros((len(fits.status), len(rows)))
    return fold_blocks(add_block, blank, len(rows), _ROWS_PER_BLOCK)


def _mean_deviance(loss: Family, fits: Fits, data: Data) -> Array:
    if loss == Gaussian() and fits.squared_error is not None:
        return fits.squared_error

    def sums(rows: Data) -> tuple[Array, Array]:
        # Rows of weight 0 may hold NaN, which would reach gradients through the branch not taken.
        mu = fits.mean(*jax.tree.map(finite_or_zero, (rows.x, rows.offset)))
        y = jnp.where(loss.outcomes.holds(rows.y), rows.y, SAFE)
        deviance = loss.unit_deviance(y, jnp.where(rows.weight > 0, mu, SAFE))
        return jnp.where(rows.weight > 0, rows.weight * deviance, 0).sum(axis=-1), total(
            rows.weight
        )

    return jnp.divide(*data.sum_blocks(sums, _ROWS_PER_BLOCK))
