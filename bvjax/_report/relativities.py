"""A GLM's fit, as rating tables."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from bvjax._base.pytree import brief
from bvjax._base.status import FitError
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._host.tables import Table, amount
from bvjax._learners.glm import GLM
from bvjax._learners.rating import ERRORS_IN_95_PERCENT, Rating
from bvjax._plots.fitted import draw_rating
from bvjax._report.page import Page

_CREDIBILITY = (
    "Z is the weight on a level's own experience, after the other terms; the rest goes to the "
    "complement. The intervals allow for overdispersion, and for a k that is too large."
)


def relativities(page: Page, learner: GLM, train: Data) -> None:
    is_log = learner.likelihood.link_name == "log"
    page.add("h2", "Relativities" if is_log else "Coefficients")
    try:
        model = learner.fit(train)
    except FitError as error:
        page.add("p", f"The rows themselves have no fit. {error}")
        return
    summary = model.summary(train)
    coef, error_of = np.asarray(summary.coef), np.asarray(summary.std_error)
    error_of = error_of * float(summary.overdispersion) ** 0.5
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
    dispersion = float(summary.dispersion * summary.overdispersion)
    notes += [f"The intervals take the dispersion to be {dispersion:.4g}."]
    header = ["term", "relativity" if is_log else "coefficient", "95% from", "to"]
    title = (
        f"{learner.family} with {learner.likelihood.link_name} link, on {train.copies.sum():,} rows"
    )
    page.table(Table(title.replace("()", ""), header, rows, [" ".join(notes)]))
    _credibility(page, learner, model.ratings(train))


def _credibility(page: Page, learner: GLM, ratings: dict[str, Rating]) -> None:
    if ratings:
        page.add("h2", "Credibility")
        page.add("p", _CREDIBILITY)
    for name, rating in ratings.items():
        k = learner.k[name] if isinstance(learner.k, Mapping) else learner.k
        page.add("h3", f"{name}, with k = {brief(k)}")
        page.picture(
            functools.partial(draw_rating, rating), "Each level, before and after credibility"
        )
        page.table(dataclasses.replace(rating.table(), title=""))
