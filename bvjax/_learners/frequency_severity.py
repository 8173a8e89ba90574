"""A pure premium as the product of two models."""

from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced
from bvjax._base.pytree import evolve
from bvjax._base.status import Status, unless_invalid
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._families.families import Tweedie
from bvjax._families.family import Family
from bvjax._host.messages import refuse_rows
from bvjax._learners import tariff
from bvjax._learners.composite import Composite
from bvjax._learners.learner import Learner, as_learner, has_warm_start
from bvjax._learners.linear import LinearModel
from bvjax._learners.path import solve_from

_LOSS = Tweedie(1.5)


class FrequencySeverityModel(Model):
    """Claims for each unit of exposure, times the mean claim."""

    _frequency: Model
    _severity: Model

    @property
    def frequency(self) -> Model:
        return tariff.inheriting(self._frequency, self)

    @property
    def severity(self) -> Model:
        return tariff.inheriting(self._severity, self)

    @property
    def family(self) -> Family:
        return _LOSS

    @property
    def base_rate(self) -> Array:
        frequency, severity = self._multiplicative
        return frequency.base_rate * severity.base_rate

    def trained_on(self, data: Data) -> Model:
        frequency, severity = self._frequency.trained_on(data), self._severity
        severity = severity.trained_on(evolve(data, offset=None, offset_name=None))
        return evolve(super().trained_on(data), _frequency=frequency, _severity=severity)

    def mean(self, x: Points, offset: Array | None) -> Array:
        return self._frequency.mean(x, offset) * self._severity.mean(x, None)

    def ratings(self, data: Data) -> dict[str, Rating]:
        """The products of the two models' tables, whose errors are independent."""
        frequency, severity = self._multiplicative
        parts = {
            "frequency": frequency.ratings(data.frequencies()),
            "severity": severity.ratings(data.severities(), tabled=data),
        }
        tables = tariff.combined(*parts.values())
        return {name: own.with_parts(**parts) for name, own in tables.items()}

    def summarize(self, data: Data) -> NoReturn:
        raise ValueError(
            "Each part has its own summary: model.frequency.summary(data.frequencies()) and "
            "model.severity.summary(data.severities())."
        )

    def explanation(self) -> str:
        parts = {"frequency": self._frequency, "severity": self._severity}
        failed = (
            f" That is the {name}.{own.explanation()}" for name, own in parts.items() if own.status
        )
        return next(failed, "")

    @property
    def _multiplicative(self) -> list[LinearModel]:
        parts: list[Any] = [getattr(own, "model", own) for own in (self._frequency, self._severity)]
        if not all(isinstance(own, LinearModel) and own.link == "log" for own in parts):
            raise ValueError("Relativities need a GLM with a log link for each of the two parts.")
        return [tariff.inheriting(own, self) for own in parts]


class FrequencySeverity(Composite):
    """Fits `frequency` to claims over exposure, and `severity` to the mean claim.

    The data needs `claims`. Their settings are "frequency.k" and so on.
    """

    parts: ClassVar[tuple[str, ...]] = ("frequency", "severity")

    frequency: Learner
    severity: Learner

    def __init__(self, frequency: Learner, severity: Learner) -> None:
        self._set(
            frequency=as_learner(frequency, "frequency"), severity=as_learner(severity, "severity")
        )

    @property
    def loss(self) -> Family:
        return _LOSS

    @property
    def is_random(self) -> bool:
        return self.frequency.is_random or self.severity.is_random

    @property
    def batch_size(self) -> int | None:
        return min(
            filter(None, (self.frequency.batch_size, self.severity.batch_size)), default=None
        )

    def data_for(self, part: str, data: Data) -> Data:
        return data.frequencies() if part == "frequency" else data.severities()

    def check(self, data: Data) -> None:
        self.frequency.check(data.frequencies())
        sizes, family = data.severities(), self.severity.loss
        if not is_traced(sizes):
            has_claims = np.asarray(sizes.weight) > 0
            if not has_claims.any():
                raise ValueError("No row has a claim, so there is no severity to fit.")
            if family is not None and not family.outcomes.holds(0.0):
                problem = f"A claim has no loss, which {family} excludes,"
                remedy = "Count only the claims that cost something, or use Tweedie."
                refuse_rows(has_claims & (np.asarray(data.y) == 0), problem, remedy)
        self.severity.check(sizes)

    def lean(self) -> FrequencySeverity:
        return self.with_each(lambda part: part.lean())

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> Model:
        starts, parts = warm_start or (None, None), self._parts(data, key)
        pairs = zip(starts, parts, strict=True)
        return _joined(data, *(solve_from(part, start, *rest) for start, (part, *rest) in pairs))

    def init_warm_start(
        self, data: Data, key: Array | None, earlier: PyTree = None
    ) -> tuple[Model, PyTree]:
        pairs = zip(earlier or (None, None), self._parts(data, key), strict=True)
        models, starts = zip(
            *(part.init_warm_start(*rest, own) for own, (part, *rest) in pairs), strict=True
        )
        return _joined(data, *models), starts

    def blank_start(self, data: Data) -> PyTree:
        starts = tuple(part.blank_start(own) for part, own, _ in self._parts(data, None))
        return starts if has_warm_start(self) else None

    def _parts(self, data: Data, key: Array | None) -> list[tuple[Any, ...]]:
        keys = (None, None) if key is None else jax.random.split(key)
        pairs = zip(self.parts, keys, strict=True)
        return [(getattr(self, part), self.data_for(part, data), key) for part, key in pairs]


def _joined(data: Data, frequency: Model, severity: Model) -> Model:
    status = jnp.where(frequency.status == Status.OK, severity.status, frequency.status)
    is_stray = (data.prior_weight > 0) & (data.claims == 0) & (data.y != 0)
    status = unless_invalid(~is_stray.any(), status)
    return FrequencySeverityModel(status, frequency, severity)
