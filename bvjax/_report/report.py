"""`report`: a page to hand on."""

import os
from pathlib import Path

import numpy as np

from bvjax._core.data import Data, as_data
from bvjax._core.model import Model
from bvjax._kernels.entry import entry_point
from bvjax._report import sections
from bvjax._report.finding import of_the_level
from bvjax._report.page import Page, require_page
from bvjax._results.decomposition import Decomposition
from bvjax._results.experience import Experience
from bvjax._results.sweep import Sweep


@entry_point
def report(
    path: str | os.PathLike[str],
    result: Decomposition | Sweep,
    *,
    model: Model | None = None,
    data: Data | None = None,
    test: Data | None = None,
) -> None:
    """Write one HTML page, which needs no other file: the finding, the checks, and the method.

    Args:
        result: what `decompose`, `sweep` or `compare` gave.
        model: a fit, whose relativities are shown.
        data: the rows that it was fitted to.
        test: held-out rows, for actual against expected. By default `data` serves.
    """
    require_page(Path(path), "`path`")
    if not isinstance(result, Decomposition | Sweep) or result.table() is None:
        raise ValueError("`result` must be what decompose, sweep or compare gave, outside jit.")
    if (model is None) != (data is None and test is None) or not isinstance(model, Model | None):
        raise ValueError("Pass a fitted `model` with its `data` or a `test`, or none of the three.")
    page = Page("Prediction error")
    if model is None:
        sections.conclusion(page, result)
    else:
        rows = as_data(data, "data") if test is None else as_data(test, "test")
        sections.conclusion(page, result, of_the_level(found := Experience.of(model, rows)))
        sections.experience(page, found, rows, _is_held_out(rows, data))
    if model is not None and data is not None:
        sections.relativities(page, model, data, model.ratings(data))
    sections.method(page, result)
    sections.reproduction(page, None, None)
    page.save(Path(path))


def _is_held_out(rows: Data, fitted: Data | None) -> bool | None:
    """`None` where nothing shows whether the model was fitted to some of them."""
    if rows is fitted:
        return False
    if fitted is None or rows.source is None or fitted.source is None:
        return None
    if rows.source.frame is not fitted.source.frame:
        return None
    return not np.isin(rows.source.positions, fitted.source.positions).any()
