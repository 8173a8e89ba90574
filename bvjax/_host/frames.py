"""From a frame and a formula to the arrays of a `Data`."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula

from bvjax._host import columns
from bvjax._host.encoding import learn_design
from bvjax._host.formulas import parse, variables
from bvjax._host.frame_type import Frame
from bvjax._host.messages import refuse_rows
from bvjax._host.schema import Schema
from bvjax._host.sides import Side


class FrameArrays(NamedTuple):
    x: np.ndarray
    codes: np.ndarray
    schema: Schema
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray | None
    groups: np.ndarray | None
    claims: np.ndarray | None
    exposure: np.ndarray
    predictors: pd.DataFrame


def read_table(
    frame: Frame,
    formula: str,
    weight: str | None,
    exposure: str | None,
    offset: str | None,
    groups: str | None,
    claims: str | None,
    dtype: np.dtype,
) -> FrameArrays:
    parsed = parse(formula)
    roles = [name for name in (weight, exposure, offset, groups, claims) if name is not None]
    frame = columns.select(frame, [*variables(parsed.response), *parsed.predictors, *roles])
    weights, exposures = _weights(frame, weight, "weight"), _weights(frame, exposure, "exposure")
    used = (weights > 0) & (exposures > 0)
    if not used.any():
        raise ValueError("Every row has weight or exposure 0. Give some row a positive one.")

    response, y = _response(parsed.response, frame, used)
    problem = f"The response is not 0, though the exposure {exposure!r} is,"
    lost = (exposures == 0) & (weights > 0) & (np.nan_to_num(y) != 0)
    refuse_rows(lost, problem, "Correct the exposure or remove those rows.", y, frame.index)
    counts = None if claims is None else _claims(frame[claims], y, weights, exposures)
    for name in filter(None, (offset, groups)):
        columns.refuse_missing(frame[name], used)
    return FrameArrays(
        *learn_design(parsed, frame, used, dtype, response),
        y / np.where(exposures > 0, exposures, 1),
        weights * exposures,
        None if offset is None else columns.numbers(frame[offset], "offset"),
        None if groups is None else pd.factorize(frame[groups], sort=True)[0],
        counts,
        exposures,
        frame[parsed.predictors],
    )


def read_offset(frame: Frame, name: str) -> np.ndarray:
    return columns.numbers(columns.complete(columns.select(frame, [name])[name]), "offset")


def _claims(
    column: pd.Series, y: np.ndarray, weights: np.ndarray, exposures: np.ndarray
) -> np.ndarray:
    counts, remedy = columns.numbers(column, "claims"), "Correct or remove those rows."
    used = (weights > 0) & (exposures > 0)
    faults = {
        "is missing or negative": used & ~(np.isfinite(counts) & (counts >= 0)),
        "is not 0, though the exposure is,": (weights > 0) & (exposures == 0) & (counts > 0),
        "is 0, though there is a loss,": used & (counts == 0) & (y != 0),
    }
    for fault, bad in faults.items():
        refuse_rows(bad, f"The claims column {column.name!r} {fault}", remedy, None, column.index)
    return np.where(used, counts, 0)


def _weights(frame: pd.DataFrame, name: str | None, role: str) -> np.ndarray:
    if name is None:
        return np.ones(len(frame))
    values = columns.numbers(frame[name], role)
    problem = f"The {role} column {name!r} is missing, negative or infinite"
    bad = ~(np.isfinite(values) & (values >= 0))
    refuse_rows(bad, problem, "Correct or remove those rows.", values, frame.index)
    return values


def _response(formula: Formula, frame: pd.DataFrame, used: np.ndarray) -> tuple[Side, np.ndarray]:
    side, matrix = Side.learn(formula, frame, used)
    if len(matrix.columns) != 1 or side.levels:
        raise ValueError(
            f"The response {str(formula)!r} must be one column of numbers. "
            "Code a yes or no as 1 or 0."
        )
    return side, np.where(matrix.is_known, matrix.columns[0], np.nan)
