"""The terms of the error in each segment of a column."""

from typing import TYPE_CHECKING

import numpy as np

from bvjax._host.labels import encode_labels, in_declared_order
from bvjax._host.tables import Table, amount, plus_minus
from bvjax._plots import canvas
from bvjax._plots.terms import bands, draw_segments
from bvjax._report.page import Page
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_SEGMENTS, _BANDS = 30, 8


def by_factor(page: Page, result: Decomposition, name: str, column: pd.Series) -> None:
    weight = np.asarray(result.scoring.weight)
    labels, codes = _segments(column, weight)
    found, weights = result.by(codes), np.bincount(codes, weight)
    segments = {code: found[code] for code in np.flatnonzero(weights)}
    terms = [term for term in describe.main_terms(result) if term != "train_error"]

    def figure(of: Decomposition, term: str) -> str:
        return plus_minus(float(getattr(of, term)), float(getattr(of.se, term)))

    rows = [
        [labels[code], amount(weights[code]), *(figure(own, term) for term in terms)]
        for code, own in segments.items()
    ]
    page.add("h3", name)
    drawn = [term for term in ("bias2", "variance") if term in terms]

    def draw(ax: Axes) -> None:
        named = {labels[code]: own for code, own in segments.items()}
        draw_segments(named, drawn, ax, is_numeric=False).set_xlabel(canvas.text(name))

    page.picture(draw, "The reducible error in each segment")
    notes = ["A segment of one row has no standard error, and no bar in the picture."]
    header = [name, "weight", *(describe.TERMS[term] for term in terms)]
    page.table(Table("", header, rows, notes * any("?" in row[-1] for row in rows)))


def _segments(column: pd.Series, weight: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Bands of a number, or the levels of a factor with the lightest merged. And each row's."""
    live, codes = weight > 0, np.zeros(len(weight), int)
    values = np.asarray(column)[live]
    if values.dtype.kind in "iuf" and str(column.dtype) != "category":
        few = np.unique(values, return_inverse=True)
        codes[live] = band = few[1] if len(few[0]) <= _BANDS else bands(values, _BANDS)
        ends = (values[band == own] for own in range(band.max() + 1))
        labels = [" to ".join(dict.fromkeys([f"{v.min():.10g}", f"{v.max():.10g}"])) for v in ends]
        return labels, codes
    found, own = encode_labels(values, "column", len(values))
    places = {level: place for place, level in enumerate(in_declared_order(found, column))}
    levels, own = list(places), np.array([places[level] for level in found])[own]
    labels = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
    kept = np.sort(np.argsort(-np.bincount(own, weight[live]), kind="stable")[:_MOST_SEGMENTS])
    codes[live] = np.where(np.isin(own, kept), np.searchsorted(kept, own), len(kept))
    return [*(labels[i] for i in kept), f"({len(labels) - len(kept):,} others)"], codes
