"""`replicate`: whatever the user wants from each fit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bvjax._core.data import Data
from bvjax._core.entry import entry_point
from bvjax._core.functions import current, watched
from bvjax._core.model import Model
from bvjax._core.pytree import evolve
from bvjax._core.tangents import map_intact
from bvjax._learners.learner import Learner, as_learner
from bvjax._sources.source import Source, Study, as_source
from bvjax._verbs import engine, room
from bvjax._verbs.job import Job
from bvjax._verbs.plan import Request, Streams, check_run, rehearse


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
    study = source.study((streams := Streams.of(key)).test_key)
    check_run([learner], study, None)
    request = Request(replicates, chunk, devices)
    kept = jax.tree_util.Partial(_model) if keep is None else watched(keep, "keep")
    (learner, kept), count = current((learner, kept)), request.count(study)
    job = _Collector(learner := learner.specialized(), None, study, streams, kept)
    room.require_room(
        count * sum(v.size * v.dtype.itemsize for v in jax.tree.leaves(_one.eval_shape(job))),
        f"What is kept of {count:,} replicates",
        "Pass a `keep` that gives less, or use decompose, whose memory does not grow.",
    )
    schedule = request.schedule(learner, study, streams, None)
    job = evolve(job, head_start=rehearse(learner, study, streams))
    return _first(engine.run(job, schedule), count)


class _Collector(Job):
    """Its state is what has been kept, with room for the rest."""

    learner: Learner
    head_start: Any
    study: Study
    streams: Streams
    keep: Callable[[Model, Data], Any]

    def start(self, size: int) -> Any:
        shapes = _one.eval_shape(evolve(self, head_start=None))
        return jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)

    def step(self, state: Any, indices: Array, wanted: Array, place: Array) -> Any:
        def store(kept: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(kept, new, place, axis=0)

        return jax.tree.map(
            store, state, map_intact(type(self)._replicate, self, indices, self.learner.batch_size)
        )

    def merge(self, states: Any) -> Any:
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), states)

    def _replicate(self, index: Array) -> Any:
        data, key = self.streams.draw(self.study, index)
        return self.keep(self.learner.solve(data, key, self.head_start).trained_on(data), data)


@jax.jit
def _one(job: _Collector) -> Any:
    return job._replicate(jnp.zeros((), int))


def _model(model: Model, data: Data) -> Model:
    return model


@functools.partial(jax.jit, static_argnames="count")
def _first(stacked: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[:count], stacked)
