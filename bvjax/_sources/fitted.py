"""A simulation whose truth is a fitted model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import (
    NON_NEGATIVE,
    Numbers,
    as_scalar,
    is_traced,
    require,
)
from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.design import Points, as_design_or_points
from bvjax._core.functions import as_fitted
from bvjax._core.model import Model
from bvjax._families.families import PowerFamily
from bvjax._families.family import Family
from bvjax._kernels.entry import entry_point
from bvjax._sources.compound import Compound
from bvjax._sources.outcomes import Outcomes, ResampledRatios
from bvjax._sources.simulated import SimulatedSampler
from bvjax._sources.source import Sampler, Source


class FittedSimulation(Source):
    """What `Simulation.from_model` gives.

    Learners see `data.x`, or the columns `x` of the same rows if those are given: so the truth
    may come from one formula while the learner fits another.
    """

    model: Model
    data: Data
    dispersion: Array | None
    test: Data | None
    x: Points | None
    _ratios: Outcomes | None

    @entry_point
    def __init__(
        self,
        model: Model,
        data: Data,
        *,
        dispersion: Numbers = None,
        test: Data | None = None,
        x: Numbers = None,
    ) -> None:
        if not isinstance(model, Model) or model.status.ndim:
            raise ValueError("`model` must be one fitted model. Pass learner.fit(data).")
        if not is_traced(model.status) and model.status != Status.OK:
            raise ValueError("`model` failed to fit, so it cannot be the truth. See its `status`.")
        model.accept_data(data, "data")
        if test is not None:
            model.accept_data(test, "test")
        if _Parts.of(model) and (dispersion is not None or is_traced((model, data))):
            raise ValueError(
                "Sizes come from the real claims, so a FrequencySeverity model takes no "
                "`dispersion`, and needs concrete rows. Make the source outside jit."
            )
        if x is not None and (test is not None or len(x) != len(data)):
            raise ValueError("`x` must have the rows of `data`, and cannot go with a `test`.")
        self._set(
            model=model,
            data=data,
            dispersion=None
            if dispersion is None
            else as_scalar(dispersion, "dispersion", NON_NEGATIVE),
            test=test,
            x=None if x is None else as_design_or_points(x, "x"),
            _ratios=None if dispersion is not None else _ratios(model, data),
        )

    @property
    def loss(self) -> Family:
        return self.model.family

    def sampler(self, key: Array) -> Sampler:
        design = _with_means(self.model, self.data)
        test = design if self.test is None else _with_means(self.model, self.test)
        outcomes = self._outcomes()
        for rows in (design, test):
            self.loss.require_means(rows.y, "model.predict(x)", rows.weight)
            self.loss.require_scale(outcomes.dispersion, rows.weight)
        if self.x is not None:
            design = test = evolve(design, x=self.x, column_names=None)
        sampler = SimulatedSampler(
            test.scrubbed(), design, outcomes, None, None, True, test is design
        )
        # A fit without residuals has a dispersion that is itself rounding.
        return sampler if self.dispersion is None else sampler.resolved()

    def _outcomes(self) -> Outcomes:
        family = self.model.family
        if self.dispersion is not None:
            return Outcomes(family, self.dispersion)
        if family.has_unit_dispersion:
            return Outcomes(family, jnp.ones(()))
        if self._ratios is not None:
            return self._ratios
        dispersion = self.model.summary(self.data).dispersion
        fix = "The model leaves no degrees of freedom to estimate it, so pass one."
        require(dispersion, "dispersion", NON_NEGATIVE, fix=fix)
        return Outcomes(family, dispersion)


class _Parts(NamedTuple):
    """Those of a `FrequencySeverity` model, or of one that wraps it. Sources know no learner."""

    frequency: Model
    severity: Model

    @classmethod
    def of(cls, model: Model) -> _Parts | None:
        parts = [getattr(model, name) for name in cls._fields if hasattr(model, name)]
        return cls(*parts) if len(parts) == 2 else None


def _ratios(model: Model, data: Data) -> Outcomes | None:
    if not isinstance(model.family, PowerFamily) or model.family.has_unit_dispersion:
        return None
    if is_traced((model, data)):
        raise ValueError("Resampling ratios needs concrete rows. Pass `dispersion` under jit.")
    model.family.require_outcomes(data.y, "y", data.weight)
    with jax.ensure_compile_time_eval():
        if parts := _Parts.of(model):
            severity = _mean(as_fitted(parts.severity), data.severities())
            return Compound.of(parts.frequency.family, data, severity)
        return ResampledRatios.of(model.family, data, _mean(as_fitted(model), data))


def _with_means(model: Model, rows: Data) -> Data:
    parts = _Parts.of(model := as_fitted(model))
    claims = _mean(parts.frequency, rows) * rows.exposure if parts else None
    return evolve(rows, y=_mean(model, rows), claims=claims)


@jax.jit
def _mean(model: Model, rows: Data) -> Array:
    return model.unless_failed(model.mean(rows.x, rows.offset))
