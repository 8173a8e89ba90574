"""What all sampling verbs share: their keywords, their keys, and their plan."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import Numbers, as_count, as_key
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.moments import GROUPS
from bvjax._engine import devices, shards
from bvjax._engine.chunks import Workload, plan_run
from bvjax._engine.reducer import Plan, Reducer
from bvjax._engine.run import run_chunks
from bvjax._families.classes import ANY_CLASSES
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_loss
from bvjax._families.scales import Votes
from bvjax._host.messages import listing
from bvjax._kernels.bits import fold_in, split
from bvjax._kernels.blocks import map_items
from bvjax._kernels.compiling import bare_jit, is_transformed, one_off_jit
from bvjax._learners.lean import first_tried, lean_first
from bvjax._learners.learner import Learner, Path
from bvjax._results.terms import Repeats
from bvjax._sources.source import Sampler, Source

MOST_REPLICATES = 10**8  # beyond it, float32 sums would stop growing


class Streams(Pytree):
    """The independent keys of a run."""

    test_key: Array
    data_key: Array
    fit_key: Array
    init_key: Array
    first: Numbers = 0  # the number of the replicate that has index 0

    @classmethod
    def of(cls, key: Array) -> Streams:
        return cls(*split(as_key(key), 4)).starting_at(0)

    def starting_at(self, first: int) -> Streams:
        return evolve(self, first=np.int32(first))

    def draw(self, sampler: Sampler, index: Array) -> tuple[Data, Array]:
        """A replicate's training set, and the key for fitting it."""
        index += self.first
        return sampler.draw(self.data_key, index), fold_in(self.fit_key, index)

    def redraw(self, sampler: Sampler, index: Array, number: Array) -> tuple[Data, Array]:
        """Likewise, for one of several sets of outcomes on its design."""
        index += self.first
        data = sampler.redraw_outcomes(self.data_key, index, number)
        return data, fold_in(fold_in(self.fit_key, index), number)

    def reference_key(self, index: Array) -> Array:
        return fold_in(self.init_key, index)


class Refits(Reducer):
    """Fits one learner to a sampler's training sets."""

    learner: Learner
    warm_start: PyTree
    sampler: Sampler
    streams: Streams

    def specialized(self, learner: Learner) -> Self:
        learner, pooled = learner.specialized(), self.sampler.pooled
        return evolve(self, learner=learner if pooled is None else learner.for_design(pooled.x))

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
        if self.sampler.pooled is None or not self.learner.has_warm_start:
            return None
        return self.learner, self.sampler.pooled, self.streams.init_key, self.warm_start

    def each[T](self, use: Callable[[Array, Model, Data], T], indices: Array) -> T:
        """`use(index, model, training set)` for each of these replicates, stacked."""

        def replicate(index: Array) -> T:
            data, key = self.draw(index)
            return use(index, self.learner.solve_from(self.warm_start, data, key), data)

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


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The caller's keywords on the size of a run, as yet unchecked."""

    replicates: int
    chunk: int | None
    devices: Sequence[jax.Device] | None
    first: int = 0

    def count(self, sampler: Sampler, least: int = 1) -> int:
        as_count(self.first, "first", least=0, most=10 * MOST_REPLICATES)
        if sampler.partitions is not None:
            if self.first:
                raise ValueError(
                    "Folds are all run at once, so they take no `first`. Use `repeats`."
                )
            return math.prod(sampler.partitions)
        return as_count(self.replicates, "replicates", least)

    def plan(
        self,
        learner: Learner,
        sampler: Sampler,
        streams: Streams,
        loss: Family | None,
        predictions: int = 0,
    ) -> Plan:
        """For replicates that each keep so many `predictions` until their chunk is summed."""
        if (count := self.count(sampler)) > MOST_REPLICATES:
            raise ValueError(f"`replicates` can be at most {MOST_REPLICATES:,}, not {count:,}.")
        chosen, inputs = devices.as_devices(self.devices), (learner, sampler, streams)
        # Spare replicates pay only where a bare study may be run again with another count.
        count_may_change = (
            predictions > 0 and sampler.partitions is None and not is_transformed(inputs)
        )
        work = Workload(
            sampler.drawn_cells,
            predictions,
            columns=math.prod(sampler.test.x.shape[1:]),
            shares_design=sampler.pooled is not None,
            is_simulated=sampler.knows_truth,
            batch_size=learner.batch_size,
            may_pad=learner.takes_padding and count_may_change,
        )
        chunk = None if self.chunk is None else as_count(self.chunk, "chunk", least=1)
        plan = plan_run(work, count, chunk, chosen)
        if devices.spans_hosts(chosen) and not is_transformed(inputs):
            devices.require_same_on_all_hosts(inputs, f"{learner} {loss} {count} {plan.chunk}")
        return plan


