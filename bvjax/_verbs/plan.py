"""What all sampling verbs share: their keywords, their keys, and the size of a chunk."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from bvjax._core.arrays import as_count, as_key
from bvjax._core.blocks import even_size
from bvjax._core.data import Data
from bvjax._core.moments import GROUPS
from bvjax._core.pytree import Pytree
from bvjax._learners.learner import Learner
from bvjax._sources.source import Study
from bvjax._verbs import engine

MOST_REPLICATES = 10**8  # beyond it, float32 sums would stop growing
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


@jax.jit
def _split(key: Array) -> Streams:
    return Streams(*jax.random.split(key, 4))


def as_replicates(replicates: int, least: int) -> int:
    if (count := as_count(replicates, "replicates", least)) > MOST_REPLICATES:
        raise ValueError(f"`replicates` can be at most {MOST_REPLICATES:,}, not {count:,}.")
    return count


def check_learners(learners: Sequence[Learner], study: Study) -> None:
    if not study.knows_truth and study.pooled is not None:
        for learner in learners:
            learner.check(study.pooled)


def chunk_size(chunk: Any, replicates: int, study: Study, predictions: int) -> int:
    """The caller's `chunk`, or one that fits the cache where it can and memory where it cannot."""
    if chunk is not None:
        return min(as_count(chunk, "chunk", least=1), replicates)
    width = math.prod(study.test.x.shape[1:])
    cells = study.drawn_cells + predictions
    cells += 8 * width * min(width, study.drawn_cells)
    lanes = engine.lanes()
    most = _CELLS_IN_MEMORY // (cells * lanes)
    if jax.default_backend() == "cpu":
        # Width pays for reading a design from memory. One that stays in cache needs less.
        wide = _WIDE_ENOUGH if study.drawn_cells * width > 4 * _CELLS_IN_CACHE else GROUPS
        most = min(most, max(_CELLS_IN_CACHE // cells, wide))
    per_lane = -(-replicates // lanes)
    return even_size(
        per_lane, most, multiple=GROUPS if most >= GROUPS and per_lane > 4 * most else 1
    )
