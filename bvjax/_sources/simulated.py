"""The training sets of a simulation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._core.arrays import SAFE, is_traced
from bvjax._core.bits import fold_in
from bvjax._core.data import Data
from bvjax._core.family import MOST_ROUNDING, Family
from bvjax._core.pytree import evolve, static
from bvjax._sources.outcomes import Outcomes
from bvjax._sources.snapshot import Snapshot
from bvjax._sources.source import Study


class SimulatedStudy(Study):
    """Outcomes drawn around known means, on a design that is `pooled` or else redrawn."""

    outcomes: Outcomes
    redraw: Snapshot | None  # from a key to a design and its means
    blank: Data | None  # the weights and offsets of a redrawn design
    is_sample: bool = static()
    is_design: bool = static()

    @property
    def knows_truth(self) -> bool:
        return True

    @property
    def test_is_sample(self) -> bool:
        return self.is_sample

    @property
    def test_is_design(self) -> bool:
        return self.is_design

    @property
    def drawn_cells(self) -> int:
        if self.redraw is None:
            return len(self.pooled or ())
        return sum(map(math.prod, self.redraw.shapes))

    def draw(self, key: Array, index: Array) -> Data:
        design_key, outcome_key = (fold_in(fold_in(key, part), index) for part in (0, 1))
        rows: Any = self.pooled
        if self.redraw is not None:
            x, means = self.redraw(design_key)
            rows = evolve(self.blank, x=x, y=means)
        return evolve(rows, y=self.outcomes.sample(outcome_key, rows))

    def noise(self, loss: Family) -> Array | None:
        return self.outcomes.noise(loss, self.test)

    def outcome_variance(self) -> Array | None:
        return None if self.pooled is None else self.outcomes.variance(self.pooled)

    def check(self, loss: Family) -> None:
        loss.require_means(self.test.y, "truth(x)", self.test.weight)

    def resolved(self) -> "SimulatedStudy":
        """Refuses means whose rounding would show in the variance of an average outcome."""
        rows: Any = self.pooled or self.blank
        is_lost = _is_rounded_away(self.outcomes, self.test, rows.prior_weight)
        if is_traced(is_lost):
            dispersion = jnp.where(is_lost, jnp.nan, self.outcomes.dispersion)
            return evolve(self, outcomes=evolve(self.outcomes, dispersion=dispersion))
        if is_lost:
            raise ValueError(
                f"The truth is too large beside its noise for {self.test.y.dtype} to resolve. "
                "Subtract a typical value from it, or turn on jax_enable_x64."
            )
        return self

    def can_score_training(self, loss: Family) -> bool:
        return loss.outcomes.covers(self.outcomes.family.outcomes)


@jax.jit
def _is_rounded_away(outcomes: Outcomes, test: Data, weight: Array) -> Array:
    live = test.weight > 0
    rounding = jnp.sum(test.share * outcomes.family.rounding(jnp.where(live, test.y, SAFE)))
    return (outcomes.dispersion > 0) & (
        rounding > MOST_ROUNDING * outcomes.dispersion / weight.sum()
    )
