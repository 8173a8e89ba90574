"""`replicate`: whatever the user wants from each fit."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._core.functions import current, watched
from bvjax._core.model import Model
from bvjax._engine import memory
from bvjax._engine.run import run_chunks
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, as_learner
from bvjax._learners.path import solve_from
from bvjax._sources.source import Source, as_source
from bvjax._verbs.checks import check_run, refuse_reml
from bvjax._verbs.plan import RunOptions
from bvjax._verbs.refits import Refits
from bvjax._verbs.scaled import for_classes
from bvjax._verbs.streams import Streams


@entry_point
def replicate(
    learner: Learner,
    source: Source,
    keep: Callable[[Model, Data], Any] | None = None,
    *,
    key: Array,
    replicates: int = 1000,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    first: int = 0,
) -> PyTree:
    """`keep(model, data)` for each training set, stacked; by default the models.

    These are the training sets that `decompose` sees with the same `key`. A fit that fails does
    not raise: look at the models' `status`.
    """
    learner, source = as_learner(learner, "learner"), as_source(source, "source")
    sampler = source.sampler((streams := Streams.of(key)).test_key)
    learner = for_classes(learner, sampler, source.loss)
    check_run([learner], sampler, None)
    refuse_reml(sampler)
    options = RunOptions(replicates, chunk, devices, first)
    kept = jax.tree_util.Partial(_model) if keep is None else watched(keep, "keep")
    (learner, kept), count = current((learner, kept)), options.count(sampler)
    reducer = _Collector(
        learner := learner.specialized(), None, sampler, streams.starting_at(first), kept
    )
    memory.require_memory(
        count * sum(v.size * v.dtype.itemsize for v in jax.tree.leaves(_one.eval_shape(reducer))),
        f"What is kept of {count:,} replicates",
        "Pass a `keep` that gives less, or use decompose, whose memory does not grow.",
    )
    plan = options.plan(learner, sampler, streams, None)
    reducer = reducer.warm_started(learner)
    return _first(run_chunks(reducer, plan), count)


class _Collector(Refits):
    """Its state is what has been kept, with room for the rest."""

    keep: Callable[[Model, Data], Any]

    def init(self, size: int) -> PyTree:
        shapes = _one.eval_shape(evolve(self, warm_start=None))
        return jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)

    def update(self, state: PyTree, indices: Array, wanted: Array, place: Array) -> PyTree:
        def store(kept: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(kept, new, place, axis=0)

        return jax.tree.map(store, state, self.each(self._keep, indices))

    def merge(self, states: PyTree) -> PyTree:
        return jax.tree.map(
            lambda leaf: leaf.reshape(math.prod(leaf.shape[:2]), *leaf.shape[2:]), states
        )

    def _keep(self, index: Array, model: Model, data: Data) -> PyTree:
        return self.keep(model.trained_on(data), data)


@jax.jit
def _one(reducer: _Collector) -> PyTree:
    data, key = reducer.draw(index := jnp.zeros((), int))
    return reducer._keep(index, solve_from(reducer.learner, None, data, key), data)


def _model(model: Model, data: Data) -> Model:
    return model


@functools.partial(jax.jit, static_argnames="count")
def _first(stacked: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[:count], stacked)
