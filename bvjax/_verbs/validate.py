"""Fitting a path of learners to every fold, and summing each row's held-out deviance."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import Status
from bvjax._core.moments import Estimate, Estimates, cause_of, count_causes, mean_of_groups
from bvjax._engine.reducer import Sum
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import Block, fold_blocks, map_items
from bvjax._kernels.compiling import numpy_if_small
from bvjax._results.terms import Scoring, Statistics, Validation
from bvjax._verbs.deviance import deviances, scoring_of
from bvjax._verbs.plan import PathReducer

_MOST_GROUPS = 8  # of repeats, whose scatter gives the error from shuffling
_ROWS_PER_BLOCK = 4096


class _Sums(Pytree):
    """Over the folds that did not fail, by group of repeats."""

    deviance: Float[Array, "groups learners rows"]
    scored: Float[Array, "groups learners rows"]
    train_error: Float[Array, "groups learners"]
    count: Float[Array, "groups learners"]
    outcomes: Int[Array, "learners causes"]


class Validator(PathReducer, Sum):
    @property
    def groups(self) -> int:
        assert self.sampler.partitions is not None
        return min(self.sampler.partitions[0], _MOST_GROUPS)

    def summand(self, indices: Array, wanted: Array) -> _Sums:
        assert self.sampler.partitions is not None
        groups, folds = self.groups, self.sampler.partitions[1]
        status, deviance, is_held, train_error = map_items(
            self._replicate, indices, self.path.learner.batch_size
        )
        cause = cause_of(status, jnp.isfinite(deviance.sum(axis=-1)))
        ok = wanted[:, None] & (cause == Status.OK)
        members = (indices[None] // folds % groups == jnp.arange(groups)[:, None]).astype(
            deviance.dtype
        )

        def by_group(counts: Array, values: Array | float) -> Array:
            return jnp.tensordot(members, jnp.where(counts, values, 0), 1, precision="highest")

        scored = ok[..., None] & is_held[:, None]
        return _Sums(
            by_group(scored, deviance),
            by_group(scored, 1.0),
            by_group(ok, train_error),
            by_group(ok, 1.0),
            count_causes(jnp.where(wanted[:, None], cause, -1)),
        )

    def _replicate(self, index: Array) -> tuple[Array, Array, Array, Array]:
        data, key = self.streams.draw(self.sampler, index)
        fits, rows = self.path.fit(data, key, self.warm_start), self.sampler.test

        def add_block(found: Array, block: Block) -> Array:
            return block.add(found, deviances(self.loss, fits.mean, block.of(rows, axis=0)))

        blank = jnp.zeros((self.path.size, len(rows)))
        deviance = fold_blocks(add_block, blank, len(rows), block_size(_ROWS_PER_BLOCK))
        is_held = self.sampler.scored(index).weight > 0
        train_error = (
            jnp.where(is_held, 0, deviance * data.weight[None]).sum(-1) / data.weight.sum()
        )
        return fits.status, jnp.where(is_held, deviance, 0), is_held, train_error

    def statistics(self, sums: _Sums) -> Statistics:
        return _statistics(scoring_of(self.sampler, self.loss), sums)


@numpy_if_small
def _statistics(scoring: Scoring, sums: _Sums) -> Statistics:
    is_scored, held_out = sums.scored.any(axis=0), mean_of_groups(sums.deviance, sums.scored)
    held_out = Estimate(
        xp.where(is_scored, held_out.value, 0), xp.where(is_scored[:, None], held_out.errors, 0)
    )
    training, scoring = (
        mean_of_groups(sums.train_error, sums.count),
        scoring.repeated(len(is_scored)),
    )
    estimates = Estimates(None, None, training, xp.zeros_like(training.value, bool), sums.outcomes)
    return Validation(
        evolve(scoring, weight=scoring.weight * is_scored), estimates, held_out=held_out
    )
