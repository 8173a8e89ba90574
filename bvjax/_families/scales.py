"""Losses on predictions that are vectors, in the form in which their moments are summed.

Each of a point's `width` outputs has a deviance of its own, so that the moments need not know of
vectors. Only a centroid, and a deviance from an outcome, take a point's outputs together.
"""

import numpy as np
from jax import Array

from bvjax._base.namespace import xp
from bvjax._base.pytree import static
from bvjax._families.classes import Categorical, ZeroOne, one_hot, sums_to_one
from bvjax._families.families import Binomial, Gaussian
from bvjax._families.family import Family
from bvjax._kernels import special


class Scale(Gaussian):
    """Squared error, summed over the outputs."""

    loss: Family = static()
    outputs: int = static()

    @property
    def width(self) -> int:
        return self.outputs

    @property
    def public(self) -> Family:
        return self.loss

    def from_means(self, rows: Array) -> Array:
        return rows

    def deviance_from(self, y: Array, value: Array) -> Array:
        """That of rows of outcomes from predictions on this scale, for each point."""
        return ((y - value) ** 2).sum(axis=-1)

    def by_point(self, outputs: Array) -> Array:
        return outputs.reshape(*outputs.shape[:-1], outputs.shape[-1] // self.width, self.width)

    def centroid(self, predictions: Array, axis: int = 0) -> Array:
        return self.from_natural_gap(mean := predictions.mean(axis=axis), 0 * mean)


class Votes(Scale):
    """A 1 for the likeliest class, so that the mean holds each class's share of the votes."""

    def from_means(self, rows: Array) -> Array:
        votes = one_hot(rows.argmax(axis=-1).astype(rows.dtype), self.width)
        return xp.where(xp.isnan(rows).any(axis=-1, keepdims=True), np.nan, votes)

    def deviance_from(self, y: Array, value: Array) -> Array:
        return 1 - (y * value).sum(axis=-1)


class LogProbabilities(Scale):
    """Log-probabilities, which keep their digits where a probability would round to 0 or 1."""

    def from_means(self, rows: Array) -> Array:
        sums = rows.sum(axis=-1, keepdims=True)
        return xp.where(sums_to_one(rows)[..., None], xp.log(rows / sums), np.nan)

    def as_mean(self, value: Array) -> Array:
        return xp.exp(value)

    def deviance_from(self, y: Array, value: Array) -> Array:
        of_outcome = self.unit_deviance(xp.log(xp.where(y > 0, y, 1)), value)
        return xp.where(y > 0, of_outcome, 2 * xp.exp(value)).sum(axis=-1)

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        """Poisson's, whose sum over the classes is twice their divergence."""
        chance = xp.exp(y)
        direct = xp.exp(mu) - chance * (1 + mu - y)
        return 2 * special.with_series_near_zero(mu - y, direct, 0.0, chance)

    def from_natural_gap(self, gap: Array, anchor: Array) -> Array:
        return log_softmax(self.by_point(anchor + gap)).reshape(gap.shape)


def log_softmax(logits: Array) -> Array:
    logits = logits - logits.max(axis=-1, keepdims=True)
    return logits - xp.log(xp.exp(logits).sum(axis=-1, keepdims=True))


def scale_of(loss: Family, width: int) -> Scale:
    if isinstance(loss, ZeroOne):
        return Votes(loss, width)
    if isinstance(loss, Categorical):
        if width != (loss.classes or width):
            raise ValueError(f"There are {width} probabilities for each point, unlike in {loss}.")
        return LogProbabilities(loss.with_classes(width), width)
    if loss == Binomial() and width == 2:
        return LogProbabilities(loss, width)
    if loss != Gaussian():
        raise ValueError(
            f"{loss} scores one number for each point, not {width}. "
            "Pass loss=bv.Gaussian(), bv.Categorical(classes) or bv.ZeroOne()."
        )
    return Scale(loss, width)
