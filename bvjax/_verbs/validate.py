"""Fitting a path of learners to every fold, and summing each row's held-out deviance."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bvjax._base.arrays import finite_or_zero
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import Status
from bvjax._core.estimates import Estimate, Estimates, mean_of_groups
from bvjax._core.moments import cause_of, count_causes
from bvjax._engine.reducer import Sum
from bvjax._kernels.backend import block_size
from bvjax._kernels.batching import map_items
from bvjax._kernels.blocks import Block, fold_blocks
from bvjax._kernels.compiling import numpy_if_small
from bvjax._kernels.sums import stored, sum_of_few
from bvjax._results.terms import Scoring, Statistics, Validation
from bvjax._verbs.deviance import deviances, scoring_of
from bvjax._verbs.refits import PathReducer

_MOST_GROUPS = 8  # of repeats, whose scatter gives the error from shuffling
_ROWS_PER_BLOCK = 1024


class HeldOut(Pytree):
    """Over the folds that did not fail, by group of repeats."""

    deviance: Float[Array, "groups learners rows"]
    scored: Float[Array, "groups learners rows"]
    train_error: Float[Array, "groups learners"]
    count: Float[Array, "groups learners"]
    status_counts: Int[Array, "learners causes"]


class Validator(PathReducer, Sum):
    @property
    def groups(self) -> int:
        assert self.sampler.partitions is not None
        return min(self.sampler.partitions[0], _MOST_GROUPS)

    def summand(self, indices: Array, wanted: Array) -> HeldOut:
        assert self.sampler.partitions is not None
        groups, folds = self.groups, self.sampler.partitions[1]
        status, deviance, is_held, (held_sum, train_error) = map_items(
            self._replicate, indices, self.path.learner.batch_size
        )
        cause = cause_of(status, jnp.isfinite(held_sum))
        ok = wanted[:, None] & (cause == Status.OK)
        members = indices[None] // folds % groups == jnp.arange(groups)[:, None]
        counted = (members[..., None] & ok[None]).astype(deviance.dtype)

        def by_group(values: Array) -> Array:
            return sum_of_few(counted.swapaxes(0, 1)[..., None] * values[:, None])

        return HeldOut(
            by_group(deviance),
            by_group(is_held[:, None]),
            by_group(jnp.where(ok, train_error, 0)[..., None])[..., 0],
            counted.sum(axis=1),
            count_causes(jnp.where(wanted[:, None], cause, -1)),
        )

    def _replicate(self, index: Array) -> tuple[Array, Array, Array, tuple[Array, Array]]:
        """Each held-out row's deviance, which is 0 where their sum shows a failure."""
        data, key = self.streams.draw(self.sampler, index)
        fits = self.path.fit(data, key, self.warm_start)
        rows = self.sampler.pooled or self.sampler.test
        is_held, share = self.sampler.scored(index).weight > 0, data.share

        def add_block(
            found: tuple[Array, Array, Array], block: Block
        ) -> tuple[Array, Array, Array]:
            own = stored(deviances(self.loss, fits.mean, block.of(rows, axis=0)))
            held, weight = block.of(is_held)[None], (block.of(share) * block.fresh)[None]
            return (
                block.put(found[0], jnp.where(held, finite_or_zero(own), 0)),
                found[1] + jnp.where(held, own, 0).sum(axis=-1),
                found[2] + jnp.where(weight > 0, own * weight, 0).sum(axis=-1),
            )

        zeros = jnp.zeros(self.path.size)
        blank = jnp.zeros((self.path.size, len(rows))), zeros, zeros
        deviance, held_sum, train_error = fold_blocks(
            add_block, blank, len(rows), block_size(_ROWS_PER_BLOCK)
        )
        return fits.status, deviance, is_held, (held_sum, train_error)

    def statistics(self, sums: HeldOut) -> Statistics:
        return validation(scoring_of(self.sampler, self.loss), sums)


@numpy_if_small
def validation(scoring: Scoring, sums: HeldOut) -> Statistics:
    is_scored, held_out = sums.scored.any(axis=0), mean_of_groups(sums.deviance, sums.scored)
    held_out = Estimate(
        xp.where(is_scored, held_out.value, 0), xp.where(is_scored[:, None], held_out.errors, 0)
    )
    training = mean_of_groups(sums.train_error, sums.count)
    scoring = scoring.repeated(len(is_scored))
    estimates = Estimates(
        None, None, training, xp.zeros_like(training.value, bool), sums.status_counts
    )
    return Validation(
        evolve(scoring, weight=scoring.weight * is_scored), estimates, held_out=held_out
    )
