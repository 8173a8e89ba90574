"""Outcomes that are classes: their family, and the loss that counts mistakes."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._base.arrays import (
    PROPORTION,
    SAFE,
    Interval,
    Numbers,
    aligned,
    as_count,
    as_floats,
    as_key,
    is_traced,
    require,
    to_host,
)
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve, static
from bvjax._families import noise
from bvjax._families.families import Binomial
from bvjax._families.family import Family
from bvjax._host.messages import refuse_rows
from bvjax._kernels import special
from bvjax._kernels.entry import entry_point

MOST_CLASSES = 100_000
_SLACK = 1e-3  # in a sum of probabilities, which may have been printed or kept in half precision


class OfClasses(Family):
    """An outcome is a label from 0, or a row of probabilities."""

    means: ClassVar[Interval] = PROPORTION
    classes: int | None = static()  # None if the data or the model is to say

    def require_outcomes(self, y: Array, name: str, weight: Array | None = None) -> None:
        if y.ndim > 1:
            return self.require_means(y, name, weight)
        if not is_traced((y, weight)):
            bad = ~self.takes(to_host(y)) & (True if weight is None else np.asarray(weight) != 0)
            last = "" if self.classes is None else f" to {self.classes - 1}"
            problem = f"`{name}` must hold whole labels from 0{last} under {self}, but does not"
            refuse_rows(bad, problem, "Number the classes from 0.", np.atleast_1d(y))

    def require_means(self, mu: Array, name: str, weight: Array | None = None) -> None:
        if mu.ndim < 1 or mu.shape[-1] != (self.classes or mu.shape[-1]):
            raise ValueError(
                f"`{name}` has shape {mu.shape}, but {self} needs a probability for each class, "
                "along the last axis."
            )
        if is_traced((mu, weight)):
            return
        rows = to_host(mu).reshape(-1, mu.shape[-1])
        require(rows, name, PROPORTION, weight=weight, why=", as probabilities are")
        bad = ~sums_to_one(rows) & (True if weight is None else np.asarray(weight) != 0)
        problem = f"The probabilities in `{name}` do not sum to 1"
        refuse_rows(bad, problem, "Divide them by their sum.", rows.sum(axis=1))

    def takes(self, y: Array) -> Array:
        if y.ndim > 1:
            return PROPORTION.holds(y).all(axis=-1) & sums_to_one(y)
        return (y >= 0) & (y < (self.classes or MOST_CLASSES)) & (y == xp.round(y))

    def with_classes(self, classes: int | None) -> OfClasses:
        return evolve(self, classes=classes)


def classes_of(family: Family | None) -> int | None:
    """How many it has, if it is of classes and knows."""
    return family.classes if isinstance(family, OfClasses) else None


class ZeroOne(OfClasses):
    """A loss of 1 where the likeliest class is wrong. Ties go to the lowest class."""

    def __init__(self) -> None:
        self._set(classes=None)

    def require_outcomes(self, y: Array, name: str, weight: Array | None = None) -> None:
        if y.ndim > 1 or is_traced(y) or np.nanmax(y) > 1:
            return super().require_outcomes(y, name, weight)
        Binomial().require_outcomes(y, name, weight)  # a number may be the second class's share

    def require_means(self, mu: Array, name: str, weight: Array | None = None) -> None:
        if mu.ndim > 1:
            return super().require_means(mu, name, weight)
        require(mu, name, PROPORTION, weight=weight, why=", as the chance of class 1")

    def __repr__(self) -> str:
        return "ZeroOne()"


class Categorical(OfClasses):
    """A mean is a row of probabilities, and the deviance twice the Kullback-Leibler divergence."""

    default_link: ClassVar[str] = "softmax"

    def __init__(self, classes: int) -> None:
        self._set(classes=as_count(classes, "classes", least=2, most=MOST_CLASSES))

    @property
    def has_unit_dispersion(self) -> bool:
        return True

    @entry_point
    def deviance(self, y: Numbers, mu: Numbers) -> Array:
        """That of each label or row of probabilities `y`. Labels have one axis fewer than `mu`."""
        y, mu = as_floats(y, "y"), as_floats(mu, "mu")
        self.require_means(mu, "mu")
        if y.ndim < mu.ndim:
            self.require_outcomes(y.ravel(), "y")
            y = jnp.where(
                self.takes(y.ravel()).reshape(*y.shape, 1), one_hot(y, mu.shape[-1]), np.nan
            )
        self.require_means(y, "y")
        return self.unit_deviance(*jnp.broadcast_arrays(y, mu))

    @entry_point
    def centroid(self, predictions: Numbers, axis: int = 0) -> Array:
        """The softmax of the mean log-probability along `axis`."""
        self.require_means(predictions := as_floats(predictions, "predictions"), "predictions")
        return jax.nn.softmax(jnp.log(predictions).mean(axis=axis))

    @entry_point
    def noise(self, mu: Numbers, dispersion: Numbers = 1, weight: Numbers = 1) -> Array:
        mu, trials = self._trials(mu, dispersion, weight)
        is_random = (mu > 0) & (mu < 1) & jnp.isfinite(trials)[..., None]
        scale = jnp.where(is_random, 1 / trials[..., None], 1).ravel()
        chance = jnp.where(is_random, mu, SAFE).ravel()
        each = noise.of_one_class(chance, scale, jnp.log(chance))
        return jnp.where(is_random, each.reshape(mu.shape), 0).sum(axis=-1)

    @entry_point
    def sample(
        self, key: Array, mu: Numbers, dispersion: Numbers = 1, weight: Numbers = 1
    ) -> Array:
        """Each class's share of `weight / dispersion` trials. One trial gives a single 1."""
        mu, trials = self._trials(mu, dispersion, weight)
        is_random = jnp.isfinite(trials) & (trials > 0)
        trials, by_class = jnp.where(is_random, jnp.round(trials), 1), jnp.moveaxis(mu, -1, 0)
        given_the_rest = by_class / lax.cumsum(by_class, reverse=True)

        def draw(left: Array, each: tuple[Array, Array]) -> tuple[Array, Array]:
            key, chance = each
            share = Binomial().sample(
                key, jnp.where((chance > 0) & (chance < 1), chance, SAFE), 1, left
            )
            count = jnp.round(left * jnp.where(chance >= 1, 1, jnp.where(chance > 0, share, 0)))
            return left - count, count

        keys = jax.random.split(as_key(key), len(by_class))
        counts = jnp.moveaxis(lax.scan(draw, trials, (keys, given_the_rest))[1], 0, -1)
        is_known = jnp.isfinite(mu)
        return jnp.where(is_random[..., None] & is_known, counts / trials[..., None], mu)

    def require_scale(self, dispersion: Array, weight: Array | float) -> None:
        Binomial().require_scale(dispersion, weight)

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        each = special.half_power_deviance(y, xp.where(mu > 0, mu, 1), 1)
        return 2 * xp.where(mu > 0, each, xp.where(y > 0, np.inf, 0)).sum(axis=-1)

    def variance_function(self, mu: Array) -> Array:
        return mu * (1 - mu)

    def _trials(self, mu: Numbers, dispersion: Numbers, weight: Numbers) -> tuple[Array, Array]:
        mu, dispersion = as_floats(mu, "mu"), as_floats(dispersion, "dispersion")
        self.require_means(mu, "mu")
        self.require_scale(dispersion, weight := as_floats(weight, "weight"))
        return mu, jnp.broadcast_to(jnp.divide(*aligned(weight, dispersion)), mu.shape[:-1])


ANY_CLASSES = Categorical(2).with_classes(None)


def sums_to_one(rows: Array) -> Array:
    return abs(rows.sum(axis=-1) - 1) <= _SLACK


def one_hot(labels: Array, classes: int) -> Array:
    return xp.equal(*aligned(labels[..., None], np.arange(classes))).astype(labels.dtype)


def as_rows(y: Array, width: int) -> Array:
    """Outcomes as `(n, width)`. With two classes, a number is the share of the second."""
    if y.ndim > 1:
        return y
    return xp.stack([1 - y, y], axis=1) if width == 2 else one_hot(y, width)
