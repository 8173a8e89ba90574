"""What all sampling verbs share: their keywords, their keys, and their schedule."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from bvjax._core import backend
from bvjax._core.arrays import as_count, as_key
from bvjax._core.blocks import even_size
from bvjax._core.compiling import bare_jit, is_transformed, minor_jit
from bvjax._core.data import Data
from bvjax._core.families import Gaussian
from bvjax._core.family import Family, as_family
from bvjax._core.moments import GROUPS
from bvjax._core.pytree import Pytree, static
from bvjax._host.messages import listing
from bvjax._learners.lean import lean_first
from bvjax._learners.learner import Cohort, Learner
from bvjax._sources.source import Source, Study
from bvjax._verbs import devices, engine, lanes, room
from bvjax._verbs.job import Job, Schedule

MOST_REPLICATES = 10**8  # beyond it, float32 sums would stop growing
_FEW = 12
_CELLS_IN_CACHE = 2**17
_CELLS_IN_MEMORY = 2**26
_BYTES_PER_CELL = 128  # on an accelerator, where few temporaries are cut into blocks
_MOST_AT_ONCE = 2**17
_CELLS_IF_SHORT = 2**28
_ROOM_ON_ANY_HOST = 2**33  # hosts must choose one chunk, whatever their own memory
_WIDE_ENOUGH = 100  # replicates, for a product with a shared design to run at full speed


class Streams(Pytree):
    """The independent keys of a run."""

    test_key: Array
    data_key: Array
    fit_key: Array
    rehearsal_key: Array

    @classmethod
    def of(cls, key: Array) -> "Streams":
        return _split(as_key(key))

    def draw(self, study: Study, index: Array) -> tuple[Data, Array]:
        """A replicate's training set, and the key for fitting it."""
        return study.draw(self.data_key, index), jax.random.fold_in(self.fit_key, index)

    def reference_key(self, index: Array) -> Array:
        return jax.random.fold_in(self.rehearsal_key, index)


@minor_jit
def _split(key: Array) -> Streams:
    return Streams(*jax.random.split(key, 4))


class CohortJob(Job):
    """A job that fits a cohort of learners to a study's training sets, and scores them."""

    cohort: Cohort
    head_start: Any
    study: Study
    streams: Streams
    loss: Family = static()


