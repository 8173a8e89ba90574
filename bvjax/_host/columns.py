"""A frame's columns in the two types that formulas need: float64 and categorical."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from bvjax._host.messages import refuse_rows, suggestion

_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DATES = {"date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"}


def select(frame: Any, names: Iterable[str]) -> pd.DataFrame:
    """The named columns of a pandas or polars frame, as a pandas one."""
    if not hasattr(frame, "__len__") or not hasattr(frame, "columns"):
        raise ValueError(f"`frame` must be a pandas or polars frame, not {type(frame).__name__}.")
    names, known = list(names), list(frame.columns)
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"Columns are given by name, not as {type(name).__name__}.")
        if name not in known:
            raise ValueError(f"There is no column {name!r}. {suggestion(name, known)}")
        if known.count(name) > 1:
            raise ValueError(f"Several columns are called {name!r}. Rename all but one.")
    names = list(dict.fromkeys(names))
    if len(frame) == 0:
        raise ValueError("The data has no rows. Pass at least one.")
    if isinstance(frame, pd.DataFrame):
        return frame[names]
    return pd.DataFrame({name: _from_polars(frame[name]) for name in names}, range(len(frame)))


def normalize(column: pd.Series) -> pd.Series:
    """Numbers become float64, so that products cannot overflow, and text becomes categorical."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if is_date(column):
        return column
    if is_numeric_dtype(column) or infer_dtype(column) in _NUMERIC:
        return pd.Series(
            column.to_numpy(np.float64, na_value=np.nan), column.index, name=column.name
        )
    if column.dtype == object and infer_dtype(column) != "string":
        is_text = column.map(lambda value: isinstance(value, str)).to_numpy(bool)
        problem = f"Column {column.name!r} mixes other values with text, which stands"
        refuse_rows(is_text, problem, "Make it all numbers or all text.", column, column.index)
    codes, levels = pd.factorize(column, sort=True)
    categories = pd.Categorical.from_codes(codes, list(levels))
    return pd.Series(categories, column.index, name=column.name)


def is_date(column: pd.Series) -> bool:
    return column.dtype.kind in "mM" or infer_dtype(column) in _DATES


def refuse_dates(column: pd.Series) -> None:
    if is_date(column):
        raise ValueError(
            f"Column {column.name!r} holds dates or times. Derive a number or a factor from it."
        )


def refuse_missing(column: pd.Series, used: np.ndarray) -> None:
    problem = f"Column {column.name!r} has no value"
    refuse_rows(column.isna() & used, problem, "Fill in or remove those rows.", None, column.index)


def numbers(column: pd.Series, role: str) -> np.ndarray:
    """A column that must be numeric, to serve as `role`."""
    column = normalize(column)
    if column.dtype != np.float64:
        raise ValueError(f"The {role} column {column.name!r} must hold numbers. Convert it.")
    return column.to_numpy()


def _from_polars(column: Any) -> pd.Series:
    if column.dtype.is_nested():
        raise ValueError(
            f"Column {column.name!r} holds a {column.dtype}. Make plain columns of it."
        )
    converted = (column.cast(float) if str(column.dtype).endswith("128") else column).to_pandas()
    # Of polars' two categorical types, only Enum declares an order.
    if type(column.dtype).__name__ == "Categorical":
        return converted.cat.reorder_categories(sorted(converted.cat.categories))
    return converted
