"""What all sampling verbs share: their keywords, their keys, and the size of a chunk."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from bvjax._core.arrays import as_count, as_key
from bvjax._core.blocks import even_size
from bvjax._core.compiling import wide_jit
from bvjax._core.data import Data
from bvjax._core.families import Gaussian
from bvjax._core.family import Family, as_family
from bvjax._core.moments import GROUPS
from bvjax._core.pytree import Pytree
from bvjax._host.messages import listing
from bvjax._learners.learner import Learner
from bvjax._sources.source import Source, Study
from bvjax._verbs import engine

MOST_REPLICATES = 10**8  # beyond it, float32 sums would stop growing
_FEW = 12
_CELLS_IN_CACHE = 2**17
_CELLS_IN_MEMORY = 2**26
_WIDE_ENOUGH = 128  # replicates, for a product with a shared design to run at full speed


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


@jax.jit
def _split(key: Array) -> Streams:
    return Streams(*jax.random.split(key, 4))


def as_replicates(replicates: int, study: Study, least: int) -> int:
    if study.partitions is not None:
        return math.prod(study.partitions)
    if (count := as_count(replicates, "replicates", least)) > MOST_REPLICATES:
        raise ValueError(f"`replicates` can be at most {MOST_REPLICATES:,}, not {count:,}.")
    return count


def reference_fits(learner: Learner, replicates: int) -> int:
    """How many fits to the real data give a bootstrap's total, each with a key of its own."""
    return min(replicates, GROUPS) if learner.is_random else 1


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


def check_run(learner: Learner, study: Study, loss: Family | None) -> None:
    if loss is not None:
        study.check(loss)
    if not study.knows_truth and study.pooled is not None:
        learner.check(study.pooled)


@wide_jit
def rehearse(learner: Learner, study: Study, streams: Streams, earlier: Any = None) -> Any:
    """A head start for fits to the study's design, if it has only one."""
    if study.pooled is None:
        return None
    learner, data = lax.stop_gradient((learner, study.pooled))
    return learner.rehearse(data, streams.rehearsal_key, earlier)[1]


@wide_jit
def warm_up(learner: Learner, study: Study) -> Any:
    return None if study.pooled is None else learner.warm_up(study.pooled)


def chunk_size(chunk: Any, replicates: int, study: Study, predictions: int) -> int:
    """The caller's `chunk`, or one that fits the cache where it can and memory where it cannot."""
    if chunk is not None:
        return min(as_count(chunk, "chunk", least=1), replicates)
    width = math.prod(study.test.x.shape[1:])
    cells = study.drawn_cells + predictions + 8 * width * min(width, study.drawn_cells)
    lanes = engine.lanes()
    most = _CELLS_IN_MEMORY // (cells * lanes)
    if jax.default_backend() == "cpu":
        most = min(most, _chunk_for_cache(cells, study.drawn_cells * width))
    if replicates <= min(most, _FEW):  # lanes would each read the design for almost nothing
        return replicates
    per_lane = -(-replicates // lanes)
    is_many = most >= GROUPS and per_lane > 4 * most
    return even_size(per_lane, most, multiple=GROUPS if is_many else 1)


def _chunk_for_cache(cells: int, design_cells: int) -> int:
    """Width pays for reading a design from memory. One that stays in cache needs less."""
    wide = _WIDE_ENOUGH if design_cells > 4 * _CELLS_IN_CACHE else GROUPS
    return max(_CELLS_IN_CACHE // cells, wide)
