"""Boosting, by Newton steps on the link scale."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import POSITIVE, SAFE, Numbers, as_count, as_scalar, finite_or_zero
from bvjax._base.pytree import evolve, static
from bvjax._base.status import Status, unless_invalid
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.layout import Layout
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_family
from bvjax._families.links import Likelihood
from bvjax._kernels.sums import weighted_mean
from bvjax._learners.ensemble import (
    MOST_MEMBERS,
    Ensemble,
    EnsembleModel,
    Member,
    as_share,
    first_failure,
)
from bvjax._learners.learner import Learner, as_learner
from bvjax._learners.resampler import Resampler
from bvjax._learners.search_space import SearchSpace

_LONGEST_STEP = 4.0  # under a log or logit link, where a longer Newton step only overshoots
_STEPS_TO_START = 40


class BoostingModel(EnsembleModel):
    """link(mean) = start + rate·(the sum of its members' steps) + offset."""

    _start: Array
    _rate: Array
    _likelihood: Likelihood = static()

    @property
    def family(self) -> Family:
        return self._likelihood.family

    def means(self, x: Points, offset: Array | None, sizes: Sequence[int]) -> Array:
        step = self._averages(lambda m: _limited(self._likelihood, m.mean(x, None)), sizes)
        steps = step * jnp.array(sizes, step.dtype)[:, None]
        eta = self._start + self._rate * steps + (0 if offset is None else offset[None])
        return self._likelihood.link.inverse(eta)


class Boosting(Ensemble):
    """`rounds` fits of a weak `learner`, each to what the earlier ones leave of the deviance.

    Args:
        learner: is fitted by squared error, to working residuals with Fisher's weights.
        family: whose deviance falls, under its default link.
        rate: the share of each fit that is added.
        rows: the chance that a row, or a group, takes part in a round.
        features: the share of the columns in each round. A `Tree` draws them for each split.
    """

    counted_by: ClassVar[str] = "rounds"

    rounds: int = static()
    family: Family = static()
    rate: Array

    def __init__(
        self,
        learner: Learner,
        rounds: int,
        *,
        family: Family = Gaussian(),
        rate: Numbers = 0.1,
        rows: float = 1.0,
        features: float = 1.0,
    ) -> None:
        if as_learner(learner, "learner").loss not in (None, Gaussian()):
            raise ValueError(
                f"The weak learner fits residuals, so it cannot be under {learner.loss}. "
                "Leave it Gaussian, and pass that `family` to Boosting."
            )
        self._set(
            learner=learner,
            rounds=as_count(rounds, "rounds", least=1, most=MOST_MEMBERS),
            family=as_family(family, "family"),
            rate=as_scalar(rate, "rate", POSITIVE),
            rows=as_share(rows, "rows"),
            features=as_share(features, "features"),
        )

    @property
    def loss(self) -> Family:
        return self.family

    @property
    def is_random(self) -> bool:
        return min(self.rows, self.features) < 1 or self.learner.is_random

    def check(self, data: Data) -> None:
        self.family.require_outcomes(data.y, "y", data.prior_weight)
        self.learner.check(evolve(data, offset=None))

    def search_space(self, name: str, data: Data) -> SearchSpace:
        return (
            SearchSpace(self.rate, POSITIVE, 0.1)
            if name == "rate"
            else super().search_space(name, data)
        )

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> BoostingModel:
        if min(self.rows, self.features) < 1:
            self.require_key(key)
        return _boost(self, self.rows_to_fit(data), key)


def _boost(boosting: Boosting, data: Data, key: Array | None) -> BoostingModel:
    likelihood = Likelihood(boosting.family, boosting.family.default_link)
    valid = data.is_valid(boosting.family) & POSITIVE.holds(boosting.rate)
    is_absent = data.is_safe_zero_weight(boosting.family)
    live, x = valid & ((data.prior_weight > 0) | is_absent), jax.tree.map(finite_or_zero, data.x)
    offset = 0 if data.offset is None else jnp.where(live, data.offset, 0)
    y, weight = jnp.where(live, data.y, SAFE), jnp.where(live, data.prior_weight, ~valid)
    rows = evolve(data, x=x, y=y, prior_weight=weight, offset=None)

    def working(start: Array, steps: Array) -> Data:
        """Rows that were held out may have run far, and must not make the rest invalid."""
        eta = start + offset + steps
        is_mild = boosting.family.means.holds_without_overflow(
            likelihood.mean(lax.stop_gradient(eta))
        )
        is_kept = (rows.weight > 0) | is_absent & is_mild
        if likelihood.is_least_squares:  # the steps stay apart, or a large start would round them
            return evolve(rows, y=jnp.where(is_kept, y - (start + offset) - steps, 0))
        eta = jnp.where(is_kept, eta, 0)
        curvature = likelihood.expected_curvature(eta) + jnp.finfo(eta.dtype).tiny ** 0.5
        return evolve(
            rows, y=-likelihood.score(y, eta) / curvature, prior_weight=weight * curvature
        )

    def toward_mean(_: Array, start: Array) -> Array:
        residuals = working(start, 0 * y)
        return start + jnp.clip(jnp.sum(residuals.share * residuals.y), -1, 1)

    mean = weighted_mean(y, rows.share)
    start = likelihood.start(mean) - jnp.sum(rows.share * offset)
    if data.offset is not None and not likelihood.is_least_squares:
        start = lax.fori_loop(0, _STEPS_TO_START, toward_mean, start)
    resampler = Resampler.of(rows)
    warm_start = boosting.inner_warm_start(working(start, 0 * y), key)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(steps: Array, number: Array) -> tuple[Array, Member]:
        own, fit_key = working(start, steps), None
        if key is not None:
            row_key, fit_key = jax.random.split(jax.random.fold_in(key, number))
            if boosting.rows < 1:
                drawn = resampler.without_replacement(row_key, boosting.rows)
                own = evolve(own, count=drawn.count, most_rows=drawn.most_rows)
        member = boosting.fit_member(own, fit_key, warm_start)
        return steps + boosting.rate * _limited(likelihood, member.mean(x, None)), member

    members = lax.scan(advance, 0 * y, jnp.arange(boosting.rounds))[1]
    on_one_edge = [
        ((likelihood.boundary(y) == edge) | (rows.weight == 0)).all() for edge in (-1, 1)
    ]
    status = jnp.where(jnp.logical_or(*on_one_edge), Status.SEPARATED, first_failure(members))
    status = unless_invalid(valid, status)
    return BoostingModel(
        status, members, start, boosting.rate, likelihood, _layout=Layout.of(data.x)
    )


def _limited(likelihood: Likelihood, step: Array) -> Array:
    step = finite_or_zero(step)  # a member takes no step in a row that it cannot estimate
    return jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP) if likelihood.is_unitless else step
