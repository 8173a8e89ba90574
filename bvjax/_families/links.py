"""Links, and the derivatives of a family's deviance along one."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from bvjax._base.arrays import POSITIVE, PROBABILITY, REAL, SAFE, Interval
from bvjax._families.families import Binomial, Gaussian, PowerFamily
from bvjax._families.family import Family


@dataclasses.dataclass(frozen=True)
class Link:
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    means: Interval
    # log μ and log(1 − μ), which stay exact where a probability would round to 0 or 1.
    log_probabilities: Callable[[Array], tuple[Array, Array]] | None = None


def _exp(eta: Array) -> Array:
    return jnp.exp(jnp.maximum(eta, _least_exponent(eta)))


def _least_exponent(like: Array) -> float:
    return math.log(jnp.finfo(like.dtype).tiny) + 1


def _probability(mu: Array) -> Array:
    """Keep a probability from rounding to 0 or 1, where the deviance is infinite."""
    info = jnp.finfo(mu.dtype)
    return jnp.clip(mu, info.tiny, 1 - info.epsneg)


def _symmetric(log_cdf: Callable[[Array], Array]) -> Callable[[Array], tuple[Array, Array]]:
    return lambda eta: (log_cdf(eta), log_cdf(-eta))


def _cloglog_chances(eta: Array) -> tuple[Array, Array]:
    low = jnp.maximum(eta, -40.0)  # below it, log μ is η
    hazard = jnp.exp(jnp.minimum(low, 3.7))
    return jax.nn.log1mexp(hazard) + (eta - low), -jnp.exp(jnp.minimum(eta, 40.0))


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta, REAL),
    "log": Link(jnp.log, _exp, POSITIVE),
    "inverse": Link(jnp.reciprocal, jnp.reciprocal, REAL),
    "logit": Link(
        special.logit,
        lambda eta: _probability(jax.nn.sigmoid(eta)),
        PROBABILITY,
        _symmetric(jax.nn.log_sigmoid),
    ),
    "probit": Link(
        special.ndtri,
        lambda eta: _probability(special.ndtr(eta)),
        PROBABILITY,
        _symmetric(lambda eta: special.log_ndtr(eta, series_order=6)),
    ),
    "cloglog": Link(
        lambda mu: jnp.log(-jnp.log1p(-mu)),
        lambda eta: _probability(-jnp.expm1(-jnp.exp(jnp.minimum(eta, 4.0)))),
        PROBABILITY,
        _cloglog_chances,
    ),
}


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """A family seen through a link, as a function of the linear predictor η."""

    family: Family
    link_name: str

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def is_least_squares(self) -> bool:
        return self.family == Gaussian() and self.link_name == "identity"

    @property
    def is_unitless(self) -> bool:
        """Whether a change in η means the same whatever the units of y."""
        return self.link.means != REAL

    @property
    def is_canonical(self) -> bool:
        if isinstance(self.family, PowerFamily):
            return self.family.power == 1 and self.link_name == "log"
        return self.is_least_squares or (self.family == Binomial() and self.link_name == "logit")

    @property
    def has_edge(self) -> bool:
        """Whether a finite η can lead outside the family's range."""
        return not self.family.means.covers(self.link.means)

    def start(self, mean: Array) -> Array:
        """The η of a mean outcome, or a usable one where that lies on a boundary."""
        eta = self.link.forward(mean)
        usable = jnp.isfinite(eta) & self.family.means.holds(mean)
        return jnp.where(usable, eta, self.link.forward(jnp.full_like(mean, SAFE)))

    def mean(self, eta: Array) -> Array:
        """The mean, or NaN where the link leads outside the family's range."""
        mu = self.link.inverse(eta)
        return jnp.where(self.family.means.holds(mu), mu, jnp.nan) if self.has_edge else mu

    def loss(self, y: Array, eta: Array) -> Array:
        """Half the unit deviance, up to a term in y alone."""
        if chances := self._log_probabilities:
            log_mean, log_rest = chances(eta)
            return -y * log_mean - (1 - y) * log_rest
        # Where y / μ would overflow, the loss goes on as a straight line.
        inside = jnp.maximum(eta, 0.75 * _least_exponent(eta)) if self.link_name == "log" else eta
        line = jnp.where(eta < inside, y * self._natural_slope(inside) * (inside - eta), 0)
        return self.family.unit_deviance(y, self.mean(inside)) / 2 + line

    def score(self, y: Array, eta: Array) -> Array:
        """The derivative of the loss."""
        if self._log_probabilities and self.is_canonical:
            rarer = jax.nn.sigmoid(jnp.where(eta > 0, -eta, eta))
            return jnp.where(eta > 0, 1 - y - rarer, rarer - y)
        if self._log_probabilities:
            return _slope(lambda eta: self.loss(y, eta), eta)
        if self._power is not None and not self.is_canonical:
            return jnp.exp((2 - self._power) * eta) - y * self._natural_slope(eta)
        return (self.mean(eta) - y) * self._natural_slope(eta)

    def observed_curvature(self, y: Array, eta: Array) -> Array:
        return _slope(lambda eta: self.score(y, eta), eta)

    def expected_curvature(self, eta: Array) -> Array:
        """Fisher's weight, which unlike the observed curvature is never negative."""
        if self._log_probabilities and self.is_canonical:
            return self.observed_curvature(jnp.zeros_like(eta), eta)
        if chances := self._log_probabilities:
            return -jnp.multiply(*_slope(chances, eta))
        if self._power is not None:
            return _exp((2 - self._power) * eta)
        return self._natural_slope(eta) * _slope(self.link.inverse, eta)

    def boundary(self, y: Array) -> Array:
        """−1 or 1 for an outcome best fitted by an infinite η of that sign, otherwise 0."""
        means = self.link.means
        return (y >= means.high).astype(y.dtype) - (y <= means.low)

    @property
    def _log_probabilities(self) -> Callable[[Array], tuple[Array, Array]] | None:
        return self.link.log_probabilities if self.family == Binomial() else None

    @property
    def _power(self) -> float | None:
        """The variance's power, where every derivative is an exponential of η."""
        if isinstance(self.family, PowerFamily) and self.link_name == "log":
            return self.family.power
        return None

    def _natural_slope(self, eta: Array) -> Array | float:
        """dθ/dη."""
        if self.is_canonical:
            return 1.0
        if self._power is not None:
            return jnp.exp(jnp.minimum((1 - self._power) * eta, -_least_exponent(eta)))
        slope = self.mean(eta) if self.link_name == "log" else _slope(self.link.inverse, eta)
        return slope / self.family.variance_function(self.mean(eta))


LEAST_SQUARES = Likelihood(Gaussian(), "identity")


def _slope(function: Callable[[Array], Any], x: Array) -> Any:
    """The derivative of an elementwise function."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]
