"""The files that the commands write: a report, and a workbook of rating tables."""

import argparse
import sys

from bvjax._base.status import FitError
from bvjax._cli.loading import Split
from bvjax._host.tables import Table, printable
from bvjax._learners.learner import Learner
from bvjax._learners.tariff import is_whole
from bvjax._report import sections
from bvjax._report.finding import name_of
from bvjax._report.page import Page
from bvjax._report.workbook import write_workbook
from bvjax._results.decomposition import Decomposition
from bvjax._results.sweep import Sweep


def write(
    options: argparse.Namespace,
    result: Decomposition | Sweep | None,
    learner: Learner,
    rows: Split,
    heading: str,
    tables: list[Table],
) -> Page | None:
    """The workbook; and the page, which is yet to be saved. Relativities come from all the rows."""
    if options.report is None and options.tables is None:
        return None
    try:
        ratings, failure = (model := learner.fit(rows.whole)).ratings(rows.whole), None
    except FitError as error:
        if options.tables is not None:
            raise
        failure = f"The rows themselves have no fit. {error}"
    if options.tables is not None and not is_whole(model, ratings):
        raise ValueError(
            "--tables needs terms that have a value when all but one column is at its base. Put "
            "a term such as log(a - b) in a column of its own."
        )
    page = None
    if result is not None and options.report is not None:
        page = Page(f"Prediction error in {options.file.name}")
        page.add("pre", options.formula)
        sections.conclusion(page, result)
        if isinstance(result, Sweep):
            page.add("p", f"What follows is for {name_of(result, chosen(result))}.")
        if failure is None:
            _experience(page, learner, rows)
            sections.relativities(page, model, rows.whole, ratings)
        else:
            page.add("p", failure)
        sections.method(page, result, heading)
        for table in tables:
            page.table(table)
    if options.tables is not None:
        is_log = options.link in (None, "log") and all(
            own.unit == "relativity" for own in ratings.values()
        )
        base = "base rate" if is_log else "base, on the link scale"
        value = model.base_rate if is_log else model.base_level  # type: ignore[attr-defined]
        write_workbook(options.tables, (base, float(value)), ratings)
        print(f"bvjax: wrote {printable(str(options.tables))}", file=sys.stderr)
    return page


def chosen(sweep: Sweep) -> int:
    """The best, or else the one with the fewest failures."""
    return int(sweep.failed.argmin()) if sweep.best is None else sweep.best


def _experience(page: Page, learner: Learner, rows: Split) -> None:
    try:
        sections.experience(page, learner.fit(rows.train), rows.test, is_held_out=True)
    except (FitError, ValueError) as error:
        page.add("p", f"The held-out rows cannot be predicted from the others. {error}")
