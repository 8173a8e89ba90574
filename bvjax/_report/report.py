"""`report`: a page to hand on."""

import os
from pathlib import Path

import numpy as np

from bvjax._core.data import Data, as_data
from bvjax._core.model import Model
from bvjax._kernels.entry import entry_point
from bvjax._report import sections
from bvjax._report.page import Page, require_page
from bvjax._results.decomposition import Decomposition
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
    sections.conclusion(page, result)
    if model is not None:
        is_held_out = test is not None and not _overlap(as_data(test, "test"), data)
        sections.experience(
            page, model, as_data(data if test is None else test, "data"), is_held_out
        )
    if model is not None and data is not None:
        sections.relativities(page, model, data, model.ratings(data))
    sections.method(page, result)
    sections.reproduction(page, None, None)
    page.save(Path(path))


def _overlap(test: Data, data: Data | None) -> bool:
    if data is None or test.source is None or data.source is None:
        return test is data
    is_one_frame = test.source.frame is data.source.frame
    return is_one_frame and bool(np.isin(test.source.positions, data.source.positions).any())