def has_reference(sampler: Sampler, loss: Family) -> bool:
    """0-1 loss has no additive variance to take off, so its total is the replicates' own."""
    return sampler.has_reference and not isinstance(loss, Votes)


def reference_plan(learner: Learner, plan: Plan, first: int = 0) -> Plan:
    """That of the fits to the real data which give a bootstrap's total, each with its own key."""
    if not learner.is_random:
        return Plan(1, 1, is_short=True)
    return Plan(min(first + plan.replicates, GROUPS), 1, plan.devices)


def loss_of(pairs: Sequence[tuple[Learner, Source]], loss: Family | None) -> Family:
    """The caller's `loss`, else the sources', else the learners', else Gaussian."""
    if loss is not None:
        return as_loss(loss, "loss")
    for side in (1, 0):
        asked = dict.fromkeys(own for pair in pairs if (own := pair[side].loss) is not None)
        if any(getattr(own, "classes", None) for own in asked):
            asked.pop(ANY_CLASSES, None)
        if len(asked) > 1:
            raise ValueError(
                f"The deviances of {listing(asked)} cannot be compared. Choose one with `loss`."
            )
        if asked:
            return next(iter(asked))
    return Gaussian()


def check_run(learners: Sequence[Learner], sampler: Sampler, loss: Family | None) -> None:
    if loss is not None:
        sampler.check(loss.public)
    if not sampler.knows_truth and sampler.pooled is not None:
        learners[0].check(sampler.pooled)
    for learner in learners:
        learner.check_outputs((sampler.observed(loss or Gaussian()) or sampler.test).y)
        learner.check_settings(sampler.test.x)


def refuse_reml(sampler: Sampler) -> None:
    if sampler.criterion == "reml":
        raise ValueError("REML is a criterion for `risk` and `tune` alone. Use bv.LeaveOneOut.")


def program_of(reducer: Reducer, plan: Plan) -> jax.stages.Traced:
    """What `run_fits` would compile first, on one device."""
    return shards.program_of(first_tried(reducer) if plan.is_short else reducer, plan)


def run_fits(reducer: Reducer, plan: Plan, outcomes: Callable[[PyTree], Array]) -> PyTree:
    """The final state of a reducer. `outcomes` picks from it the counts of how its fits ended."""
    if not plan.is_short:
        return run_chunks(reducer, plan)
    run = functools.partial(run_chunks, plan=plan)
    return lean_first(run, reducer, lambda state: np.asarray(outcomes(state))[..., 1:])


@bare_jit
def _init_warm_start(work: tuple[Learner, Data, Array, PyTree]) -> tuple[Array | None, PyTree]:
    learner, data, key, earlier = lax.stop_gradient(work)
    model, warm_start = learner.rough().init_warm_start(data, key, earlier)
    return None if warm_start is None else model.status, warm_start


@one_off_jit
def blank_start(learner: Learner, pooled: Data | None) -> PyTree:
    return None if pooled is None else learner.blank_start(pooled)
