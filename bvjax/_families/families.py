"""The seven families: how outcomes scatter, and how predictions are scored."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import (
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    PROPORTION,
    REAL,
    Interval,
    Numbers,
    is_traced,
    require,
)
from bvjax._base.namespace import xp
from bvjax._base.pytree import static
from bvjax._families import noise, samplers
from bvjax._families.family import Family
from bvjax._host.messages import refuse_rows
from bvjax._kernels import special
from bvjax._kernels.bits import Stream


class Gaussian(Family):
    """Constant variance: the deviance is the squared error."""

    means: ClassVar[Interval] = REAL
    default_link: ClassVar[str] = "identity"

    @property
    def outcomes(self) -> Interval:
        return REAL

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return (y - mu) ** 2

    def variance_function(self, mu: Array) -> Array:
        return xp.ones_like(mu)

    def natural_gap(self, mu: Array, anchor: Array) -> Array:
        return mu - anchor

    def from_natural_gap(self, gap: Array, anchor: Array) -> Array:
        return anchor + gap

    def expected_deviance(self, mu: Array, scale: Array) -> Array:
        return scale

    def draw(self, stream: Stream, mu: Array, scale: Array) -> Array:
        return mu + jnp.sqrt(scale) * samplers.normal(stream, mu)


class PowerFamily(Family):
    """Variance μᵖ."""

    power: ClassVar[float]

    @property
    def outcomes(self) -> Interval:
        return NON_NEGATIVE if self.power < 2 else POSITIVE

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return 2 * special.half_power_deviance(y, mu, self.power)

    def variance_function(self, mu: Array) -> Array:
        return special.power(mu, self.power)

    def natural_gap(self, mu: Array, anchor: Array) -> Array:
        order = 1 - self.power
        return special.power(anchor, order) * special.box_cox(special.log_ratio(mu, anchor), order)

    def from_natural_gap(self, gap: Array, anchor: Array) -> Array:
        order = 1 - self.power
        relative = gap / special.power(anchor, order)
        return anchor * xp.exp(xp.log1p(order * relative) / order if order else relative)

    def expected_deviance(self, mu: Array, scale: Array) -> Array:
        if self.power == 1:
            return noise.poisson(mu, scale)
        return noise.gamma(scale) if self.power == 2 else noise.tweedie(mu, scale, self.power)

    def draw(self, stream: Stream, mu: Array, scale: Array) -> Array:
        p = self.power
        if p == 1:
            return scale * samplers.poisson(stream, mu / scale)
        if p == 2:
            draws = mu * scale * samplers.gamma(stream, 1 / scale)
            return jnp.maximum(draws, jnp.finfo(mu.dtype).tiny)
        claims = samplers.poisson(stream.fork(0), special.power(mu, 2 - p) / (scale * (2 - p)))
        total = samplers.gamma(stream.fork(1), claims * ((2 - p) / (p - 1)))
        return jnp.where(claims > 0, scale * (p - 1) * special.power(mu, p - 1) * total, 0)


class Poisson(PowerFamily):
    """Variance μ: counts, and claim frequencies."""

    power: ClassVar[float] = 1.0

    @property
    def has_unit_dispersion(self) -> bool:
        return True

    def saturated_log_likelihood(self, y: Array, scale: Array) -> Array:
        return -special.log_factorial_excess(y / scale)


class Gamma(PowerFamily):
    """Variance μ²: positive amounts, such as claim sizes."""

    power: ClassVar[float] = 2.0

    def saturated_log_likelihood(self, y: Array, scale: Array) -> Array:
        return -jnp.log(scale * y) - special.log_factorial_excess(1 / scale)


class Tweedie(PowerFamily):
    """Variance μ to a `power` from 1 to 2: a Poisson number of Gamma claims."""

    power: float = static()  # type: ignore[misc]

    def __init__(self, power: float) -> None:
        self._set(power=_static_number(power, "power", Interval(1.0, 2.0, closed=True)))


class InverseGaussian(PowerFamily):
    """Variance μ³: positive amounts with a long tail."""

    power: ClassVar[float] = 3.0

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return ((y - mu) / mu) ** 2 / y

    def expected_deviance(self, mu: Array, scale: Array) -> Array:
        return scale

    def saturated_log_likelihood(self, y: Array, scale: Array) -> Array:
        return super().saturated_log_likelihood(y, scale) - 1.5 * jnp.log(y)

    def draw(self, stream: Stream, mu: Array, scale: Array) -> Array:
        return mu * samplers.inverse_gaussian(stream, scale * mu)


class Binomial(Family):
    """Variance μ(1 − μ): proportions, with the number of trials as the weight."""

    means: ClassVar[Interval] = PROBABILITY
    default_link: ClassVar[str] = "logit"

    @property
    def outcomes(self) -> Interval:
        return PROPORTION

    @property
    def has_unit_dispersion(self) -> bool:
        return True

    def require_scale(self, dispersion: Array, weight: Array | float) -> None:
        super().require_scale(dispersion, weight)
        if not is_traced((dispersion, weight)):
            with np.errstate(divide="ignore", invalid="ignore"):
                trials = np.atleast_1d(np.asarray(weight) / np.asarray(dispersion)).ravel()
                bad = POSITIVE.holds(trials) & ~_is_whole(trials)
            problem = "Under Binomial(), `weight / dispersion` must be whole, but is not"
            refuse_rows(bad, problem, "Use the number of trials as the weight.", trials)

    def allows_scale(self, scale: Array) -> Array:
        return POSITIVE.holds(scale) & _is_whole(1 / scale)

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return _poisson_deviance(y, mu) + _poisson_deviance(1 - y, 1 - mu)

    def variance_function(self, mu: Array) -> Array:
        return mu * (1 - mu)

    def natural_gap(self, mu: Array, anchor: Array) -> Array:
        return special.log_ratio(mu, anchor) - special.log_ratio(1 - mu, 1 - anchor)

    def from_natural_gap(self, gap: Array, anchor: Array) -> Array:
        return anchor / (anchor + (1 - anchor) * xp.exp(-gap))

    def expected_deviance(self, mu: Array, scale: Array) -> Array:
        return noise.binomial(mu, scale)

    def saturated_log_likelihood(self, y: Array, scale: Array) -> Array:
        trials, hits, misses = (special.log_factorial_excess(n / scale) for n in (1, y, 1 - y))
        return trials - hits - misses

    def draw(self, stream: Stream, mu: Array, scale: Array) -> Array:
        trials = jnp.round(1 / scale)
        count = samplers.binomial(stream, trials, mu)
        return jnp.where(count == trials, 1, count / trials)  # XLA's n·(1/n) may not be 1


class NegativeBinomial(Family):
    """Variance μ + μ² / `theta`: overdispersed counts."""

    theta: float = static()

    def __init__(self, theta: float) -> None:
        self._set(theta=_static_number(theta, "theta", POSITIVE))

    @property
    def has_unit_dispersion(self) -> bool:
        return True

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        # A sum of two Poisson deviances, where the usual form is a difference.
        ratio = (y + self.theta) / (mu + self.theta)
        log_ratio = xp.log1p((y - mu) / (mu + self.theta))
        return _poisson_deviance(y, mu * ratio) + 2 * self.theta * special.exp_excess(log_ratio)

    def variance_function(self, mu: Array) -> Array:
        return mu + mu**2 / self.theta

    def natural_gap(self, mu: Array, anchor: Array) -> Array:
        low, high = xp.where(mu < anchor, mu, anchor), xp.where(mu < anchor, anchor, mu)
        size = xp.log1p(self.theta * (high - low) / (low * (high + self.theta)))
        return xp.where(mu < anchor, -size, size)

    def from_natural_gap(self, gap: Array, anchor: Array) -> Array:
        return anchor * xp.exp(gap) / (1 - anchor / self.theta * xp.expm1(gap))

    def expected_deviance(self, mu: Array, scale: Array) -> Array:
        return noise.negative_binomial(mu, scale, self.theta)

    def saturated_log_likelihood(self, y: Array, scale: Array) -> Array:
        counts = y + self.theta, self.theta, y
        whole, shape, own = (special.log_factorial_excess(n / scale) for n in counts)
        return whole - shape - own - jnp.log1p(y / self.theta)

    def draw(self, stream: Stream, mu: Array, scale: Array) -> Array:
        mean = mu / self.theta * samplers.gamma(stream.fork(1), self.theta / scale)
        return scale * samplers.poisson(stream.fork(0), mean)


def _poisson_deviance(y: Array, mu: Array) -> Array:
    return 2 * special.half_power_deviance(y, mu, 1)


def _is_whole(trials: Numbers) -> Any:
    return abs(trials - trials.round()) <= 1e-6 * trials


def _static_number(value: float, name: str, allowed: Interval) -> float:
    if is_traced(value) or np.ndim(value) != 0:
        raise ValueError(f"`{name}` is static, so it must be one plain number.")
    require(float(value), name, allowed)
    return float(value)
