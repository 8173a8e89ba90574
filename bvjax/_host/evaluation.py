"""One side of a formula as columns. No row is dropped, and no level is guessed."""

import copy
import math
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec

from bvjax._host import columns
from bvjax._host.formulas import Materializer, explained, variables
from bvjax._host.messages import refuse_rows

MOST_COLUMNS = 5_000
MOST_CELLS = 2_000_000_000
_OPTIONS = {"output": "pandas", "na_action": "ignore", "materializer": Materializer}


def evaluate(
    side: Formula | ModelSpec, frame: pd.DataFrame, used: np.ndarray
) -> tuple[list[np.ndarray], ModelSpec]:
    """The columns of one side of a formula, without the intercept."""
    formula = getattr(side, "formula", side)
    inputs = {name: _complete(frame[name], used) for name in variables(formula)}
    for factor in (factor for term in formula for factor in term.factors):
        if factor.expr in inputs:
            columns.refuse_dates(inputs[factor.expr])
    if isinstance(side, ModelSpec):
        _refuse_unseen(side, inputs)
        side = side.update(
            encoder_state=copy.deepcopy(side.encoder_state)
        )  # formulaic writes to it
    _refuse_too_wide(formula, inputs, len(frame))
    table = pd.DataFrame(inputs, frame.index).reset_index(drop=True)
    options = {} if isinstance(side, ModelSpec) else _OPTIONS
    with explained(formula):
        result = side.get_model_matrix(table, context={"np": np}, **options)
    named = [(name, own.to_numpy()) for name, own in result.items()]["1" in map(str, formula) :]
    found = [own if own.dtype.kind in "biuf" else own.astype(float) for _, own in named]
    for (name, _), own in zip(named, found, strict=True):
        if own.dtype.kind == "f" and not np.isfinite(own.sum()):
            bad, remedy = used & ~np.isfinite(own), "Correct or remove those rows."
            refuse_rows(bad, f"{name!r} is not finite", remedy, own, frame.index)
    return found, result.model_spec


def _complete(column: pd.Series, used: np.ndarray) -> pd.Series:
    """A normalized column, in which a used row's value fills the gaps of unused rows."""
    column = columns.normalize(column)
    columns.refuse_missing(column, used)
    if hasattr(column, "cat") and not used.all():  # a level of unused rows must not be the base
        column = column.cat.set_categories(
            column[used].cat.remove_unused_categories().cat.categories
        )
    return column.fillna(column.iloc[used.argmax()]) if column.hasnans else column


def _refuse_too_wide(formula: Formula, inputs: dict[str, pd.Series], rows: int) -> None:
    def levels(factor: Any) -> int:
        if factor.expr in marked:
            return marked[factor.expr].nunique()
        column: Any = inputs.get(factor.expr)
        return len(column.cat.categories) if hasattr(column, "cat") else 1

    marked = {f"C({name})": column for name, column in inputs.items()}

    widths = {str(term): math.prod(map(levels, term.factors)) for term in formula}
    if (width := sum(widths.values())) > MOST_COLUMNS or width * rows > MOST_CELLS:
        widest = max(widths, key=widths.__getitem__)
        raise ValueError(
            f"The formula makes about {width:,} columns of {rows:,} rows, {widths[widest]:,} of "
            f"them for {widest!r}. The limits are {MOST_COLUMNS:,} columns and {MOST_CELLS:,} "
            "cells. Mark a factor of many levels with cred(), or group its levels."
        )


def _refuse_unseen(spec: ModelSpec, inputs: dict[str, pd.Series]) -> None:
    levels = levels_of(spec)
    for name, column in inputs.items():
        known = levels.get(name, levels.get(f"C({name})"))
        if known is None and name in spec.encoder_state and column.dtype != np.float64:
            raise ValueError(f"Column {name!r} held numbers in the training data. Convert it.")
        if known is not None:
            problem = f"Column {name!r} has a level that the training data lacked"
            remedy = "Map it to a known level, or refit with it."
            refuse_rows(~column.isin(known), problem, remedy, column, column.index)


def levels_of(spec: ModelSpec) -> dict[str, list[Any]]:
    states = {factor: state for factor, (_, state) in spec.encoder_state.items()}
    return {
        name: list(state["categories"]) for name, state in states.items() if "categories" in state
    }
