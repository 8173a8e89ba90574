"""What every source offers, and all that the verbs know of one."""

from typing import Any, Self

import jax
from jax import Array

from bvjax._core.blocks import standard_size
from bvjax._core.data import Data
from bvjax._core.family import Family
from bvjax._core.pytree import Configurable, Pytree, evolve
from bvjax._core.resolution import is_far_from_zero, is_rounded_away


class Study(Pytree):
    """A source made ready for a run: arrays and pure functions, which can cross `jax.jit`.

    Attributes:
        test: the scored points. Their `y` is the truth where that is known, else an outcome.
        pooled: where all training sets share one `x`, that `x` with typical outcomes.
    """

    test: Data
    pooled: Data | None

    @property
    def knows_truth(self) -> bool:
        """If not, `pooled` is the real data."""
        raise NotImplementedError

    @property
    def partitions(self) -> tuple[int, int] | None:
        """The numbers of repeats and folds, where each replicate holds out some of `test`."""
        return None

    @property
    def has_reference(self) -> bool:
        """Whether the total is the error of one fit, to `pooled`."""
        return not self.knows_truth and self.partitions is None

    @property
    def test_is_sample(self) -> bool:
        raise NotImplementedError

    @property
    def test_is_design(self) -> bool:
        """Whether the scored points are the rows of every training set."""
        return False

    def draw(self, key: Array, index: Array) -> Data:
        """Training set number `index`, which depends on nothing but that and the run's `key`."""
        raise NotImplementedError

    def scored(self, index: Array) -> Data:
        """The points of `test` that this replicate is scored on."""
        return self.test

    def padded(self) -> "Study":
        """With rows of weight 0 added, so that studies of nearby sizes share their programs."""
        return self

    def merged(self, loss: Family) -> tuple["Study", float]:
        """A study with tied rows merged, and what that takes off the total. It must be concrete."""
        return self, 0.0

    @property
    def drawn_cells(self) -> int:
        """The floats' worth of memory that drawing one training set takes."""
        raise NotImplementedError

    def noise(self, loss: Family) -> Array | None:
        """The expected loss of an outcome from the truth at each scored point, if it is known."""
        return None

    def outcome_variance(self) -> Array | None:
        """The variance of each training outcome, if they are independent on a fixed design."""
        return None

    def check(self, loss: Family) -> None:
        """Raise if the scored points cannot be scored by `loss`."""
        raise NotImplementedError

    def can_score_training(self, loss: Family) -> bool:
        return True


class Resampling(Study):
    """A study of real rows, whose truth is not known."""

    pooled: Data

    @property
    def knows_truth(self) -> bool:
        return False

    @property
    def test_is_sample(self) -> bool:
        return True

    @property
    def drawn_cells(self) -> int:
        return len(self.pooled) // 2 + 1  # counts are bytes, but are drawn from wider numbers

    def padded(self) -> Self:
        test, pooled = (rows.padded(standard_size(len(rows))) for rows in (self.test, self.pooled))
        return evolve(self, test=test, pooled=pooled)

    def check(self, loss: Family) -> None:
        loss.require_outcomes(self.pooled.y, "data.y", self.pooled.weight)
        loss.require_outcomes(self.test.y, "test.y", self.test.weight)
        with jax.ensure_compile_time_eval():
            is_lost = is_far_from_zero(self.pooled) and bool(is_rounded_away(loss, self.pooled))
        if is_lost:
            raise ValueError(
                f"`data.y` varies too little around its size for {self.pooled.y.dtype} to resolve. "
                "Subtract a typical value from it, or turn on jax_enable_x64."
            )


class Source(Configurable):
    """Hands out training sets."""

    @property
    def loss(self) -> Family | None:
        """The family that this source asks to be scored by, if any."""
        return None

    def study(self, key: Array) -> Study:
        """Prepare a run. `key` draws the scored points, where they are drawn."""
        raise NotImplementedError


def as_source(value: Any, name: str) -> Source:
    if not isinstance(value, Source):
        raise ValueError(
            f"`{name}` must be a source, such as bv.Simulation or bv.Bootstrap, "
            f"not {type(value).__name__}."
        )
    return value
