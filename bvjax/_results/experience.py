"""Actual against expected outcomes, by segment."""

import dataclasses

import numpy as np

from bvjax._base.arrays import to_host
from bvjax._core.data import Data, as_data, by_unit
from bvjax._core.model import Model
from bvjax._host.labels import Labels, segments
from bvjax._host.messages import suggestion
from bvjax._host.tables import Table, Tabular, amount

_BANDS = 10


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Experience(Tabular):
    """Weighted means. `error` is that of `actual`, from the scatter of the rows or their groups."""

    name: str
    labels: list[str]
    weight: np.ndarray
    actual: np.ndarray
    expected: np.ndarray
    error: np.ndarray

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
            order = np.argsort(mu, kind="stable")
            before = (np.cumsum(weight[order]) - weight[order])[np.searchsorted(mu[order], mu)]
            tenths, codes = np.unique(
                (_BANDS * before / weight.sum()).astype(int), return_inverse=True
            )
            labels = [str(own + 1) for own in tenths]
        else:
            labels, codes = segments(column, is_live * np.asarray(data.weight), _BANDS)
            codes = codes[is_live]
        sums = [np.bincount(codes, weight * own, len(labels)) for own in (1, y, mu)]
        groups = to_host(rows.groups)
        residuals = (
            by_unit(groups, weight * (y - mu) * (codes == own)) for own in range(len(labels))
        )
        error = np.array(list(map(np.linalg.norm, residuals)))
        return cls(name, labels, sums[0], sums[1] / sums[0], sums[2] / sums[0], error / sums[0])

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
