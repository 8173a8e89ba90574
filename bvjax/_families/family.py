"""What a family offers, with the checks that all families share."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import (
    NON_NEGATIVE,
    POSITIVE,
    SAFE,
    Interval,
    Numbers,
    as_floats,
    as_key,
    require,
    to_host,
)
from bvjax._base.namespace import is_numpy, xp
from bvjax._base.pytree import Pytree
from bvjax._kernels.backend import block_size
from bvjax._kernels.batching import map_each
from bvjax._kernels.bits import Stream
from bvjax._kernels.blocks import even_size, map_blocks
from bvjax._kernels.compiling import bare_jit, one_off_jit
from bvjax._kernels.entry import entry_point
from bvjax._kernels.sums import once

_DRAWS_PER_BLOCK = 2**16
_INTEGRALS_PER_BLOCK = 2**10
_ELEMENTWISE = {"unit_deviance", "variance_function", "natural_gap", "from_natural_gap"}


class Family(Pytree):
    """An exponential dispersion family.

    The public methods check their inputs. A subclass supplies the mathematics, in which `scale`
    is dispersion / weight and θ is the natural parameter, the antiderivative of 1 / variance.
    """

    means: ClassVar[Interval] = POSITIVE
    default_link: ClassVar[str] = "log"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("bvjax."):
            for name in _ELEMENTWISE & vars(cls).keys():
                if inspect.isfunction(method := vars(cls)[name]):
                    setattr(cls, name, _taking_numpy(method))

    @property
    def outcomes(self) -> Interval:
        return NON_NEGATIVE

    @property
    def has_unit_dispersion(self) -> bool:
        """Whether a fit's dispersion is 1 by definition, rather than estimated."""
        return False

    @property
    def width(self) -> int:
        """How many numbers a prediction has, if it is a vector. See `Scale`."""
        return 0

    @property
    def public(self) -> Family:
        """The loss as the user knows it."""
        return self

    def as_mean(self, value: Array) -> Array:
        """A prediction's mean, if it is held on another scale."""
        return value

    def takes(self, y: Array) -> Array:
        """Whether each row's outcome is in range."""
        return self.outcomes.holds(y) if y.ndim < 2 else self.outcomes.holds(y).all(axis=1)

    @entry_point
    def deviance(self, y: Numbers, mu: Numbers) -> Array:
        """The unit deviance of outcomes `y` from means `mu`, elementwise."""
        y, mu = _broadcastable(y=y, mu=mu)
        self.require_outcomes(y, "y")
        self.require_means(mu, "mu")
        return _unit_deviance(self, y, mu)

    def variance(self, mu: Numbers) -> Array:
        """The variance function."""
        mu = as_floats(mu, "mu")
        self.require_means(mu, "mu")
        return self.variance_function(mu)

    @entry_point
    def centroid(self, predictions: Numbers, axis: int = 0) -> Array:
        """The c that minimizes the mean of `deviance(c, predictions)` along `axis`."""
        predictions = as_floats(predictions, "predictions")
        self.require_means(predictions, "predictions")
        return _centroid(self, jnp.moveaxis(predictions, axis, 0))

    @entry_point
    def noise(self, mu: Numbers, dispersion: Numbers = 1, weight: Numbers = 1) -> Array:
        """The expected unit deviance of an outcome from its own mean `mu`."""
        return _noise(self, *self._parameters(mu, dispersion, weight))

    @entry_point
    def sample(
        self, key: Array, mu: Numbers, dispersion: Numbers = 1, weight: Numbers = 1
    ) -> Array:
        """Outcomes with mean `mu` and variance `dispersion * variance(mu) / weight`.

        An entry of weight 0 counts for nothing, and is `mu` itself.
        """
        return _sample(self, as_key(key), *self._parameters(mu, dispersion, weight))

    def require_outcomes(self, y: Array, name: str, weight: Array | None = None) -> None:
        fix = "Correct or remove those rows, or choose another family."
        require(y, name, self.outcomes, weight=weight, why=f" under {self}", fix=fix)

    def require_means(self, mu: Array, name: str, weight: Array | None = None) -> None:
        fix = "Keep it inside that range, or choose another family."
        require(mu, name, self.means, weight=weight, why=f" under {self}", fix=fix)

    def require_scale(self, dispersion: Array, weight: Array | float) -> None:
        require(dispersion, "dispersion", NON_NEGATIVE)
        require(weight, "weight", NON_NEGATIVE)

    def _parameters(self, mu: Numbers, dispersion: Numbers, weight: Numbers) -> list[Array]:
        mu, dispersion, weight = _broadcastable(mu=mu, dispersion=dispersion, weight=weight)
        self.require_means(mu, "mu")
        self.require_scale(dispersion, weight)
        return [mu, dispersion, weight]

    def rounding(self, mu: Array) -> Array:
        """The expected deviance of `mu` from itself as rounded, at most."""
        eps = np.finfo(jax.dtypes.canonicalize_dtype(mu.dtype)).eps
        return (eps * mu / xp.sqrt(self.variance_function(mu))) ** 2 / 12

    def allows_scale(self, scale: Array) -> Array:
        return POSITIVE.holds(scale)

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        raise NotImplementedError

    def variance_function(self, mu: Array) -> Array:
        raise NotImplementedError

    def natural_gap(self, mu: Array, anchor: Array) -> Array:
        """θ(mu) − θ(anchor), without cancellation."""
        raise NotImplementedError

    def from_natural_gap(self, gap: Array, anchor: Array) -> Array:
        raise NotImplementedError

    def expected_deviance(self, mu: Array, scale: Array) -> Array:
        raise NotImplementedError

    def saturated_log_likelihood(self, y: Array, scale: Array) -> Array:
        """The log density of `y` at a mean of `y`, for REML. By default, less a constant."""
        return -jnp.log(2 * np.pi * scale) / 2

    def draw(self, stream: Stream, mu: Array, scale: Array) -> Array:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))


