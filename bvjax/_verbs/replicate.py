"""`replicate`: whatever the user wants from each fit."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.pytree import as_pytree
from bvjax._core.tangents import map_intact
from bvjax._learners.learner import Learner, as_learner
from bvjax._sources.source import Source, Study, as_source
from bvjax._verbs import engine
from bvjax._verbs.plan import Streams, as_replicates, check_run, chunk_size, rehearse


def replicate(
    learner: Learner,
    source: Source,
    keep: Callable[[Model, Data], Any] | None = None,
    *,
    key: Array,
    replicates: int = 1000,
    chunk: int | None = None,
) -> Any:
    """`keep(model, data)` for each training set, stacked; by default the models.

    These are the training sets that `decompose` sees with the same `key`. A fit that fails does
    not raise: look at the models' `status`.
    """
    learner, source = as_learner(learner, "learner"), as_source(source, "source")
    study = source.study((streams := Streams.of(key)).test_key)
    replicates = as_replicates(replicates, study, least=1)
    check_run(learner, study, None)
    head_start = rehearse(learner, study, streams)
    kept = as_pytree(_model if keep is None else keep, "keep")
    job = _Collector(learner, head_start, study, streams, kept)
    stacked = engine.run(job, replicates, chunk_size(chunk, replicates, study, predictions=0))
    return _first(stacked, replicates)


class _Collector(engine.Job):
    """Its state is what has been kept, with room for the rest."""

    learner: Learner
    head_start: Any
    study: Study
    streams: Streams
    keep: Callable[[Model, Data], Any]

    def start(self, size: int) -> Any:
        shapes = jax.eval_shape(self._replicate, 0)
        return jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)

    def step(self, state: Any, indices: Array, wanted: Array, place: Array) -> Any:
        def store(kept: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(kept, new, place, axis=0)

        return jax.tree.map(
            store, state, map_intact(type(self)._replicate, self, indices, self.learner.batch_size)
        )

    def merge(self, earlier: Any, later: Any) -> Any:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), earlier, later)

    def _replicate(self, index: Array) -> Any:
        data, key = self.streams.draw(self.study, index)
        return self.keep(self.learner.solve(data, key, self.head_start), data)


def _model(model: Model, data: Data) -> Model:
    return model


@functools.partial(jax.jit, static_argnames="count")
def _first(stacked: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[:count], stacked)
