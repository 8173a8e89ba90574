"""What a report says."""

import functools
import importlib.metadata
from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from bvjax._core.data import Data
from bvjax._learners.glm import GLM
from bvjax._plots.terms import tradeoff
from bvjax._report.factors import by_factor
from bvjax._report.page import Page
from bvjax._report.relativities import relativities
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition
from bvjax._results.sweep import Sweep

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
        if result.best is not None:
            _against_the_best(page, result)


def _against_the_best(page: Page, result: Sweep) -> None:
    note = "Settings share their training sets and scored rows, so “vs best” is the surer figure."
    page.add("p", f"{note} A setting within two of its standard errors of 0 may be as good.")
    terms = [name for name in describe.main_terms(result) if name not in ("noise", "train_error")]
    draw = functools.partial(tradeoff, result, terms=terms, relative=True)
    page.picture(draw, "The terms, less those of the best setting")


def _glossary(page: Page, result: Decomposition) -> None:
    page.add("p", " ".join(_MEANINGS.get(name, "") for name in describe.main_terms(result)).strip())
    if result.total is not None and result.variance is not None and result.total > result.variance:
        share = f"{100 * result.variance / result.total:.2g}% of the total"
        caveat = f"But {result.failed:,} of the fits failed, so it is in truth higher."
        page.add("p", f"Variance makes up {share}. {caveat if result.failed else ''}")


def study(
    page: Page,
    result: Decomposition | Sweep,
    learner: GLM,
    train: Data,
    columns: Mapping[str, ArrayLike],
) -> None:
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
    _glossary(page, result)
    if columns:
        page.add("h2", "The terms by factor")
        failures = " They leave out the replicates that failed." if result.failed else ""
        page.add(
            "p", f"Each figure is a weighted mean over scored rows, ± its standard error.{failures}"
        )
    for name, column in columns.items():
        by_factor(page, result, name, column)
    relativities(page, learner, train)


def reproduction(page: Page, command: str, digest: str | None) -> None:
    page.add("h2", "To reproduce this")
    page.add("pre", command)
    versions = f"bvjax {importlib.metadata.version('bvjax')} and JAX {jax.__version__}"
    data = f" The data file's SHA-256 is {digest}." if digest else ""
    page.add("p", f"It ran on {versions}, in float64; other versions may draw other numbers.{data}")