def _taking_numpy(method: Callable[..., Array]) -> Callable[..., Array]:
    """Results are summarized in NumPy, for which a user's own family need not be written."""
    compiled = one_off_jit(method)

    @functools.wraps(method)
    def call(family: Family, *arrays: Array, **named: Array) -> Array:
        if named or not is_numpy(arrays):
            return method(family, *arrays, **named)
        with jax.core.eval_context():
            return to_host(compiled(family, *arrays))

    return call


def as_loss(value: object, name: str) -> Family:
    if not isinstance(value, Family):
        raise ValueError(f"`{name}` must be a family, such as bv.Poisson(), not {value!r}.")
    return value


def as_family(value: object, name: str, *, takes_classes: bool = False) -> Family:
    family = as_loss(value, name)
    if hasattr(family, "classes") and not (takes_classes and family.default_link == "softmax"):
        raise ValueError(
            f"`{name}` cannot be {family} here. GLM, Simulation and Generator take Categorical, "
            "and ZeroOne is only a `loss`."
        )
    return family


@jax.jit
def _unit_deviance(family: Family, y: Array, mu: Array) -> Array:
    y, mu = jnp.broadcast_arrays(y, mu)
    valid = family.outcomes.holds(y) & family.means.holds(mu)
    return jnp.where(valid, family.unit_deviance(y, mu), jnp.nan)


@jax.jit
def _centroid(family: Family, predictions: Array) -> Array:
    anchor = jax.lax.stop_gradient(predictions.mean(axis=0))
    gaps = family.natural_gap(predictions, anchor[None])
    return family.from_natural_gap(gaps.mean(axis=0), anchor)


@bare_jit
def _noise(family: Family, mu: Array, dispersion: Array, weight: Array) -> Array:
    mu, dispersion, weight = jnp.broadcast_arrays(mu, dispersion, weight)
    random, safe_mu, scale = _random_entries(family, mu, dispersion, weight)
    otherwise = jnp.where(dispersion == 0, 0, jnp.where(weight == 0, jnp.inf, jnp.nan))
    expect = jax.checkpoint(lambda block: family.expected_deviance(*block))
    noise = map_blocks(expect, (safe_mu.ravel(), scale.ravel()), block_size(_INTEGRALS_PER_BLOCK))
    return jnp.where(random, noise.reshape(mu.shape), otherwise)


@bare_jit
def _sample(family: Family, key: Array, mu: Array, dispersion: Array, weight: Array) -> Array:
    shape = np.broadcast_shapes(mu.shape, dispersion.shape, weight.shape)
    # Blocks stay in cache, and are whole vectors: XLA leaves a short row unvectorized.
    count = math.prod(shape)
    size = even_size(count + -count % 32 or 32, _DRAWS_PER_BLOCK, multiple=32)

    def in_blocks(values: Array) -> Array:
        flat = jnp.broadcast_to(values, shape).ravel()
        return jnp.pad(flat, (0, -count % size), constant_values=SAFE).reshape(-1, size)

    scalars = {"dispersion": dispersion, "weight": weight}
    arrays = {name: in_blocks(values) for name, values in scalars.items() if values.ndim}

    def draw(block: Any) -> Array:
        key, mu, own = block
        own = scalars | own
        random, safe_mu, scale = _random_entries(family, mu, **own)
        otherwise = jnp.where((own["dispersion"] == 0) | (own["weight"] == 0), mu, jnp.nan)
        return jnp.where(random, once(family.draw(Stream.of(key), safe_mu, scale)), otherwise)

    keys = key[None] if 0 < count <= size else jax.random.split(key, -(-count // size))
    blocks = keys, in_blocks(mu), arrays
    return map_each(draw, blocks).ravel()[:count].reshape(shape)


def _random_entries(
    family: Family, mu: Array, dispersion: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Which entries have a proper distribution, with a mean and scale that are safe in all."""
    scale = dispersion / jnp.where(weight > 0, weight, 1)
    random = family.means.holds(mu) & family.allows_scale(scale) & (weight > 0)
    return random, jnp.where(random, mu, SAFE), jnp.where(random, scale, 1)


def _broadcastable(**values: Numbers) -> list[Array]:
    arrays = {name: as_floats(value, name) for name, value in values.items()}
    try:
        np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"`{name}` {array.shape}" for name, array in arrays.items())
        raise ValueError(f"The shapes do not broadcast together: {shapes}.") from None
    return list(arrays.values())
