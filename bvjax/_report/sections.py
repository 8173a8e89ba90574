"""What a report says."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._core.pytree import brief
from bvjax._core.status import FitError
from bvjax._host.labels import encode_labels, in_declared_order
from bvjax._host.tables import Table, amount, with_error
from bvjax._learners.glm import GLM
from bvjax._learners.rating import ERRORS_IN_95_PERCENT
from bvjax._plots import canvas
from bvjax._plots.fitted import draw_rating
from bvjax._plots.terms import bands, draw_segments, tradeoff
from bvjax._report.page import Page
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition
from bvjax._results.sweep import Sweep

_MOST_SEGMENTS, _BANDS = 30, 8
_MEANINGS = {
    "noise": "Noise is chance in the outcomes, which no model removes.",
    "bias2": "Bias² is how far the model is from the truth on average, for want of terms or "
    "through shrinkage.",
    "bias2_plus_noise": "Bias² + noise is the error that would remain with no estimation error; "
    "real data cannot tell the two apart.",
    "variance": "Variance is how far the predictions move from one training set to the next. More "
    "data, fewer terms or more shrinkage lower it.",
}


def decomposition(page: Page, result: Decomposition | Sweep) -> None:
    page.table(result.table())
    if isinstance(result, Sweep):
        page.picture(functools.partial(tradeoff, result), "The terms at each setting")
    if isinstance(result, Sweep) and result.best is not None:
        errors = np.asarray(result.explainable if result.total is None else result.total)
        pairs = zip(errors - errors[result.best], np.asarray(result.se_vs_best), strict=True)
        rows = [
            [label, *with_error(*pair)] for label, pair in zip(result.labels(), pairs, strict=True)
        ]
        rows = [row for row, failed in zip(rows, result.failed.tolist(), strict=True) if not failed]
        header = [", ".join(result.settings[0]), "excess error", "std error"]
        note = "Settings share their training sets and scored rows, so differences are the surer."
        note += " A setting within two standard errors of the best may be as good."
        terms = [
            name for name in describe.main_terms(result) if name not in ("noise", "train_error")
        ]
        draw = functools.partial(tradeoff, result, terms=terms, relative=True)
        page.picture(draw, "The terms, less those of the best setting")
        page.table(Table("Against the best", header, rows, [note]))


def glossary(page: Page, result: Decomposition) -> None:
    page.add("p", " ".join(_MEANINGS.get(name, "") for name in describe.main_terms(result)).strip())
    if result.total is not None and result.variance is not None and result.total > 0:
        share = f"{100 * result.variance / result.total:.2g}% of the total"
        caveat = f"But {result.failed:,} of the fits failed, so it is in truth higher." * bool(
            result.failed
        )
        page.add("p", f"Variance makes up {share}. {caveat}")


def study(page: Page, result: Any, learner: GLM, train: Data, columns: Mapping[str, Any]) -> None:
    """A GLM's error, in all and by each of the scored rows' `columns`; and its fit to `train`."""
    page.add("h2", "Where the error comes from")
    decomposition(page, result)
    if isinstance(result, Sweep):
        place = int(np.argmin(result.failed)) if result.best is None else result.best
        setting = result.settings[place]
        kind = "has the fewest failures" if result.best is None else "has the least error"
        page.add(
            "p",
            f"What follows is for {', '.join(setting)} = {result.labels()[place]}, which {kind}.",
        )
        result, learner = result[place], learner.replace(**setting)
    result = result.drop_failed() if result.failed else result
    glossary(page, result)
    if columns:
        page.add("h2", "The terms by factor")
        failures = " They leave out the replicates that failed." if result.failed else ""
        page.add(
            "p", f"Each figure is a weighted mean over scored rows, ± its standard error.{failures}"
        )
    for name, column in columns.items():
        _by_factor(page, result, name, column)
    _relativities(page, learner, train)


def reproduction(page: Page, command: str, digest: str | None) -> None:
    page.add("h2", "To reproduce this")
    page.add("pre", command)
    versions = f"bvjax {importlib.metadata.version('bvjax')} and JAX {jax.__version__}"
    data = f" The data file's SHA-256 is {digest}." if digest else ""
    page.add("p", f"It ran on {versions}, in float64; other versions may draw other numbers.{data}")


def _by_factor(page: Page, result: Decomposition, name: str, column: Any) -> None:
    weight = np.asarray(result.scoring.weight)
    labels, codes = _segments(column, weight)
    found, weights = result.by(codes), np.bincount(codes, weight)
    segments = {code: found[code] for code in np.flatnonzero(weights)}
    terms = [term for term in describe.main_terms(result) if term != "train_error"]

    def figure(of: Decomposition, term: str) -> str:
        value, error = float(getattr(of, term)), float(getattr(of.se, term))
        return f"{amount(value)} ± ?" if np.isnan(error) else " ± ".join(with_error(value, error))

    rows = [
        [labels[code], amount(weights[code]), *(figure(own, term) for term in terms)]
        for code, own in segments.items()
    ]
    page.add("h3", name)
    drawn = [term for term in ("bias2", "variance") if term in terms]

    def draw(ax: Any) -> None:
        named = {labels[code]: own for code, own in segments.items()}
        draw_segments(named, drawn, ax, is_numeric=False).set_xlabel(canvas.text(name))

    page.picture(draw, "The reducible error in each segment")
    notes = ["A segment of one row has no standard error, and no bar in the picture."]
    header = [name, "weight", *(describe.TERMS[term] for term in terms)]
    page.table(Table("", header, rows, notes * any("?" in row[-1] for row in rows)))


def _segments(column: Any, weight: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Bands of a number, or the levels of a factor with the lightest merged. And each row's."""
    live, codes = weight > 0, np.zeros(len(weight), int)
    values = np.asarray(column)[live]
    if values.dtype.kind in "iuf" and str(column.dtype) != "category":
        few = np.unique(values, return_inverse=True)
        codes[live] = band = few[1] if len(few[0]) <= _BANDS else bands(values, _BANDS)
        ends = (values[band == own] for own in range(band.max() + 1))
        return [
            " to ".join(dict.fromkeys([f"{v.min():.10g}", f"{v.max():.10g}"])) for v in ends
        ], codes
    found, own = encode_labels(values, "column", len(values))
    places = {level: place for place, level in enumerate(in_declared_order(found, column))}
    levels, own = list(places), np.array([places[level] for level in found])[own]
    labels = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
    kept = np.sort(np.argsort(-np.bincount(own, weight[live]), kind="stable")[:_MOST_SEGMENTS])
    codes[live] = np.where(np.isin(own, kept), np.searchsorted(kept, own), len(kept))
    return [*(labels[i] for i in kept), f"({len(labels) - len(kept):,} others)"], codes