@dataclasses.dataclass(frozen=True)
class Request:
    """The caller's keywords on the size of a run, as yet unchecked."""

    replicates: int
    chunk: int | None
    devices: Any

    def count(self, study: Study, least: int = 1) -> int:
        if study.partitions is not None:
            return math.prod(study.partitions)
        return as_count(self.replicates, "replicates", least)

    def schedule(
        self,
        learner: Learner,
        study: Study,
        streams: Streams,
        loss: Family | None,
        predictions: int = 0,
    ) -> Schedule:
        """For replicates that each keep so many `predictions` until their chunk is tallied."""
        if (count := self.count(study)) > MOST_REPLICATES:
            raise ValueError(f"`replicates` can be at most {MOST_REPLICATES:,}, not {count:,}.")
        chosen = devices.as_devices(self.devices)
        if self.chunk is None:
            # Without a loss, the caller's own function runs on each replicate.
            may_pad = loss is not None and learner.takes_padding
            chunk = _chunk_size(learner, study, count, predictions, chosen, may_pad)
        else:
            chunk = min(as_count(self.chunk, "chunk", least=1), -(-count // devices.count(chosen)))
        work = learner, study, streams
        if devices.spans_hosts(chosen) and not is_transformed(work):
            devices.require_same_on_all_hosts(work, f"{learner} {loss} {count} {chunk}")
        is_short = count * (study.drawn_cells + predictions) <= backend.block_size(_CELLS_IF_SHORT)
        return Schedule(count, chunk, chosen, is_short and not devices.spans_hosts(chosen))


def reference_schedule(learner: Learner, schedule: Schedule) -> Schedule:
    """That of the fits to the real data which give a bootstrap's total, each with its own key."""
    if not learner.is_random:
        return Schedule(1, 1, is_short=True)
    return Schedule(min(schedule.replicates, GROUPS), 1, schedule.devices)


def loss_of(pairs: Sequence[tuple[Learner, Source]], loss: Family | None) -> Family:
    """The caller's `loss`, else the sources', else the learners', else Gaussian."""
    if loss is not None:
        return as_family(loss, "loss")
    for side in (1, 0):
        asked = dict.fromkeys(own for pair in pairs if (own := pair[side].loss) is not None)
        if len(asked) > 1:
            raise ValueError(
                f"The deviances of {listing(asked)} cannot be compared. Choose one with `loss`."
            )
        if asked:
            return next(iter(asked))
    return Gaussian()


def check_run(learners: Sequence[Learner], study: Study, loss: Family | None) -> None:
    if loss is not None:
        study.check(loss)
    if not study.knows_truth and study.pooled is not None:
        learners[0].check(study.pooled)
    for learner in learners:
        learner.check_settings(study.test.x)


def run_fits(job: Job, schedule: Schedule, outcomes: Callable[[Any], Array]) -> Any:
    """The final state of a job, from which `outcomes` picks the counts of how its fits ended."""
    if not schedule.is_short:
        return engine.run(job, schedule)
    run = functools.partial(engine.run, schedule=schedule)
    return lean_first(run, job, lambda state: np.asarray(outcomes(state))[..., 1:])


def rehearse(learner: Learner, study: Study, streams: Streams, earlier: Any = None) -> Any:
    """A head start for fits to the study's design, if it has only one."""
    if study.pooled is None:
        return None
    work = learner, study.pooled, streams.rehearsal_key, earlier
    return lean_first(_rehearse, work, lambda found: found[0])[1]


@bare_jit
def _rehearse(work: tuple[Learner, Data, Array, Any]) -> tuple[Array | None, Any]:
    learner, data, key, earlier = lax.stop_gradient(work)
    model, head_start = learner.rehearse(data, key, earlier)
    return None if head_start is None else model.status, head_start


@minor_jit
def warm_up(learner: Learner, study: Study) -> Any:
    return None if study.pooled is None else learner.warm_up(study.pooled)


def _chunk_size(
    learner: Learner,
    study: Study,
    count: int,
    predictions: int,
    chosen: tuple[Any, ...] | None,
    may_pad: bool,
) -> int:
    """One that fits the cache where it can, and memory where it cannot."""
    width = math.prod(study.test.x.shape[1:])
    cells = study.drawn_cells + predictions + 8 * width * min(width, study.drawn_cells)
    side_by_side = lanes.count(chosen)
    if not backend.is_cpu():
        device = devices.local(chosen)[0] if chosen else None
        size = _ROOM_ON_ANY_HOST if devices.spans_hosts(chosen) else room.available(device)
        most = min(size // _BYTES_PER_CELL // cells, _MOST_AT_ONCE)
    else:
        # Width pays for reading a design from memory, unless simulated outcomes weigh as much.
        is_heavy = study.drawn_cells * width > 4 * _CELLS_IN_CACHE
        wide = _WIDE_ENOUGH if is_heavy and (width > 64 or not study.knows_truth) else GROUPS
        if study.pooled is None and study.drawn_cells > 2 * predictions:
            wide = _FEW  # nothing is shared, and the tally is the lesser work
        least = learner.batch_size or wide
        most = max(_CELLS_IN_CACHE // cells, least)
        most = min(most, _CELLS_IN_MEMORY // (cells * side_by_side))
    if count <= min(most, _FEW) and devices.count(chosen) == 1:
        return count  # lanes would each read the design for almost nothing
    per_lane = -(-count // side_by_side)
    if backend.is_cpu() and may_pad:
        # One size then serves many counts, for the price of a few replicates that are not wanted.
        usual = most if most in (_FEW, _WIDE_ENOUGH) else most // GROUPS * GROUPS or most
        if 2 * per_lane > usual or usual * cells <= _CELLS_IN_CACHE:
            return usual
    is_many = most >= GROUPS and (per_lane > 4 * most or not backend.is_cpu())
    return even_size(per_lane, most, multiple=GROUPS if is_many else 1)
