"""A frame's columns, in one type for each kind of value."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from bvjax._host import extras
from bvjax._host.frame_type import Frame, column_names
from bvjax._host.messages import refuse_rows, suggestion

_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DATES = {"date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"}


def select(frame: Frame, names: Iterable[str]) -> pd.DataFrame:
    """The named columns of a pandas, polars or Arrow table, as a pandas one."""
    if (known := column_names(frame)) is None or not hasattr(frame, "__len__"):
        raise ValueError(
            f"`frame` must be a pandas, polars or Arrow table, not {type(frame).__name__}."
        )
    for name in (names := list(names)):
        if not isinstance(name, str):
            raise ValueError(f"Columns are given by name, not as {type(name).__name__}.")
        if name not in known:
            raise ValueError(f"There is no column {name!r}. {suggestion(name, known)}")
        if known.count(name) > 1:
            raise ValueError(f"Several columns are called {name!r}. Rename all but one.")
    if len(frame) == 0:
        raise ValueError("The data has no rows. Pass at least one.")
    index = frame.index if isinstance(frame, pd.DataFrame) else pd.RangeIndex(len(frame))
    found = {name: _as_pandas(frame[name], name).reset_index(drop=True) for name in names}
    return pd.DataFrame(found, pd.RangeIndex(len(index)), copy=False).set_axis(index)


def _as_pandas(column: Any, name: str) -> pd.Series:
    if isinstance(column, pd.Series) and not isinstance(column.dtype, pd.ArrowDtype):
        return column
    arrow, kind = extras.load("pyarrow"), type(getattr(column, "dtype", None)).__name__
    # Of polars' two categorical types, only Enum declares an order.
    if kind in ("Enum", "Categorical"):
        found = column.to_pandas()
        return found if kind == "Enum" else found.cat.set_categories(sorted(found.cat.categories))
    if kind.endswith("Int128"):  # which Arrow lacks
        return pd.Series(column.to_list(), dtype=object)
    if isinstance(column, pd.Series):
        column = arrow.array(column)
    elif hasattr(column, "to_arrow"):
        column = column.to_arrow()
    if arrow.types.is_nested(column.type):
        raise ValueError(f"Column {name!r} holds a {column.type}. Make plain columns of it.")
    return column.to_pandas(integer_object_nulls=True, date_as_object=False)


def normalize(column: pd.Series) -> pd.Series:
    """Numbers become bool, int64 or float64. Text, dates and categories stay as they are."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column
    kind = infer_dtype(column)
    if kind not in _NUMERIC:
        if column.dtype == object and kind.startswith("mixed"):
            is_text = column.map(lambda value: isinstance(value, str)).to_numpy(bool)
            problem = f"Column {column.name!r} mixes other values with text, which stands"
            refuse_rows(is_text, problem, "Make it all numbers or all text.", column, column.index)
        return column
    if column.hasnans or kind in ("floating", "mixed-integer-float"):
        return pd.Series(column.to_numpy(float, na_value=np.nan), column.index, name=column.name)
    if kind == "decimal" and not all(value.is_finite() and value % 1 == 0 for value in column):
        return column.astype(float)
    if kind == "boolean":
        return column.astype(bool)
    # Identifiers beyond int64 keep their digits as Python integers.
    is_small = int(column.min()) >= -(2**63) and int(column.max()) < 2**63
    return column.astype(np.int64) if is_small else column.astype(object).map(int).astype(object)


def complete(column: pd.Series) -> pd.Series:
    """`normalize`, for a column that must have a value in every row."""
    refuse_missing(column)
    return normalize(column)


def conform(column: pd.Series, like: pd.Series) -> pd.Series:
    """A complete column of a new frame, in the type that it had in the training data."""
    column, known = complete(column), getattr(like.dtype, "categories", None)
    if known is not None and column.isin(known).all():
        return pd.Series(np.asarray(column), column.index, like.dtype, column.name)
    column, plain = _plain(column), _plain(like)
    problem = f"Column {column.name!r} held {kind_of(plain)} in the training data"
    if kind_of(column) != kind_of(plain):
        raise ValueError(f"{problem}. Convert it.")
    if plain.dtype.kind in "mM":
        try:
            return column.astype(plain.dtype)
        except TypeError:
            raise ValueError(f"{problem}, of type {plain.dtype}. Convert it.") from None
    if plain.dtype.kind in "bif":
        with np.errstate(invalid="ignore"):
            converted = column.to_numpy().astype(plain.dtype)
        if plain.dtype.kind == "f" or (converted == column.to_numpy()).all():
            column = pd.Series(converted, column.index, name=column.name)
    if known is None:
        return column
    # A new category has no place in an order, so comparing it is then an error.
    new = pd.Index(column.unique()).difference(known, sort=False)
    return column.astype(pd.CategoricalDtype(known.append(new)))


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return normalize(pd.Series(np.asarray(column), column.index, name=column.name))
    return column


def kind_of(column: pd.Series) -> str:
    """What a column holds, as a message would say it."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return kind_of(column.cat.categories)
    if column.dtype.kind in "mM" or (kind := infer_dtype(column)) in _DATES:
        return "dates"
    return "numbers" if kind in _NUMERIC else "text"


def refuse_dates(column: pd.Series) -> None:
    if kind_of(column) == "dates":
        raise ValueError(
            f"Column {column.name!r} holds dates or times. Derive a number or a factor from it."
        )


def refuse_missing(column: pd.Series, used: np.ndarray | bool = True) -> None:
    problem = f"Column {column.name!r} has no value"
    bad = column.isna().to_numpy() & used
    refuse_rows(bad, problem, "Fill in or remove those rows.", None, column.index)


def numbers(column: pd.Series, role: str) -> np.ndarray:
    """A column that must be numeric, to serve as `role`."""
    if kind_of(column := normalize(column)) != "numbers" or column.dtype == "category":
        raise ValueError(f"The {role} column {column.name!r} must hold numbers. Convert it.")
    return column.to_numpy(float)


def as_factor(column: pd.Series) -> pd.Categorical:
    """The levels that occur, in declared or else sorted order. Whole numbers are integers."""
    if column.hasnans:  # which would turn integers into floats
        present, codes = as_factor(column.dropna()), np.full(len(column), -1)
        codes[column.notna()] = present.codes
        return pd.Categorical.from_codes(codes, present.categories)
    if (column := normalize(column)).dtype != "category":
        refuse_dates(column)
    found = pd.Categorical(column).remove_unused_categories()
    if (levels := found.categories).dtype.kind != "f":
        return found
    if np.abs(levels[np.isfinite(levels)].to_numpy()).max(initial=0) >= 2**53:
        raise ValueError(
            f"The codes of {column.name!r} are floats too long to have kept their last digits. "
            "Read them as text or integers."
        )
    whole = [int(level) if level.is_integer() else level for level in levels]
    return found.rename_categories(pd.Index(whole, object))


def codes_among(levels: pd.Index, factor: pd.Categorical) -> np.ndarray:
    """Each row's position among `levels`, or −1."""
    places = levels.astype(object).get_indexer(factor.categories.astype(object))
    return np.append(places, -1)[factor.codes]
