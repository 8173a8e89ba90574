"""What the fit to real data shows of the errors that its resamples cannot show."""

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from bvjax._base.arrays import SAFE, finite_or_zero, is_traced, without_gradient
from bvjax._base.namespace import xp
from bvjax._core.data import Data
from bvjax._core.groups import by_unit
from bvjax._families.classes import as_rows
from bvjax._families.family import Family
from bvjax._kernels.compiling import numpy_if_small
from bvjax._kernels.sums import norm
from bvjax._learners.learner import Learner
from bvjax._results.terms import Sample, Scoring, Term
from bvjax._verbs.deviance import deviances_of


def has_too_many_parameters(learner: Learner, data: Data) -> Array | bool:
    """Whether its effective ones pass a third of the rows. They are counted only if they might."""
    if (most := learner.most_parameters(data)) is None:
        return False
    rows = len(data) if is_traced(data.prior_weight) else np.count_nonzero(data.prior_weight)
    return bool(3 * most > rows) and _counts_too_many(learner, data)


@jax.jit
def _counts_too_many(learner: Learner, data: Data) -> Array:
    learner, data = jax.lax.stop_gradient((learner, data))
    return 3 * learner.solve(data, None).effective_parameters(data) > data.copies.sum() + 1e-3


@numpy_if_small
def describe_sample(loss: Family, data: Data, fitted: Float[Array, "learners rows"]) -> Sample:
    """For each learner, from its `fitted` values. Its parameters are not counted yet."""
    data, fitted = without_gradient((data, fitted))
    scoring = Scoring(loss, data.weight, groups=data.groups, is_sample=True).repeated(len(fitted))
    is_unit = by_unit(data.groups, data.weight)[None] > 0
    # The variance is about a sum of these squares, and as uncertain as that sum.
    pearson, mu = _residuals(loss, data, fitted)
    residuals = by_unit(data.groups, scoring.share * pearson)
    length = norm(residuals)
    shares = (residuals / xp.where(length > 0, length, 1)[:, None]) ** 2
    scatter = norm(xp.where(is_unit, shares - 1 / is_unit.sum(), 0))
    # Residuals of 0, as from a fit that interpolates, say nothing: normal ones stand in.
    relative_error = xp.where(length > 0, scatter, xp.sqrt(2 / is_unit.sum()))
    deviance = Term(deviances_of(loss, mu, data), pearson[:, :0])
    training = scoring.mean(deviance), scoring.standard_error(deviance)
    return Sample(relative_error, *training, xp.zeros_like(length, bool))


def _residuals(loss: Family, data: Data, fitted: Array) -> tuple[Array, Array]:
    """Pearson's, or the length of those of a vector; and the means, made harmless."""
    if loss.width:
        mu = finite_or_zero(fitted)
        return norm(finite_or_zero(as_rows(data.y, loss.width))[None] - loss.as_mean(mu)), mu
    is_scored = (data.weight[None] > 0) & loss.means.holds(fitted)
    y, mu = (xp.where(is_scored, own, SAFE) for own in (data.y[None], fitted))
    return (y - mu) / loss.variance_function(mu) ** 0.5, mu
