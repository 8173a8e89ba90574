"""Links, and the derivatives of a family's deviance along one."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from bvjax._core.arrays import POSITIVE, PROBABILITY, REAL, SAFE, Interval
from bvjax._core.families import Binomial, Gaussian, PowerFamily
from bvjax._core.family import Family


@dataclasses.dataclass(frozen=True)
class Link:
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    means: Interval


def _exp(eta: Array) -> Array:
    return jnp.exp(jnp.maximum(eta, math.log(jnp.finfo(eta.dtype).tiny) + 1))


def _probability(mu: Array) -> Array:
    """Keep a probability from rounding to 0 or 1, where the deviance is infinite."""
    info = jnp.finfo(mu.dtype)
    return jnp.clip(mu, info.tiny, 1 - info.epsneg)


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta, REAL),
    "log": Link(jnp.log, _exp, POSITIVE),
    "inverse": Link(jnp.reciprocal, jnp.reciprocal, REAL),
    "logit": Link(special.logit, lambda eta: _probability(jax.nn.sigmoid(eta)), PROBABILITY),
    "probit": Link(special.ndtri, lambda eta: _probability(special.ndtr(eta)), PROBABILITY),
    "cloglog": Link(
        lambda mu: jnp.log(-jnp.log1p(-mu)),
        lambda eta: _probability(-jnp.expm1(-jnp.exp(jnp.minimum(eta, 4.0)))),
        PROBABILITY,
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

    def start(self, mean: Array) -> Array:
        """The η of a mean outcome, or a usable one where that lies on a boundary."""
        eta = self.link.forward(mean)
        usable = jnp.isfinite(eta) & self.family.means.holds(mean)
        return jnp.where(usable, eta, self.link.forward(jnp.full_like(mean, SAFE)))

    def mean(self, eta: Array) -> Array:
        """The mean, or NaN where the link leads outside the family's range."""
        mu = self.link.inverse(eta)
        if self.family.means.covers(self.link.means):
            return mu
        return jnp.where(self.family.means.holds(mu), mu, jnp.nan)

    def score(self, y: Array, eta: Array) -> Array:
        """The derivative of half the unit deviance."""
        return (self.mean(eta) - y) * self._natural_slope(eta)

    def observed_curvature(self, y: Array, eta: Array) -> Array:
        return _slope(lambda eta: self.score(y, eta), eta)

    def expected_curvature(self, eta: Array) -> Array:
        """Fisher's weight, which unlike the observed curvature is never negative."""
        return self._natural_slope(eta) * _slope(self.link.inverse, eta)

    def pull(self, y: Array) -> Array:
        """−1 or 1 for an outcome best fitted by an infinite η of that sign, otherwise 0."""
        means = self.link.means
        return (y >= means.high).astype(y.dtype) - (y <= means.low)

    def _natural_slope(self, eta: Array) -> Array | float:
        """dθ/dη."""
        if self.is_canonical:
            return 1.0
        if isinstance(self.family, PowerFamily) and self.link_name == "log":
            return 1 / _exp((self.family.power - 1) * eta)
        return _slope(self.link.inverse, eta) / self.family.variance_function(self.mean(eta))


def _slope(function: Callable[[Array], Array], x: Array) -> Array:
    """The derivative of an elementwise function."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]
