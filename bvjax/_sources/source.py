"""What every source offers, and all that the verbs know of one."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced
from bvjax._base.pytree import Configurable, Pytree, evolve
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.resolution import is_rounded_away
from bvjax._families.family import Family
from bvjax._kernels.blocks import standard_size


class Sampler(Pytree):
    """A source made ready for a run: arrays and pure functions, which can cross `jax.jit`.

    Attributes:
        test: the scored points. Their `y` is the truth where that is known, else an outcome.
        pooled: where all training sets share one `x`, that `x` with typical outcomes.
    """

    test: Data
    pooled: Data | None

    @property
    def knows_truth(self) -> bool:
        """If not, any `pooled` is the real data that is resampled."""
        return False

    @property
    def partitions(self) -> tuple[int, int] | None:
        """The numbers of repeats and folds, where each replicate holds out some of `test`."""
        return None

    @property
    def criterion(self) -> Literal["loo", "reml"] | None:
        """What one fit to `pooled` gives in place of the replicates, if anything."""
        return None

    @property
    def shared_x(self) -> Points | None:
        return None if self.pooled is None else self.pooled.x

    @property
    def has_reference(self) -> bool:
        """Whether the total is the error of one fit, to `pooled`."""
        return not self.knows_truth and self.pooled is not None and self.partitions is None

    @property
    def test_is_sample(self) -> bool:
        return not self.knows_truth

    @property
    def test_is_design(self) -> bool:
        """Whether the scored points are the rows of every training set."""
        return False

    def draw(self, key: Array, index: Array) -> Data:
        """Training set number `index`, which depends on nothing but that and the run's `key`."""
        raise NotImplementedError

    def redraw_outcomes(self, key: Array, index: Array, number: Array) -> Data:
        """One of several sets of outcomes on the design of that training set."""
        raise ValueError("`draws` needs a Simulation whose `x` is a function, and so is redrawn.")

    def observed(self, loss: Family) -> Data | None:
        """Outcomes at the scored points, if they stand beside a truth whose noise is not known."""
        return None

    def scored(self, index: Array) -> Data:
        """The points of `test` that this replicate is scored on."""
        return self.test

    def rows_drawn(self) -> PyTree:
        """What must be equal for two samplers of one kind to draw the same rows."""
        return [own and (own.y, own.weight, own.groups) for own in (self.test, self.pooled)]

    def padded(self) -> Sampler:
        """With rows of weight 0 added, so that samplers of nearby sizes share their programs."""
        return self

    def alike(self, samplers: Sequence[Sampler], replicates: int) -> Sequence[Sampler]:
        """`samplers`, among which is this one, padded to one size if that spares compiling."""
        return samplers

    def merged(self, loss: Family) -> tuple[Sampler, float]:
        """A concrete sampler with tied rows merged, and what that takes off the total."""
        return self, 0.0

    @property
    def drawn_floats(self) -> int:
        """The floats' worth of memory that drawing one training set takes."""
        drawn = jax.eval_shape(lambda: self.draw(jax.random.key(0), jnp.int32(0)))
        return sum(leaf.size for leaf in jax.tree.leaves(drawn))

    def noise(self, loss: Family) -> Array | None:
        """The expected loss of an outcome from the truth at each scored point, if it is known."""
        return None

    def outcome_variance(self) -> Array | None:
        """The variance of each training outcome, if they are independent on a fixed design."""
        return None

    def check(self, loss: Family) -> None:
        """Raise if the scored points cannot be scored by `loss`."""
        require = loss.require_means if self.knows_truth else loss.require_outcomes
        require(self.test.y, "truth(x)" if self.knows_truth else "test.y", self.test.weight)

    def can_score_training(self, loss: Family) -> bool:
        return True


class Resampling(Sampler):
    """Draws from real rows, whose truth is not known."""

    pooled: Data

    @property
    def drawn_floats(self) -> int:
        return len(self.pooled) // 2 + 1  # counts are bytes, but are drawn from wider numbers

    def padded(self) -> Self:
        if not may_pad(self.pooled.x.shape):
            return self
        test, pooled = (rows.padded(standard_size(len(rows))) for rows in (self.test, self.pooled))
        return evolve(self, test=test, pooled=pooled)

    def check(self, loss: Family) -> None:
        loss.require_outcomes(self.pooled.y, "data.y", self.pooled.weight)
        super().check(loss)
        with jax.core.eval_context():
            is_lost = not is_traced(self.pooled) and bool(is_rounded_away(loss, self.pooled))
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

    def sampler(self, key: Array) -> Sampler:
        """Prepare a run. `key` draws the scored points, where they are drawn."""
        raise NotImplementedError

    def check_tunable(self, names: Sequence[str]) -> None:
        """Raise if its risk says nothing of one of these settings."""


def may_pad(shape: tuple[int, ...]) -> bool:
    """Ridge picks its method by the design's shape, so padding must not make a wide one tall."""
    return shape[0] > 2 * (math.prod(shape[1:]) + 1)


def as_source(value: object, name: str) -> Source:
    if not isinstance(value, Source):
        raise ValueError(
            f"`{name}` must be a source, such as bv.Simulation or bv.Bootstrap, "
            f"not {type(value).__name__}."
        )
    return value
