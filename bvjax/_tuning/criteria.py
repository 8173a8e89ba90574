"""What `tune` minimizes. Each evaluation starts its fits from those of the last that succeeded."""

from typing import Protocol

import jax
import numpy as np
from jax import Array

from bvjax._base.pytree import evolve
from bvjax._engine.reducer import Plan
from bvjax._learners.learner import Learner
from bvjax._verbs.one_fit import OneFit
from bvjax._verbs.plan import RunOptions, has_reference, reference_plan
from bvjax._verbs.refits import blank_start
from bvjax._verbs.risk import Risk, compile_gradient, mean_risk, unless_failed, value_and_gradient

Evaluation = tuple[float, dict[int, np.ndarray], np.ndarray]  # with the value and status counts


class Criterion(Protocol):
    constant: float  # the rest of the risk, which no setting changes
    is_error: bool  # whether it is a prediction error, unlike REML
    is_rough: bool  # whether a value is final only once it is asked for again

    def compile(self, learner: Learner, leaves: tuple[int, ...]) -> None: ...

    def gradient(self, learner: Learner, leaves: tuple[int, ...]) -> Evaluation:
        """In the learner's leaves of these numbers."""

    def traced_value(self, learner: Learner) -> Array: ...


def criterion_of(reducer: Risk, options: RunOptions) -> Criterion:
    if reducer.sampler.criterion is None:
        return _OfRefits(reducer, options)
    return _OfOneFit(reducer)


class _OfRefits:
    is_error, is_rough = True, False
    plan: Plan

    def __init__(self, reducer: Risk, options: RunOptions) -> None:
        self.constant = float(reducer.noise() or 0)
        if reducer.learner.merges_ties and not has_reference(reducer.sampler, reducer.loss):
            sampler, within = reducer.sampler.merged(reducer.loss)
            reducer, self.constant = evolve(reducer, sampler=sampler), self.constant + within
        self.plan = options.plan(reducer.learner, reducer.sampler, reducer.streams, reducer.loss)
        if has_reference(reducer.sampler, reducer.loss):
            reducer, self.plan = reducer.reference(), reference_plan(reducer.learner, self.plan)
        blank = blank_start(reducer.learner, reducer.sampler.pooled)
        self.reducer = evolve(reducer, warm_start=blank)

    def compile(self, learner: Learner, leaves: tuple[int, ...]) -> None:
        compile_gradient(self.reducer.specialized(learner), leaves, self.plan)

    def gradient(self, learner: Learner, leaves: tuple[int, ...]) -> Evaluation:
        reducer, count = self.reducer.warm_started(learner), self.plan.replicates
        (total, status_counts), gradient = jax.device_get(
            value_and_gradient(reducer, leaves, self.plan)
        )
        if not status_counts[1:].any():
            self.reducer = evolve(self.reducer, warm_start=reducer.warm_start)
        return float(total) / count, {i: own / count for i, own in gradient.items()}, status_counts

    def traced_value(self, learner: Learner) -> Array:
        return mean_risk(evolve(self.reducer, learner=learner), self.plan)


class _OfOneFit:
    constant, is_rough = 0.0, True

    def __init__(self, reducer: Risk) -> None:
        work = OneFit.of(reducer.learner, reducer.sampler, reducer.loss)
        self.work = evolve(work, warm_start=blank_start(work.learner, work.data))
        self.is_error = not work.is_reml

    def compile(self, learner: Learner, leaves: tuple[int, ...]) -> None:
        """It is one program."""

    def gradient(self, learner: Learner, leaves: tuple[int, ...]) -> Evaluation:
        # A rough fit is off by the square of its last step, and the steps of a search shrink.
        work = self._for(learner.rough())
        (value, (status_counts, warm_start)), gradient = work.value_and_gradient(leaves)
        if not np.asarray(status_counts)[1:].any():
            self.work = evolve(self.work, warm_start=warm_start)
        return float(value), jax.device_get(gradient), np.asarray(status_counts)

    def traced_value(self, learner: Learner) -> Array:
        return unless_failed(*self._for(learner).value(), 0.0)

    def _for(self, learner: Learner) -> OneFit:
        return evolve(self.work, learner=learner.for_one_fit(self.work.data.x, self.work.is_reml))
