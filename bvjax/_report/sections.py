"""What a report says, in the order in which it is read."""

import functools
import importlib.metadata

import jax
import numpy as np

from bvjax._base.arrays import float_type
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._host.tables import Table, amount
from bvjax._learners.tariff import base_of, is_whole
from bvjax._plots.tariff import draw_experience, draw_relativities
from bvjax._plots.terms import tradeoff
from bvjax._report.finding import finding
from bvjax._report.page import Page
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition
from bvjax._results.experience import Experience
from bvjax._results.sweep import Sweep

_MOST_ROWS, _ROWS_OF_AN_EXCERPT = 30, 9
_MEANINGS = {
    "noise": "Noise is chance in the outcomes, which no model removes.",
    "bias2": "Bias² is how far the model is from the truth on average, for want of terms or "
    "through shrinkage.",
    "bias2_plus_noise": "Bias² + noise is the error that would remain with no estimation error; "
    "real data cannot tell the two apart.",
    "variance": "Variance is how far the predictions move from one training set to the next. More "
    "data, fewer terms or more shrinkage lower it.",
}
BETWEEN_VALUES = "For a number between two that are tabled, interpolating comes close."
_CREDIBILITY = (
    "Z is the weight on a level's own experience, after the other terms; the rest goes to the "
    "average level."
)


def conclusion(page: Page, result: Decomposition | Sweep, *more: str | None) -> None:
    page.add("h2", "The finding")
    for paragraph in filter(None, [*finding(result), *more]):
        page.add("p", paragraph)


def experience(page: Page, found: Experience, rows: Data, is_held_out: bool | None) -> None:
    which = {
        True: "that the model was not fitted to",
        False: "that were fitted too, which flatters",
        None: "that were given as a test",
    }[is_held_out]
    page.add("h2", "Actual against expected")
    words = (
        f"These are {rows.copies.sum():,} rows {which}, from the lowest prediction to the highest, "
        "in groups whose weights are as equal as the rows allow."
    )
    if found.ratio is not None:
        words += f" In all, actual is {found.ratio[0]:.1%} ± {found.ratio[1]:.1%} of expected."
    page.add("p", words)
    page.picture(functools.partial(draw_experience, found), "Actual and expected means")
    page.table(found.table())


def relativities(page: Page, model: Model, data: Data, ratings: dict[str, Rating]) -> None:
    if not ratings:
        return
    is_log = next(iter(ratings.values())).unit == "relativity"
    page.add("h2", "Relativities" if is_log else "Effects")
    words = [
        _how_to_rate(model, ratings, is_log),
        "That is at an offset of 0." * (data.offset is not None),
        BETWEEN_VALUES * any(own.is_curve for own in ratings.values()),
        f"The tables come from {data.copies.sum():,} rows. Uncertainty is the 95% interval",
        "as a percentage of the relativity, " * is_log + "and allows for overdispersion.",
        _CREDIBILITY * any(own.z is not None for own in ratings.values()),
    ]
    page.add("p", " ".join(filter(None, words)))
    for name, rating in ratings.items():
        with page.kept_together():
            page.add("h3", name)
            page.picture(
                functools.partial(draw_relativities, rating),
                "The term, with its 95% interval",
                is_low=True,
            )
            page.table(_excerpt(rating))


def _how_to_rate(model: Model, ratings: dict[str, Rating], is_log: bool) -> str:
    if not is_whole(model, ratings):
        return "These tables alone do not give a row's prediction: a term or the base is missing."
    base = amount(base_of(model, is_log))
    if is_log:
        return f"A row's rate is the base rate, {base}, times its entry in each table."
    link = model.link  # type: ignore[attr-defined]
    return f"On the {link} scale, a row's prediction is {base} plus its entry in each table."


def _excerpt(rating: Rating) -> Table:
    """A few values of a number, or a few levels from the heaviest to the lightest."""
    count = len(rating.levels)
    rows, notes = np.arange(count), []
    if count > (_ROWS_OF_AN_EXCERPT if rating.is_curve else _MOST_ROWS):
        rows = np.linspace(0, count - 1, _ROWS_OF_AN_EXCERPT).round().astype(int)
        rows = rows if rating.is_curve else np.argsort(-rating.weight, kind="stable")[rows]
        rows = np.union1d(rows, np.flatnonzero(rating.high == rating.low)[:1])
        how = "across the range" if rating.is_curve else "both heavy and light"
        notes.append(f"The full table has {count:,} rows. These are a few, {how}.")
    if np.isnan(rating.low[rows]).any():
        notes.append("A dash marks a row that has no estimate of its own.")

    def uncertainty(row: int) -> str:
        low, estimate, high = rating.low[row], rating.estimate[row], rating.high[row]
        if low == high or np.isnan(low):
            return "base" if low == high else "–"
        if rating.unit != "relativity":
            return f"± {amount((high - low) / 2)}"
        return f"−{1 - low / estimate:.1%} to +{high / estimate - 1:.1%}"

    labels, z = rating.labels, rating.z
    cells = [
        [
            labels[i],
            amount(rating.weight[i]),
            *([] if z is None else [f"{z[i]:.2f}"]),
            amount(rating.estimate[i]),
            uncertainty(i),
            *(amount(own[i]) for own in rating.parts.values()),
        ]
        for i in rows.tolist()
    ]
    header = [rating.name, "weight", *["Z"] * (z is not None), rating.unit, "uncertainty"]
    return Table("", [*header, *rating.parts], cells, notes)


def decomposition(page: Page, result: Decomposition | Sweep) -> None:
    page.table(result.table())
    terms = describe.main_terms(result)
    if meanings := " ".join(filter(None, map(_MEANINGS.get, terms))):
        page.add("p", meanings)
    if isinstance(result, Sweep) and result.best is not None and len(result) > 1:
        page.add(
            "p",
            "The models share their training sets and scored rows, so “vs best” is surer than a "
            "difference of totals. One within two of its standard errors of 0 may be as good.",
        )
        shown = [name for name in terms if name not in ("noise", "train_error")]
        draw = functools.partial(tradeoff, result, terms=shown, relative=True)
        page.picture(draw, "The terms, less those of the best", is_low=True)


def method(page: Page, result: Decomposition | Sweep, *paragraphs: str) -> None:
    page.add("h2", "Method")
    for paragraph in (*paragraphs, "A figure after ± is one standard error."):
        page.add("p", paragraph)
    decomposition(page, result)


def reproduction(page: Page, command: str | None, digest: str | None) -> None:
    page.add("h2", "To reproduce this")
    if command is not None:
        page.add("pre", command)
    versions = f"bvjax {importlib.metadata.version('bvjax')} and JAX {jax.__version__}"
    data = f" The data file's SHA-256 is {digest}." if digest else ""
    how = "" if command else "Run the same program with the same key. "
    ran = f"It ran on {versions}, in {float_type()}; other versions may draw other numbers."
    page.add("p", how + ran + data)