def _relativities(page: Page, learner: GLM, train: Data) -> None:
    is_log = learner.likelihood.link_name == "log"
    page.add("h2", "Relativities" if is_log else "Coefficients")
    try:
        model = learner.fit(train)
    except FitError as error:
        page.add("p", f"The rows themselves have no fit. {error}")
        return
    summary = model.summary(train)
    coef, error_of = np.asarray(summary.coef), np.asarray(summary.std_error)
    figures = coef[:, None] + ERRORS_IN_95_PERCENT * error_of[:, None] * [0, -1, 1]
    figures[:, 0] = coef  # an aliased column has a value, but no interval
    with np.errstate(over="ignore"):
        shown = np.exp(figures) if is_log else figures
    rows = [[name, *map(amount, own)] for name, own in zip(summary.names, shown, strict=True)]
    bases = ", ".join(train.x.schema.bases.values() if isinstance(train.x, Design) else ())
    notes = ["A numeric term's figure is for one more unit of the term as it is written."]
    notes += ["The columns of a spline or a polynomial can be read only together."]
    if np.any(np.asarray(learner.penalty)):
        notes += [f"All are shrunk by a penalty of {brief(learner.penalty)}."]
    notes += [f"Levels are against the base: {bases}."] if bases else []
    notes += [f"The intervals take the dispersion to be {float(summary.dispersion):.4g}."]
    header = ["term", "relativity" if is_log else "coefficient", "95% from", "to"]
    title = (
        f"{learner.family} with {learner.likelihood.link_name} link, on {train.copies.sum():,} rows"
    )
    page.table(Table(title.replace("()", ""), header, rows, [" ".join(notes)]))
    if ratings := model.ratings(train):
        page.add("h2", "Credibility")
        page.add("p", _CREDIBILITY)
    for name, rating in ratings.items():
        k = learner.k[name] if isinstance(learner.k, Mapping) else learner.k
        page.add("h3", f"{name}, with k = {brief(k)}")
        page.picture(
            functools.partial(draw_rating, rating), "Each level, before and after credibility"
        )
        page.table(dataclasses.replace(rating.table(), title=""))


_CREDIBILITY = (
    "Z is the weight on a level's own experience, after the other terms; the rest goes to the "
    "complement. The intervals take k and the overall level as known."
)
