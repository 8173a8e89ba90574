"""`decompose_predictions`: the decomposition of predictions made anywhere."""

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import (
    NON_NEGATIVE,
    SAFE,
    Numbers,
    as_column,
    as_count,
    as_resolved,
    as_scalar,
)
from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.moments import Moments, Replicate
from bvjax._core.sizes import marked_if_out_of_range, require_in_range
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_family
from bvjax._kernels.entry import entry_point
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition, summarize
from bvjax._results.terms import Scoring, Statistics
from bvjax._sources.outcomes import Outcomes


@entry_point
def decompose_predictions(
    predictions: Numbers,
    *,
    truth: Numbers = None,
    y: Numbers = None,
    loss: Family = Gaussian(),
    weight: Numbers = None,
    dispersion: Numbers = None,
    ddof: int = 1,
) -> Decomposition:
    """Decompose a `(replicates, points)` array of predictions, or of any estimates.

    Args:
        predictions: one row for each training set. A `(replicates,)` array is one point.
        truth: the true means, which give `bias2`.
        y: observed outcomes, which give `total` and `bias2_plus_noise`; with `truth`, `noise`.
        loss: the family whose deviance is split.
        weight: the prior weight of each point.
        dispersion: with `truth`, gives `noise` by computation, in place of `y`.
        ddof: 1 corrects for the finite number of replicates; 0 is the plug-in rule.

    A replicate with NaN, or with a prediction outside the range of `loss`, counts as failed.
    """
    loss, ddof = as_family(loss, "loss"), as_count(ddof, "ddof", least=0)
    predictions = as_resolved(predictions, "predictions")
    if predictions.ndim not in (1, 2) or len(predictions) <= ddof or predictions.size == 0:
        raise ValueError(
            f"`predictions` must have shape (replicates, points), with more than ddof={ddof} "
            f"replicates, not {predictions.shape}."
        )
    predictions = predictions.reshape(len(predictions), -1)
    require_in_range(predictions, 1, "prediction")
    predictions = marked_if_out_of_range(predictions, 1)[0]
    scoring = _scoring(loss, predictions.shape[1], truth, y, weight, dispersion)
    result = summarize(_statistics(predictions, evolve(scoring, ddof=ddof)))
    describe.warn_of_failures(result)
    return result


def _scoring(
    loss: Family, points: int, truth: Numbers, y: Numbers, weight: Numbers, dispersion: Numbers
) -> Scoring:
    if dispersion is not None and (truth is None or y is not None):
        raise ValueError("`dispersion` gives the noise around `truth`. Pass it with `truth` alone.")
    rows = Data(jnp.zeros((points, 0)), jnp.zeros(points), weight)
    scoring = Scoring(loss, rows.weight)
    if y is not None:
        loss.require_outcomes(y := as_column(y, "y", points), "y", rows.weight)
        scoring = evolve(scoring, y=y, is_sample=points > 1)
    if truth is None:
        return scoring
    loss.require_means(truth := as_column(truth, "truth", points), "truth", rows.weight)
    means = jnp.where((rows.weight == 0) & ~loss.means.holds_mildly(truth), SAFE, truth)
    noise = None if y is None else loss.deviance(scoring.safe(y), means)
    if dispersion is not None:
        outcomes = Outcomes(loss, as_scalar(dispersion, "dispersion", NON_NEGATIVE))
        noise = outcomes.deviance(evolve(rows, y=means))
    return evolve(scoring, truth=truth, noise=noise)


@jax.jit
def _statistics(predictions: Array, scoring: Scoring) -> Statistics:
    (replicates, points), loss, share = predictions.shape, scoring.loss, scoring.share
    wanted, zeros = jnp.ones(replicates, bool), jnp.zeros((replicates, 1))
    status = jnp.full_like(zeros, Status.OK, int)
    moments = Moments.empty(1, points).add(
        loss, share, jnp.int32(0), wanted, Replicate(status, predictions[:, None], zeros, None)
    )
    estimates = jax.tree.map(lambda leaf: leaf[0], moments.estimates(loss, share))
    return Statistics(scoring, evolve(estimates, train_error=None))
