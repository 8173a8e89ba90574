"""From statistics to the figures of a result."""

from typing import Any

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import without_gradient
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree
from bvjax._families.families import Binomial
from bvjax._families.scales import Scale
from bvjax._kernels.compiling import numpy_if_small
from bvjax._results import describe
from bvjax._results.errors import VARIANCES, overstates_variance, standard_errors
from bvjax._results.terms import Scoring, Statistics

_OF_RESAMPLES = (*VARIANCES, "bias2_plus_noise", "spread")


class Terms(Pytree):
    """One figure for each term. A term that cannot be known is `None`.

    Attributes:
        noise: the error that would remain if the truth were known.
        bias2: the distance from the truth to the centroid of the predictions.
        variance: the mean distance from that centroid to a prediction.
        variance_data, variance_seed: with several `seeds`, the parts of that from each.
        variance_design, variance_outcome: with several `draws`, likewise.
        disagreement: under `ZeroOne`, how often a replicate differs from the commonest prediction.
        explainable: `bias2 + variance`, the error in estimating the truth.
        total: all three, the error in predicting an outcome.
        bias2_plus_noise: what real data can show of those two.
        train_error: the deviance on the training sets.
    """

    noise: Array | None
    bias2: Array | None
    variance: Array | None
    variance_data: Array | None
    variance_seed: Array | None
    variance_design: Array | None
    variance_outcome: Array | None
    disagreement: Array | None
    explainable: Array | None
    total: Array | None
    bias2_plus_noise: Array | None
    train_error: Array | None


class Pointwise(Terms):
    """The terms at each scored point; NaN where a point has no weight."""

    centroid: Array | None
    truth: Array | None
    bias: Array | None
    spread: Array | None  # the standard deviation of the predictions, as a share of the centroid


@numpy_if_small
def figures_of(statistics: Statistics, conditional: Array | bool) -> dict[str, Any]:
    scoring, estimates, terms = statistics.scoring, statistics.estimates, statistics.terms()
    means = {name: scoring.mean(term) for name, term in terms.items()}
    errors = standard_errors(*without_gradient((statistics, terms)))
    if estimates.train_error is not None:
        means["train_error"] = estimates.train_error.value

    if (rest := means.get("bias2_plus_noise")) is not None:
        # It may be negative only beside a standard error that explains that.
        is_unexplained = (rest < 0) & xp.isnan(errors["bias2_plus_noise"])
        means["bias2_plus_noise"] = rest * xp.where(is_unexplained, np.nan, 1)

    centroid = None if estimates.centroid is None else estimates.centroid.value
    centroid, truth = _as_means(scoring, centroid)
    pointwise = {name: term.pointwise for name, term in terms.items()}
    if "variance" in terms and (spread := statistics.spread(pointwise["variance"])) is not None:
        pointwise["spread"] = spread
    if centroid is not None:
        pointwise |= {"centroid": centroid} | ({} if truth is None else {"bias": centroid - truth})
    pointwise = {
        name: xp.where(_leading(scoring.weight > 0, v), v, np.nan) for name, v in pointwise.items()
    }

    replicates = estimates.status_counts.sum(axis=-1)
    failed = replicates - statistics.survivors
    # A factor, since `where` would give a gradient of 0, which looks like an optimum.
    void = (failed > 0) & ((statistics.survivors == 0) | xp.logical_not(conditional))
    is_overstated = overstates_variance(statistics, terms) & ~void

    def voided(name: str) -> Array:
        return xp.where(void | is_overstated & (name in _OF_RESAMPLES), np.nan, 1)

    means, errors = ({name: own[name] * voided(name) for name in own} for own in (means, errors))
    pointwise = {name: own * _leading(voided(name), own) for name, own in pointwise.items()}
    unknown = dict.fromkeys(describe.TERMS)
    return (
        unknown
        | means
        | {
            "se": without_gradient(Terms(**unknown | errors)),
            "pointwise": Pointwise(
                **unknown
                | {"centroid": None, "bias": None, "spread": None, "truth": truth}
                | pointwise
            ),
            "replicates": replicates,
            "failed": failed,
            "heavy_tailed": estimates.heavy_tailed & ~is_overstated,
            "_is_overstated": is_overstated,
        }
    )


def _as_means(scoring: Scoring, centroid: Array | None) -> tuple[Array | None, Array | None]:
    """The centroid and the truth, in the shape of the user's predictions."""
    if not isinstance(loss := scoring.loss, Scale):
        return centroid, scoring.truth
    found = None if centroid is None else loss.as_mean(loss.by_point(centroid)), scoring.truth
    return jax.tree.map(lambda rows: rows[..., 1], found) if loss.public == Binomial() else found


def _leading(values: Array, like: Array) -> Array:
    return values.reshape((*values.shape, *[1] * (like.ndim - values.ndim)))
