"""`decompose_predictions`: the decomposition of predictions made anywhere."""

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import (
    NON_NEGATIVE,
    SAFE,
    Numbers,
    as_count,
    as_outcomes,
    as_resolved,
    as_scalar,
    is_traced,
)
from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._core.data import Data, count_classes
from bvjax._core.moments import Moments, Replicate
from bvjax._core.sizes import marked_if_out_of_range, require_in_range
from bvjax._families.classes import ANY_CLASSES, OfClasses, ZeroOne, one_hot
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_loss
from bvjax._families.scales import scale_of
from bvjax._kernels.entry import entry_point
from bvjax._results import failures
from bvjax._results.decomposition import Decomposition, pick, summarize
from bvjax._results.terms import Scoring, Statistics
from bvjax._sources.outcomes import Outcomes
from bvjax._verbs.deviance import scoring_at
from bvjax._verbs.score import statistics_from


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
            Vectors and probabilities take a third axis. Under `ZeroOne`, two axes hold labels.
        truth: the true means, which give `bias2`.
        y: observed outcomes, which give `total` and `bias2_plus_noise`; with `truth`, `noise`.
        loss: the family whose deviance is split.
        weight: the prior weight of each point.
        dispersion: with `truth`, gives `noise` by computation, in place of `y`.
        ddof: 1 corrects for the finite number of replicates; 0 is the plug-in rule.

    A replicate with NaN, or with a prediction outside the range of `loss`, counts as failed.
    """
    loss, ddof = as_loss(loss, "loss"), as_count(ddof, "ddof", least=0)
    predictions = as_resolved(predictions, "predictions")
    if not 0 < predictions.ndim <= 3 or len(predictions) <= ddof or predictions.size == 0:
        raise ValueError(
            f"`predictions` must have shape (replicates, points), with more than ddof={ddof} "
            f"replicates, or a third axis of outputs; not {predictions.shape}."
        )
    predictions = predictions[:, None] if predictions.ndim == 1 else predictions
    require_in_range(predictions, 1, "prediction")
    predictions = marked_if_out_of_range(predictions, 1)[0]
    scoring = _scoring(loss, predictions.shape[1], truth, y, weight, dispersion)
    if predictions.ndim == 3 or isinstance(loss, OfClasses):
        predictions, scoring = _on_scale(predictions, scoring)
    result = summarize(_statistics(predictions, evolve(scoring, ddof=ddof)))
    failures.warn_of_failures(result)
    return result


def _scoring(
    loss: Family, points: int, truth: Numbers, y: Numbers, weight: Numbers, dispersion: Numbers
) -> Scoring:
    if dispersion is not None and (truth is None or y is not None):
        raise ValueError("`dispersion` gives the noise around `truth`. Pass it with `truth` alone.")
    rows = Data(jnp.zeros((points, 0)), jnp.zeros(points), weight)
    scoring = Scoring(loss, rows.weight)
    if y is not None:
        loss.require_outcomes(y := as_outcomes(y, "y", points), "y", rows.weight)
        scoring = evolve(scoring, y=y, is_sample=points > 1)
    if truth is None:
        return scoring
    loss.require_means(truth := as_outcomes(truth, "truth", points), "truth", rows.weight)
    if truth.ndim > 1 or isinstance(loss, OfClasses):
        if dispersion is None or isinstance(loss, ZeroOne):
            return evolve(scoring, truth=truth)
        outcomes = Outcomes(loss, as_scalar(dispersion, "dispersion", NON_NEGATIVE))
        return evolve(scoring, truth=truth, noise=outcomes.deviance(evolve(rows, y=truth)))
    means = jnp.where((rows.weight == 0) & ~loss.means.holds_without_overflow(truth), SAFE, truth)
    noise = None if y is None else loss.deviance(scoring.safe(y), means)
    if dispersion is not None:
        outcomes = Outcomes(loss, as_scalar(dispersion, "dispersion", NON_NEGATIVE))
        noise = outcomes.deviance(evolve(rows, y=means))
    return evolve(scoring, truth=truth, noise=noise)


def _on_scale(predictions: Array, scoring: Scoring) -> tuple[Array, Scoring]:
    """With a column for each output of each point."""
    loss, known = scoring.loss, [own for own in (scoring.truth, scoring.y) if own is not None]
    if predictions.ndim == 2 and isinstance(loss, ZeroOne):
        predictions = _votes(predictions, known)
    elif isinstance(loss, OfClasses):
        _require_probabilities(loss, predictions)
    scale = scale_of(loss, predictions.shape[2])
    for own in known:
        if own.ndim == 1 and scale.width > 2 and isinstance(loss, OfClasses):
            loss.with_classes(scale.width).require_outcomes(own, "y", scoring.weight)
        elif own.shape[1:] != (scale.width,) and not (
            own.ndim == 1 and isinstance(loss, OfClasses)
        ):
            raise ValueError(
                f"`predictions` has shape {predictions.shape}, so `y` and `truth` must have shape "
                f"{predictions.shape[1:]}, not {own.shape}."
            )
    rows = Data(jnp.zeros((len(scoring.weight), 0)), 0 * scoring.weight, scoring.weight)
    scoring = scoring_at(scale, rows, scoring.truth, scoring.y, scoring.noise, scoring.is_sample)
    return scale.from_means(predictions).reshape(len(predictions), -1), scoring


def _require_probabilities(loss: OfClasses, predictions: Array) -> None:
    if predictions.ndim < 3:
        raise ValueError(f"Under {loss}, `predictions` needs a third axis, of probabilities.")
    if not is_traced(predictions):  # NaN marks a replicate that failed
        rows = predictions.reshape(-1, predictions.shape[-1])
        loss.require_means(rows, "predictions", ~jnp.isnan(rows).any(axis=1))


def _votes(labels: Array, known: list[Array]) -> Array:
    widths = [count_classes([own]) for own in (labels.ravel(), *known)]
    if None in widths and not any(own.ndim > 1 for own in known):
        raise ValueError("Under jit, labels do not show the classes. Pass rows of probabilities.")
    flat = jnp.nan_to_num(labels).ravel()
    ANY_CLASSES.require_outcomes(flat, "predictions")
    return one_hot(labels, max(filter(None, widths))) + 0 * labels[..., None]


@jax.jit
def _statistics(predictions: Array, scoring: Scoring) -> Statistics:
    (replicates, outputs), loss, share = predictions.shape, scoring.loss, scoring.output_share
    wanted, zeros = jnp.ones(replicates, bool), jnp.zeros((replicates, 1))
    status = jnp.full_like(zeros, Status.OK, int)
    moments = Moments.empty(loss, 1, outputs).add(
        loss, share, jnp.int32(0), wanted, Replicate(status, predictions[:, None], zeros, {})
    )
    return pick(statistics_from(scoring, evolve(moments, train_error=None)), 0)
