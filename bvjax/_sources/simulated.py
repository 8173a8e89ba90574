"""The training sets of a simulation."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import SAFE, is_traced, without_gradient
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve, identity, static
from bvjax._core.data import Data
from bvjax._core.resolution import rounding_shows
from bvjax._core.sizes import is_in_range, require_in_range
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels.backend import block_size
from bvjax._kernels.bits import fold_in
from bvjax._kernels.compiling import numpy_if_small
from bvjax._sources.outcomes import Outcomes
from bvjax._sources.snapshot import Snapshot
from bvjax._sources.source import Sampler, may_pad

_MOST_SIZES = 32
_MOST_FLOATS_TO_PAD = 2**22


class SimulatedSampler(Sampler):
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
    def drawn_floats(self) -> int:
        if self.redraw is None:
            return len(self.pooled or ())
        return sum(map(math.prod, self.redraw.shapes))

    def draw(self, key: Array, index: Array) -> Data:
        return self._draw(*(fold_in(fold_in(key, part), index) for part in (0, 1)))

    def redraw_outcomes(self, key: Array, index: Array, number: Array) -> Data:
        if self.redraw is None:
            return super().redraw_outcomes(key, index, number)
        design_key, outcome_key = (fold_in(fold_in(key, part), index) for part in (0, 1))
        return self._draw(design_key, fold_in(outcome_key, number))

    def _draw(self, design_key: Array, outcome_key: Array) -> Data:
        rows: Any = self.pooled
        if self.redraw is not None:
            x, means = self.redraw(design_key)
            rows = evolve(self.blank, x=x, y=means)
        return self.outcomes.draw(outcome_key, rows).for_scoring_on(self.test)

    def alike(self, samplers: Sequence[Sampler], replicates: int) -> Sequence[Sampler]:
        small = {
            place: own
            for place, own in enumerate(samplers)
            if isinstance(own, SimulatedSampler) and own._is_small(replicates)
        }
        sizes = sorted({own.drawn_floats for own in small.values()})
        designs = {identity((own.redraw, own.blank)): own for own in small.values()}
        kinds = {own._kind_of_rows for own in small.values()}
        differ_only_in_n = len(designs) == len(sizes) and len(kinds) == 1
        if not differ_only_in_n or not 1 < len(sizes) <= _MOST_SIZES:
            return samplers
        each = tuple(
            (own.redraw, own.blank)
            for own in sorted(designs.values(), key=lambda own: own.drawn_floats)
        )

        def among_sizes(own: SimulatedSampler) -> Sampler:
            fields: dict[str, Any] = vars(own) | {"redraw": each[-1][0], "blank": each[-1][1]}
            return _AnySize(**fields, designs=each, which=np.int32(sizes.index(own.drawn_floats)))

        return [among_sizes(small[i]) if i in small else own for i, own in enumerate(samplers)]

    @property
    def _kind_of_rows(self) -> Hashable:
        return self.redraw and self.redraw.shapes[0][1:], jax.tree.structure(self.blank)

    def _is_small(self, replicates: int) -> bool:
        """Whether it draws designs that take less time to fit than their program to compile."""
        if self.redraw is None or not may_pad(self.redraw.shapes[0]):
            return False
        return replicates * self.drawn_floats <= block_size(_MOST_FLOATS_TO_PAD)

    def rows_drawn(self) -> PyTree:
        return super().rows_drawn(), self.outcomes, self.blank

    def noise(self, loss: Family) -> Array | None:
        return self.outcomes.noise(loss, self.test)

    def outcome_variance(self) -> Array | None:
        return None if self.pooled is None else self.outcomes.variance(self.pooled)

    def resolved(self) -> SimulatedSampler:
        """Refuses outcomes that this precision cannot hold. If traced, they are NaN."""
        if self.test.y.ndim > 1:
            return self
        rows: Any = self.pooled or self.blank
        size, is_lost = _resolution(self.outcomes, self.test.with_x(None), rows.prior_weight)
        if is_traced((size, is_lost)):
            is_lost |= ~is_in_range(size, rows.prior_weight)
            dispersion = self.outcomes.dispersion * jnp.where(is_lost, jnp.nan, 1)
            return evolve(self, outcomes=evolve(self.outcomes, dispersion=dispersion))
        require_in_range(size, rows.prior_weight, "outcome")
        if is_lost:
            raise ValueError(
                f"The truth is too large beside its noise for {size.dtype} to resolve. "
                "Subtract a typical value from it, or turn on jax_enable_x64."
            )
        return self

    def can_score_training(self, loss: Family) -> bool:
        return bool(loss.width) or loss.outcomes.covers(self.outcomes.family.outcomes)


class _AnySize(SimulatedSampler):
    """One of several redrawn `designs`, filled out to the last and largest by rows of weight 0."""

    designs: tuple[tuple[Snapshot | None, Data | None], ...]
    which: np.int32

    def _draw(self, *keys: Array) -> Data:
        def draw_one(redraw: Snapshot | None, blank: Data | None) -> Data:
            rows = SimulatedSampler._draw(evolve(self, redraw=redraw, blank=blank), *keys)
            return rows.padded(len(self.blank or ()))

        return lax.switch(self.which, [functools.partial(draw_one, *own) for own in self.designs])


@numpy_if_small
def _resolution(outcomes: Outcomes, test: Data, weight: Array) -> tuple[Array, Array]:
    """The outcomes' size, and whether their rounding would show in the variance of their mean."""
    dispersion, test, weight = without_gradient((outcomes.dispersion, test, weight))
    family, means = outcomes.family, xp.where(test.weight > 0, test.y, SAFE)
    noise = xp.sqrt(dispersion) / xp.sqrt(weight.max()) * (family == Gaussian())
    size = xp.maximum(xp.abs(means * (test.weight > 0)).max(), noise)
    rounding = xp.sum(test.share * family.rounding(means))
    return size, (dispersion > 0) & rounding_shows(rounding, dispersion, weight.sum())
