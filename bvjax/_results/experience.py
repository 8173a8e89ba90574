"""Actual against expected outcomes, by segment."""

import dataclasses

import numpy as np
from jax import Array

from bvjax._base.arrays import to_host
from bvjax._core.data import Data, as_data
from bvjax._core.groups import by_unit
from bvjax._core.model import Model
from bvjax._host.labels import Labels, segments
from bvjax._host.messages import suggestion
from bvjax._host.tables import Table, Tabular, amount

_BANDS = 10
_ROWS_FOR_HALF_CREDIBILITY = 10


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Experience(Tabular):
    """Weighted means. `error` is that of `actual`, by `_variances`."""

    name: str
    labels: list[str]
    weight: np.ndarray
    actual: np.ndarray
    expected: np.ndarray
    error: np.ndarray
    overall_error: float

    @classmethod
    def of(cls, model: Model, data: Data, by: str | Labels = None) -> Experience:
        model.accept_data(as_data(data, "data"), "data")
        name, column = _column(data, by)
        rows = data.take(is_live := np.asarray(data.weight) > 0)
        weight, y, mu = (
            np.asarray(own, float)
            for own in (rows.weight, rows.y, model.predict(rows.x, rows.offset))
        )
        if mu.shape != weight.shape or y.shape != weight.shape:
            raise ValueError("`model` must be one fit, which predicts one number for each row.")
        if column is None:
            labels, codes = _tenths(mu, weight)
            name = name if len(labels) == _BANDS else "band of the prediction"
        else:
            labels, codes = segments(column, is_live * np.asarray(data.weight), _BANDS)
            codes = codes[is_live]
        sums = [np.bincount(codes, weight * own, len(labels)) for own in (1, y, mu)]
        scatter = weight * np.abs(model.family.variance_function(mu))  # type: ignore[arg-type]
        each, overall = (
            np.sqrt(_variances(weight * (y - mu), scatter, own, to_host(rows.groups)))
            for own in (codes, 0 * codes)  # a group of rows may span the segments
        )
        actual, expected, error = (own / sums[0] for own in (*sums[1:], each))
        return cls(name, labels, sums[0], actual, expected, error, overall[0] / weight.sum())

    @property
    def ratio(self) -> tuple[float, float] | None:
        """Actual over expected in all, and its standard error, if each mean is positive."""
        if not (self.expected > 0).all():
            return None
        expected = self.weight @ self.expected
        error = self.weight.sum() * self.overall_error
        return self.weight @ self.actual / expected, error / expected

    def table(self) -> Table:
        def row(
            label: str, weight: float, actual: float, expected: float, error: float
        ) -> list[str]:
            ratio = f"{actual / expected:.0%} ± {error / expected:.0%}" if expected > 0 else "–"
            return [label, *map(amount, (weight, actual, expected)), ratio]

        rows = list(
            map(row, self.labels, self.weight, self.actual, self.expected, self.error, strict=True)
        )
        return Table("", [self.name, "weight", "actual", "expected", "actual / expected"], rows)


def _tenths(mu: np.ndarray, weight: np.ndarray) -> tuple[list[str], np.ndarray]:
    """By weight. Equal predictions stay together, so there may be fewer than ten."""
    order = np.argsort(mu, kind="stable")
    before = (np.cumsum(weight[order]) - weight[order])[np.searchsorted(mu[order], mu)]
    found, codes = np.unique((_BANDS * before / weight.sum()).astype(int), return_inverse=True)
    return [str(own + 1) for own in range(len(found))], codes


def _variances(
    residuals: np.ndarray, scatter: np.ndarray, codes: np.ndarray, groups: Array | None
) -> np.ndarray:
    """That of each segment's sum of `residuals`, whose variances are about φ·`scatter`.

    A segment's own φ leans on that of all: one row alone would always be one error from its mean.
    """

    def sums(segment: int) -> tuple[float, float, float]:
        own, size = (by_unit(groups, each * (codes == segment)) for each in (residuals, scatter))
        return np.sum(own**2), np.sum(size), np.sum(size**2)

    squares, size, size2 = np.array(list(map(sums, range(codes.max() + 1)))).T
    if not (size2 > 0).all():
        return squares
    rows = size**2 / size2  # of equal weight, that would tell as much
    z = rows / (rows + _ROWS_FOR_HALF_CREDIBILITY)
    return z * squares + (1 - z) * size * squares.sum() / size.sum()


def _column(data: Data, by: str | Labels) -> tuple[str, Labels]:
    if by is None:
        return "tenth of the prediction", None
    if not isinstance(by, str):
        if np.shape(by) != (len(data),):
            raise ValueError(
                f"`by` has shape {np.shape(by)}. Pass a label for each of {len(data):,} rows."
            )
        return str(getattr(by, "name", None) or "segment"), by
    known = [] if data.source is None else list(data.source.frame)
    if data.source is None or by not in known:
        hint = suggestion(by, known) if known else ""
        raise ValueError(f"The formula has no column {by!r}. {hint} For another, pass its values.")
    return by, data.source.frame[by].iloc[data.source.positions]
