"""Labels of any type as integer codes."""

import contextlib
import unicodedata
from collections.abc import Hashable
from typing import Any

import numpy as np

from bvjax._host.messages import refuse_rows

# A list, an array, or a pandas, polars or Arrow column.
type Labels = Any
# A pandas, polars or Arrow table.
type Frame = Any


def encode_labels(labels: Labels, name: str, rows: int) -> tuple[list[Hashable], np.ndarray]:
    """The distinct labels, sorted, and the position of each row's label among them."""
    array = np.asarray(labels)
    if array.shape != (rows,):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but there are {rows:,} rows. "
            "Pass one label for each row."
        )
    items = array.tolist()
    seen = dict.fromkeys(items)
    if any(map(_is_missing, seen)):
        refuse_rows(list(map(_is_missing, items)), f"`{name}` is missing", "Label every row.")
    distinct = sorted(seen, key=lambda label: (isinstance(label, str), label))
    codes = {label: code for code, label in enumerate(distinct)}
    return distinct, np.fromiter(map(codes.__getitem__, items), int, rows)


def in_declared_order(distinct: list[Hashable], labels: Labels) -> list[Hashable]:
    """That of a pandas categorical or a polars Enum, if `labels` is one."""
    dtype = getattr(labels, "dtype", None)
    if type(dtype).__name__ not in ("CategoricalDtype", "Enum"):
        return distinct
    places = {label: place for place, label in enumerate(getattr(dtype, "categories", ()))}
    return sorted(distinct, key=lambda label: places.get(label, 0))


def nests(parent: np.ndarray, child: np.ndarray) -> bool:
    """Whether the rows of each code in `child` share one code in `parent`."""
    parent_of = np.zeros(child.max() + 1, parent.dtype)
    parent_of[child] = parent
    return np.array_equal(parent_of[child], parent)


def folded(label: object) -> str:
    """Equal for labels that differ only in case, spacing or how a number is written."""
    text = "".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    for kind, form in ((int, "d"), (float, ".7g")):  # float32 keeps seven digits
        with contextlib.suppress(ValueError):
            return format(kind(text), form) if "_" not in text else text
    return text


def column_names(table: Frame) -> tuple[Hashable, ...] | None:
    """Those of a pandas, polars or Arrow table, or `None` for anything else."""
    names = getattr(
        table, "column_names" if hasattr(type(table), "column_names") else "columns", None
    )
    return None if names is None else tuple(names)


def _is_missing(label: object) -> bool:
    # NaN does not equal itself, and pandas' NA gives NA.
    return label is None or (label == label) is not True
