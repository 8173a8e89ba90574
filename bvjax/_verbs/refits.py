"""Reducers that fit learners to training sets, and running them lean first."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.pytree import evolve, static
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._engine import shards
from bvjax._engine.reducer import Plan, Reducer
from bvjax._engine.run import run_chunks
from bvjax._families.family import Family
from bvjax._kernels.batching import map_items
from bvjax._kernels.compiling import bare_jit, one_off_jit
from bvjax._learners.lean import first_tried, lean_first
from bvjax._learners.learner import Learner, has_warm_start
from bvjax._learners.path import Path, solve_from
from bvjax._results.terms import Repeats
from bvjax._sources.source import Sampler
from bvjax._verbs.streams import Streams


class Refits(Reducer):
    """Fits one learner to a sampler's training sets."""

    learner: Learner
    warm_start: PyTree
    sampler: Sampler
    streams: Streams

    def specialized(self, learner: Learner) -> Self:
        return evolve(self, learner=learner.specialized(self.sampler.shared_x))

    def warm_started(self, learner: Learner) -> Self:
        """For `learner`, with a warm start that is found from any earlier one."""
        if (work := (own := self.specialized(learner))._pooled_work) is None:
            return evolve(own, warm_start=None)
        return evolve(own, warm_start=lean_first(_init_warm_start, work, lambda found: found[0])[1])

    def warm_start_programs(self) -> list[jax.stages.Traced]:
        work = self._pooled_work
        return [] if work is None else [_init_warm_start.trace(first_tried(work))]

    @property
    def _pooled_work(self) -> tuple[Learner, Data, Array, PyTree] | None:
        if self.sampler.pooled is None or not has_warm_start(self.learner):
            return None
        return self.learner, self.sampler.pooled, self.streams.init_key, self.warm_start

    def each[T](self, use: Callable[[Array, Model, Data], T], indices: Array) -> T:
        """`use(index, model, training set)` for each of these replicates, stacked."""

        def replicate(index: Array) -> T:
            data, key = self.draw(index)
            return use(index, solve_from(self.learner, self.warm_start, data, key), data)

        return map_items(replicate, indices, self.learner.batch_size)

    def draw(self, index: Array) -> tuple[Data, Array]:
        return self.streams.draw(self.sampler, index)


class PathReducer(Reducer):
    """Fits a path of learners to a sampler's training sets, and scores them."""

    path: Path
    warm_start: PyTree
    sampler: Sampler
    streams: Streams
    loss: Family = static()
    repeats: Repeats = static()


def program_of(reducer: Reducer, plan: Plan) -> jax.stages.Traced:
    """What `run_fits` would compile first, on one device."""
    return shards.program_of(first_tried(reducer) if plan.is_short else reducer, plan)


def run_fits(reducer: Reducer, plan: Plan, status_counts: Callable[[PyTree], Array]) -> PyTree:
    """The final state of a reducer. `status_counts` picks from it how its fits ended."""
    if not plan.is_short:
        return run_chunks(reducer, plan)
    run = functools.partial(run_chunks, plan=plan)
    return lean_first(run, reducer, lambda state: np.asarray(status_counts(state))[..., 1:])


@bare_jit
def _init_warm_start(work: tuple[Learner, Data, Array, PyTree]) -> tuple[Array | None, PyTree]:
    learner, data, key, earlier = lax.stop_gradient(work)
    model, warm_start = learner.rough().init_warm_start(data, key, earlier)
    return None if warm_start is None else model.status, warm_start


@one_off_jit
def blank_start(learner: Learner, pooled: Data | None) -> PyTree:
    return None if pooled is None else learner.blank_start(pooled)
