"""The result of a decomposition."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced, to_device, to_host, without_gradient
from bvjax._base.deferred import Deferred
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._families.families import Binomial
from bvjax._families.scales import Scale
from bvjax._host import extras
from bvjax._host.labels import Labels, encode_labels, in_declared_order
from bvjax._host.tables import Table, Tabular
from bvjax._kernels.compiling import numpy_if_small
from bvjax._kernels.entry import entry_point
from bvjax._results import describe
from bvjax._results.errors import VARIANCES, overstates_variance, standard_errors
from bvjax._results.segments import Segments
from bvjax._results.terms import Scoring, Statistics

if TYPE_CHECKING:
    import pandas as pd

_OF_RESAMPLES = (*VARIANCES, "bias2_plus_noise", "spread")
_MOST_SEGMENT_FLOATS = 500_000_000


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


class Origin(NamedTuple):
    """What a result is of: a digest of each learner's work, and ranges of replicates."""

    work: Deferred[list[str] | None]
    spans: tuple[tuple[int, int], ...]


class Result(Tabular, Terms):
    """What `Decomposition` and `Sweep` share. The terms are means over the scored points.

    Attributes:
        se: the standard error of each term.
        pointwise: the terms at each point, with `centroid`, `truth` and the signed `bias`.
        replicates: how many were run.
        failed: how many of them failed. If any did, the terms are NaN.
        heavy_tailed: whether a few replicates carry the variance, so that neither it nor its
            standard error can be trusted.
    """

    se: Terms
    pointwise: Pointwise
    replicates: Array
    failed: Array
    heavy_tailed: Array
    _is_overstated: Array
    _statistics: Statistics
    _conditional: bool = static()

    @property
    def scoring(self) -> Scoring:
        """The `loss`, and the `weight` of each scored point."""
        scoring = self._statistics.scoring
        return to_device(evolve(scoring, loss=scoring.loss.public))

    @property
    def origin(self) -> Origin | None:
        """It is no field, so that results of different work still have one tree structure."""
        return vars(self).get("_origin")

    def made_by(self, origin: Origin | None) -> Self:
        return evolve(self, _origin=origin)

    @entry_point
    def drop_failed(self) -> Self:
        """The figures over the replicates that did not fail.

        They are conditional on success, and so flatter a learner that often fails.
        """
        return evolve(self, **vars(summarize(self._statistics, conditional=True)))

    @entry_point
    def by(self, labels: Labels) -> Segments[Self]:
        """The terms of each segment of the scored points, given a label for each point.

        A segment's `pointwise` is NaN outside it.
        """
        weight = np.asarray(self.scoring.weight)
        distinct, codes = encode_labels(labels, "labels", weight.shape[-1])

        if len(distinct) * weight.size > _MOST_SEGMENT_FLOATS:
            raise ValueError(
                f"`by` takes at most {_MOST_SEGMENT_FLOATS:,} segments × points × settings, and "
                f"there are {len(distinct):,} segments. Group the labels, or read `pointwise`."
            )

        def segment(code: int) -> Any:
            statistics = self._statistics.within(weight * (codes == code))
            return evolve(
                self, **vars(summarize(statistics, conditional=self._conditional)), _origin=None
            )

        codes_of = {label: code for code, label in enumerate(distinct)}
        return Segments(
            (own, segment(codes_of[own])) for own in in_declared_order(distinct, labels)
        )

    def _as_rows(self) -> Table | None:
        """Its table, with a column for each term."""
        return self.table()

    def _name_settings(self, chosen: np.ndarray) -> str:
        return ""

    @property
    def _is_printable(self) -> bool:
        return not is_traced(self) and self.failed.dtype.kind == "i"


class Decomposition(Result):
    """Expected error, split into its terms."""

    @entry_point
    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each known term."""
        known = describe.known_terms(self)
        columns = {"value": self, "se": self.se}
        table = {key: [float(getattr(of, name)) for name in known] for key, of in columns.items()}
        pandas = extras.load("pandas")
        return pandas.DataFrame(table, pandas.Index(known, name="term"))

    @entry_point
    def table(self) -> Table | None:
        if not self._is_printable or self.failed.ndim:
            return None
        return describe.decomposition(self.drop_failed() if self.failed else self)

    def _as_rows(self) -> Table | None:
        if (table := self.table()) is None:
            return None
        figures = [f"{value} ± {error}" for _, value, error in table.rows]
        return Table(table.title, [row[0] for row in table.rows], [figures], table.notes)


@numpy_if_small
def _summarize(statistics: Statistics, conditional: Array | bool) -> dict[str, Any]:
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


def pick[T](stacked: T, index: Array | int) -> T:
    stacked = jax.tree.map(jnp.asarray, stacked) if is_traced(index) else to_host(stacked)
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def summarize(statistics: Statistics, *, conditional: bool = False) -> Decomposition:
    """The decomposition that `statistics` supports, with any leading axes that it has."""
    figures = to_device(_summarize(statistics, conditional))
    return Decomposition(**figures, _statistics=statistics, _conditional=conditional)
