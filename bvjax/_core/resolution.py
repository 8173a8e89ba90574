"""Whether outcomes are so far from 0 that rounding would show in what a study measures."""

from jax import Array

from bvjax._base.arrays import to_host, without_gradient
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._families.classes import OfClasses
from bvjax._families.family import Family
from bvjax._kernels.compiling import numpy_if_small

_FAR = 100  # standard deviations of the outcomes
_MOST_ROUNDING = 0.02  # of means, as a share of the variance that is to be measured


def rounding_shows(rounding: Array, noise: Array, rows: Array) -> Array:
    """Whether a deviance from `rounding` is felt beside the variance of a mean of so many rows."""
    return rounding > _MOST_ROUNDING * noise / rows


def is_rounded_away(loss: Family, data: Data, noise: Array | None = None) -> Array:
    """`rounding_shows` for real data. If its `noise` is not known, all its scatter counts."""
    if loss.width or data.y.ndim > 1 or isinstance(loss, OfClasses):
        return xp.zeros_like(to_host(0.0 if noise is None else noise), bool)
    return _is_rounded_away(loss, *without_gradient((evolve(data, x=None), noise)))


@numpy_if_small
def _is_rounded_away(loss: Family, data: Data, noise: Array | None) -> Array:
    typical = data.y[data.weight.argmax()]
    deviations = xp.where(data.weight > 0, data.y - typical, 0)
    shift = (data.share * deviations).sum()
    mean, variance = typical + shift, (data.share * (deviations - shift) ** 2).sum()
    noise = variance / loss.variance_function(mean) if noise is None else noise
    is_far = deviations.any() & (mean**2 > _FAR**2 * variance)
    return is_far & rounding_shows(loss.rounding(mean), noise, data.copies.sum())
