"""Fitting a path of learners to every replicate, and taking the moments of their predictions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.moments import Moments, Replicate
from bvjax._engine.reducer import Sum
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._families.scales import Votes
from bvjax._kernels.batching import map_items
from bvjax._kernels.blocks import Block, fold_blocks
from bvjax._kernels.compiling import numpy_if_small
from bvjax._kernels.sums import stored
from bvjax._learners.path import Fits
from bvjax._results.terms import Scoring, Statistics
from bvjax._results.votes import VoteStatistics
from bvjax._verbs.deviance import (
    deviances_of,
    require_numbers,
    rows_per_block,
    scoring_of,
    total_deviance,
)
from bvjax._verbs.refits import PathReducer

_REFERENCE_GROUPS = 8


class Scorer(PathReducer):
    """Its state is a `Moments`."""

    @property
    def groups(self) -> int:
        return Moments.groups(len(self.sampler.test) * (self.loss.width or 1))

    @property
    def share(self) -> Array:
        return Scoring(self.loss, self.sampler.test.weight).output_share

    def statistics(self, moments: Moments) -> Statistics:
        if not self.sampler.can_score_training(self.loss):
            moments = evolve(moments, train_error=None)
        scoring = evolve(scoring_of(self.sampler, self.loss), **self.repeats._asdict())
        first = int(self.streams.first) % len(moments.count)
        return statistics_from(scoring, moments.rolled(first) if first else moments)

    def init(self, size: int) -> Moments:
        outputs = len(self.sampler.test) * (self.loss.width or 1)
        return Moments.empty(self.loss, self.path.size, outputs, self.repeats.names)

    def update(self, state: Moments, indices: Array, wanted: Array, place: Array) -> Moments:
        return self.add(state, indices, wanted)

    def merge(self, states: Moments) -> Moments:
        return states.merged(self.loss, self.share)

    def differentiable_part(self, state: Moments) -> Sum:
        """Differentiating the moments themselves would keep a copy of them for each chunk."""
        return _AnchoredSums(self, jax.lax.stop_gradient(state.anchor))

    def add(
        self, moments: Moments, indices: Array, wanted: Array, is_anchored: bool = False
    ) -> Moments:
        results = map_items(self._replicate, indices, self.path.learner.batch_size)
        return moments.add(self.loss, self.share, indices[0], wanted, results, is_anchored)

    def _replicate(self, index: Array) -> Replicate:
        def of_draw(number: Array) -> Replicate:
            return self._over_seeds(*self.streams.redraw(self.sampler, index, number))

        if self.repeats.draws == 1:
            return self._over_seeds(*self.streams.draw(self.sampler, index))
        each = map_items(of_draw, jnp.arange(self.repeats.draws), self.path.learner.batch_size)
        return each.over("draws", self.loss)

    def _over_seeds(self, data: Data, key: Array) -> Replicate:
        if self.repeats.seeds == 1:
            return _fit(self, data, key)
        keys = jax.random.split(key, self.repeats.seeds)
        each = map_items(functools.partial(_fit, self, data), keys, self.path.learner.batch_size)
        return each.over("seeds", self.loss)


def _fit(scorer: Scorer, data: Data, key: Array) -> Replicate:
    fits = scorer.path.fit(data, key, scorer.warm_start)
    predictions = predict(scorer.loss, fits, scorer.sampler.test)
    train_error = jnp.zeros(scorer.path.size)
    if scorer.loss == Gaussian() and fits.squared_error is not None:
        train_error = fits.squared_error
    elif scorer.sampler.can_score_training(scorer.loss):
        mean = predictions if scorer.sampler.test_is_design else fits.mean
        weight = data.sum_blocks(lambda rows: stored(rows.weight).sum(), rows_per_block())
        train_error = total_deviance(scorer.loss, mean, data) / weight
    return Replicate(fits.status, predictions.reshape(len(predictions), -1), train_error, {})


class _AnchoredSums(Sum):
    """The parts of the moments that have a gradient, around an anchor that is already known."""

    scorer: Scorer
    anchor: Array

    def summand(self, indices: Array, wanted: Array) -> dict[str, Array]:
        blank = evolve(self.scorer.init(0), anchor=self.anchor, farthest=self.anchor)
        moments = self.scorer.add(blank, indices, wanted, is_anchored=True)
        return {
            name: getattr(moments, name)
            for name in ("natural", "deviance", "train_error", "within", "powers")
        }


class Reference(PathReducer, Sum):
    """Fits to the real data under several keys: the sums of their deviances, and their counts."""

    def summand(self, indices: Array, wanted: Array) -> tuple[Array, Array]:
        (index,), data = indices, self.sampler.pooled
        assert data is not None
        fits = self.path.fit(data, self.streams.reference_key(index), self.warm_start)
        test = self.sampler.test
        return reference_sums(self.loss, predict(self.loss, fits, test), fits.status, test, index)


@numpy_if_small
def reference_sums(
    loss: Family, means: Array, status: Array, test: Data, index: Array
) -> tuple[Array, Array]:
    deviance = deviances_of(loss, means, test) * xp.where(status == Status.OK, 1, np.nan)[:, None]
    is_member = np.arange(_REFERENCE_GROUPS)[:, None, None] == index % _REFERENCE_GROUPS
    return deviance[None] * is_member, is_member.astype(deviance.dtype)


@numpy_if_small
def statistics_from(scoring: Scoring, moments: Moments) -> Statistics:
    estimates = moments.estimates(scoring.loss, scoring.output_share)
    if not isinstance(scoring.loss, Votes):
        return Statistics(scoring.repeated(len(moments.anchor)), estimates)
    # Votes are bounded, so their tails cannot be heavy.
    estimates = evolve(
        estimates,
        heavy_tailed=estimates.heavy_tailed & False,
        largest=0 * estimates.status_counts[:, 0].astype(moments.anchor.dtype),
    )
    return VoteStatistics(scoring.repeated(len(moments.anchor)), estimates)


def predict(loss: Family, fits: Fits, rows: Data) -> Array:
    def put_block(means: Array, block: Block) -> Array:
        own = block.of(rows, axis=0)
        return block.put(means, require_numbers(loss, fits.mean(own.x, own.offset), own))

    if loss.width:
        return fits.mean(rows.x, rows.offset)
    blank = jnp.zeros((len(fits.status), len(rows)))
    return fold_blocks(put_block, blank, len(rows), rows_per_block())
