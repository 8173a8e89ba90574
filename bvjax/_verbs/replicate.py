"""`replicate`: whatever the user wants from each fit."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._core.functions import current, watched
from bvjax._core.model import Model
from bvjax._engine import memory
from bvjax._engine.reducer import Reducer
from bvjax._engine.run import run_chunks
from bvjax._kernels.blocks import map_items
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, as_learner
from bvjax._sources.source import Sampler, Source, as_source
from bvjax._verbs.plan import RunOptions, Streams, check_run, init_warm_start


@entry_point
def replicate(
    learner: Learner,
    source: Source,
    keep: Callable[[Model, Data], Any] | None = None,
    *,
    key: Array,
    replicates: int = 1000,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Any:
    """`keep(model, data)` for each training set, stacked; by default the models.

    These are the training sets that `decompose` sees with the same `key`. A fit that fails does
    not raise: look at the models' `status`.
    """
    learner, source = as_learner(learner, "learner"), as_source(source, "source")
    sampler = source.sampler((streams := Streams.of(key)).test_key)
    check_run([learner], sampler, None)
    options = RunOptions(replicates, chunk, devices)
    kept = jax.tree_util.Partial(_model) if keep is None else watched(keep, "keep")
    (learner, kept), count = current((learner, kept)), options.count(sampler)
    reducer = _Collector(learner := learner.specialized(), None, sampler, streams, kept)
    memory.require_memory(
        count * sum(v.size * v.dtype.itemsize for v in jax.tree.leaves(_one.eval_shape(reducer))),
        f"What is kept of {count:,} replicates",
        "Pass a `keep` that gives less, or use decompose, whose memory does not grow.",
    )
    plan = options.plan(learner, sampler, streams, None)
    reducer = evolve(reducer, warm_start=init_warm_start(learner, sampler, streams))
    return _first(run_chunks(reducer, plan), count)


class _Collector(Reducer):
    """Its state is what has been kept, with room for the rest."""

    learner: Learner
    warm_start: Any
    sampler: Sampler
    streams: Streams
    keep: Callable[[Model, Data], Any]

    def init(self, size: int) -> Any:
        shapes = _one.eval_shape(evolve(self, warm_start=None))
        return jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)

    def update(self, state: Any, indices: Array, wanted: Array, place: Array) -> Any:
        def store(kept: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(kept, new, place, axis=0)

        return jax.tree.map(
            store, state, map_items(self._replicate, indices, self.learner.batch_size)
        )

    def merge(self, states: Any) -> Any:
        return jax.tree.map(
            lambda leaf: leaf.reshape(math.prod(leaf.shape[:2]), *leaf.shape[2:]), states
        )

    def _replicate(self, index: Array) -> Any:
        data, key = self.streams.draw(self.sampler, index)
        model = self.learner.solve_from(self.warm_start, data, key)
        return self.keep(model.trained_on(data), data)


@jax.jit
def _one(reducer: _Collector) -> Any:
    return reducer._replicate(jnp.zeros((), int))


def _model(model: Model, data: Data) -> Model:
    return model


@functools.partial(jax.jit, static_argnames="count")
def _first(stacked: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[:count], stacked)
