"""The files that the commands write: a report, and a workbook of rating tables."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from bvjax._base.status import FitError
from bvjax._cli.loading import Split
from bvjax._cli.model import described, parts
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._engine.threads import beside
from bvjax._host.tables import Table, printable
from bvjax._learners.learner import Learner
from bvjax._learners.tariff import base_of, is_whole
from bvjax._report import sections
from bvjax._report.finding import name_of, of_the_level
from bvjax._report.page import Page
from bvjax._report.workbook import write_workbook
from bvjax._results.decomposition import Decomposition
from bvjax._results.experience import Experience
from bvjax._results.sweep import Sweep


class Chosen(NamedTuple):
    """The model that the files are about."""

    formula: str
    learner: Learner
    rows: Split


def write(
    options: argparse.Namespace,
    result: Decomposition | Sweep | None,
    chosen: Chosen,
    method: str,
    tables: Sequence[Table] = (),
    finding: str = "",
) -> Page | None:
    """The workbook; and the page, which is yet to be saved. Relativities come from all the rows."""
    if options.report is None and options.tables is None:
        return None
    whole, page = chosen.rows.whole, None
    try:
        ratings, failure = (model := chosen.learner.fit(whole)).ratings(whole), None
    except FitError as error:
        if options.tables is not None:
            raise
        failure = f"The rows themselves have no fit. {error}"
    if result is not None and options.report is not None:
        page = Page(f"Prediction error in {options.file.name}")
        page.add("pre", chosen.formula)
        page.add("p", described(options, chosen.learner))
        _findings(page, result, chosen, finding, failure)
        if failure is None:
            sections.relativities(page, model, whole, ratings)
        sections.method(page, result, method)
        for table in tables:
            page.table(table)
    if options.tables is not None:
        _write_tables(options, chosen, model, ratings)
    return page


def compiling(options: argparse.Namespace, learner: Learner, whole: Data) -> AbstractContextManager:
    """Compile the fits that `write` will need, beside whatever runs inside this."""

    def fit() -> None:
        model = learner.fit(whole)
        for prefix, part in parts(learner).items():
            (getattr(model, prefix.rstrip(".")) if prefix else model).summary(part.view(whole))

    return nullcontext() if options.report is None and options.tables is None else beside(fit)


def best(sweep: Sweep) -> int:
    """The best setting's index; if every setting failed, that of the one that failed least."""
    return int(sweep.failed.argmin()) if sweep.best is None else sweep.best


def _findings(
    page: Page, result: Decomposition | Sweep, chosen: Chosen, finding: str, failure: str | None
) -> None:
    """The finding, and actual against expected."""
    whole, train, test = chosen.rows
    train = train.padded(len(whole))  # so that the program that fitted all the rows serves again
    try:
        found = None if failure else Experience.of(chosen.learner.fit(train), test)
    except (FitError, ValueError) as error:
        found, failure = None, f"The held-out rows cannot be predicted from the others. {error}"
    sections.conclusion(page, result, finding, failure if found is None else of_the_level(found))
    if isinstance(result, Sweep):
        page.add("p", f"What follows is for {name_of(result, best(result))}.")
    if found is not None:
        sections.experience(page, found, test, is_held_out=True)


def _write_tables(
    options: argparse.Namespace, chosen: Chosen, model: Model, ratings: dict[str, Rating]
) -> None:
    if not is_whole(model, ratings):
        raise ValueError(
            "--tables needs terms that have a value when all but one column is at its base. Put "
            "a term such as log(a - b) in a column of its own."
        )
    is_log = options.claims is not None or model.link == "log"  # type: ignore[attr-defined]
    facts = {
        "base rate" if is_log else "base, on the link scale": base_of(model, is_log),
        "formula": chosen.formula,
        "model": described(options, chosen.learner),
    }
    if any(own.is_curve for own in ratings.values()):
        facts["note"] = sections.BETWEEN_VALUES
    write_workbook(options.tables, facts, ratings)
    print(printable(f"bvjax: wrote {options.tables}, for {chosen.formula}"), file=sys.stderr)
