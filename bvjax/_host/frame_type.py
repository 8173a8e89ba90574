"""What is known of a table without loading its library."""

from collections.abc import Hashable
from typing import Any

# A pandas, polars or Arrow table.
type Frame = Any


def column_names(table: Frame) -> tuple[Hashable, ...] | None:
    """Those of a pandas, polars or Arrow table, or `None` for anything else."""
    attribute = "column_names" if hasattr(type(table), "column_names") else "columns"
    names = getattr(table, attribute, None)
    return None if names is None else tuple(names)
