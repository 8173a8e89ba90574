"""The result of a decomposition."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced, to_device, to_host
from bvjax._base.deferred import Deferred
from bvjax._base.pytree import evolve, static
from bvjax._host import extras
from bvjax._host.labels import Labels, encode_labels, in_declared_order
from bvjax._host.tables import Table, Tabular
from bvjax._kernels.entry import entry_point
from bvjax._results import describe
from bvjax._results.figures import Pointwise, Terms, figures_of
from bvjax._results.segments import Segments
from bvjax._results.terms import Scoring, Statistics

if TYPE_CHECKING:
    import pandas as pd

_MOST_SEGMENT_FLOATS = 500_000_000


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

    def _without_failures(self) -> Self:
        return self.drop_failed() if np.asarray(self.failed).any() else self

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
        return describe.decomposition(self._without_failures())

    def _as_rows(self) -> Table | None:
        if (table := self.table()) is None:
            return None
        figures = [f"{value} ± {error}" for _, value, error in table.rows]
        return Table(table.title, [row[0] for row in table.rows], [figures], table.notes)


def pick[T](stacked: T, index: Array | int) -> T:
    stacked = jax.tree.map(jnp.asarray, stacked) if is_traced(index) else to_host(stacked)
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def summarize(statistics: Statistics, *, conditional: bool = False) -> Decomposition:
    """The decomposition that `statistics` supports, with any leading axes that it has."""
    figures = to_device(figures_of(statistics, conditional))
    return Decomposition(**figures, _statistics=statistics, _conditional=conditional)
