"""The standard error of each term, and the figures that cannot be trusted at all."""

import numpy as np
from jax import Array

from bvjax._base.arrays import SAFE
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.resolution import is_rounded_away
from bvjax._kernels.compiling import numpy_if_small
from bvjax._kernels.sums import norm
from bvjax._results.terms import Statistics, Term, Validation

VARIANCES = ("variance", "variance_data", "variance_seed")
_BIAS = 0.7  # of a bootstrap's variance, relative to it, for each unit of variance / total
_MOST_DEPENDENCE = 2.5  # by which folds that share rows multiply a variance


def standard_errors(statistics: Statistics, terms: dict[str, Term]) -> dict[str, Array]:
    scoring, train_error = statistics.scoring, statistics.estimates.train_error
    means = {name: scoring.mean(terms[name]) for name in terms}
    # First-order errors vanish with the bias, where the centroid's own error takes over.
    survivors = statistics.survivors
    floor = xp.where(
        survivors > 0, 2**0.5 * xp.abs(means.get("variance", 0 * survivors)) / survivors, 0
    )
    floors = dict.fromkeys(("bias2", "bias2_plus_noise", "variance"), floor)
    parts = {name: [scoring.standard_error(terms[name], floors.get(name, 0))] for name in terms}
    if train_error is not None:
        parts["train_error"] = [norm(train_error.errors)]
    if isinstance(statistics, Validation):
        _add_those_of_folds(parts, statistics, means["total"])
    elif statistics.sample is not None:
        _add_those_of_one_sample(parts, statistics, means)
    if "variance" in terms and terms["variance"].errors.size:  # sampled, and not computed
        for name in parts.keys() & {"bias2", "variance", "explainable"}:
            parts[name].append(_rounding(statistics))
    return {name: norm(xp.stack(own, axis=-1)) for name, own in parts.items()}


def paired_error(statistics: Statistics, difference: Term) -> Array:
    """Rows that train each other's fits are dependent, which at most doubles this variance."""
    error = statistics.scoring.standard_error(difference)
    return error * 2**0.5 if isinstance(statistics, Validation) else error


def _add_those_of_folds(
    parts: dict[str, list[Array]], statistics: Statistics, total: Array
) -> None:
    if (train_error := statistics.estimates.train_error) is not None:
        # A row that is held out also trains the fits that score the others. That multiplies the
        # variance by about total / training error, and the training error is a sum on those rows.
        ratio, (error,) = xp.where(total > 0, train_error.value / total, 1), parts["total"]
        parts["total"] = [error * xp.sqrt(xp.clip(1 / ratio, 1, _MOST_DEPENDENCE))]
        parts["train_error"].append(ratio * parts["total"][0])


def _add_those_of_one_sample(
    parts: dict[str, list[Array]], statistics: Statistics, means: dict[str, Array]
) -> None:
    """The data that a bootstrap resamples is itself one draw."""
    sample = statistics.sample
    assert sample is not None
    # A variance estimate is skewed: widen the error so that +2 SE equals +2 SE on the log scale.
    scatter = xp.expm1(2 * xp.minimum(sample.relative_error, 1)) / 2
    # The more a fit rests on single rows, the less a resample is like a fresh sample.
    share = xp.where(means["variance"] < means["total"], means["variance"] / means["total"], 1)
    relative = xp.hypot(scatter, _BIAS * share)
    for name in parts.keys() & set(VARIANCES):
        parts[name].append(relative * means[name])
    # The fit to the data has its own estimation error, which varies as much as one replicate's.
    luck = xp.sqrt(statistics.survivors) * norm(statistics.replicates_total().errors)
    parts["bias2_plus_noise"] += [relative * means["variance"], luck]
    if (train_error := statistics.estimates.train_error) is not None:
        # Resamples repeat rows, and so are fitted more closely than fresh data would be.
        parts["train_error"] += [sample.train_error_se, sample.train_error - train_error.value]


def overstates_variance(statistics: Statistics, terms: dict[str, Term]) -> Array:
    """Whether resamples, which hold two thirds of the rows, are too unlike the data."""
    if statistics.sample is None:
        return xp.zeros_like(statistics.survivors, bool)
    rest, scoring = terms["bias2_plus_noise"], statistics.scoring
    is_impossible = scoring.mean(rest) < -2 * scoring.standard_error(rest)
    # Skip noiseless fits, whose variance and total are both rounding error.
    is_impossible &= scoring.mean(terms["variance"]) > 1e4 * _rounding(statistics)
    return is_impossible | statistics.sample.has_too_many_parameters


def unless_rounded_away(statistics: Statistics, data: Data) -> Statistics:
    """With every replicate ILL_CONDITIONED, if the real `data` is too far from 0 for its noise."""
    assert statistics.estimates.train_error is not None
    is_lost = is_rounded_away(statistics.scoring.loss, data, statistics.estimates.train_error.value)
    status_counts = _as_ill_conditioned(statistics.estimates.status_counts, is_lost)
    return evolve(statistics, estimates=evolve(statistics.estimates, status_counts=status_counts))


@numpy_if_small
def _as_ill_conditioned(status_counts: Array, is_lost: Array) -> Array:
    each = np.eye(status_counts.shape[-1], dtype=np.int32)
    lost = is_lost[:, None] * status_counts[:, Status.OK, None]
    return status_counts + lost * (each[Status.ILL_CONDITIONED] - each[Status.OK])[None]


def _rounding(statistics: Statistics) -> Array:
    """The mean deviance that rounding the predictions adds."""
    scoring, centroid = statistics.scoring, statistics.estimates.centroid
    assert centroid is not None
    means = xp.where(scoring.output_share > 0, scoring.loss.as_mean(centroid.value), SAFE)
    return (scoring.output_share * scoring.loss.rounding(means)).sum(axis=-1)
