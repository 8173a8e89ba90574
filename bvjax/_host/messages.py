"""Error messages that point at rows and names."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from bvjax._host.tables import printable


def refuse_rows(
    bad: npt.ArrayLike,
    problem: str,
    remedy: str,
    values: npt.ArrayLike | None = None,
    labels: Any = None,
) -> None:
    """Raise if any row is `bad`, naming the first few by their `labels`, or else by position."""
    rows = np.flatnonzero(bad)
    if len(rows) == 0:
        return
    shown = [
        f"{row if labels is None else labels[row]}"
        + ("" if values is None else f" ({_value(np.asarray(values)[row])})")
        for row in rows[:3]
    ]
    more = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
    noun = "line" if getattr(labels, "name", None) == "line" else "row"
    raise ValueError(
        f"{problem} in {noun}{'s' * (len(rows) > 1)} {', '.join(shown)}{more}. {remedy}"
    )


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line that called into bvjax, however deep this is."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("bvjax."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def listing(names: Iterable[object], most: int = 20) -> str:
    shown = [printable(str(name)) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if shown[most:] else "")


def size_in_bytes(size: int) -> str:
    unit, factor = ("TB", 1e12) if size >= 1e12 else ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)
    return f"{size / factor:,.1f} {unit}"


def suggestion(name: str, known: Iterable[object]) -> str:
    """The nearest of the `known` names, or else all of them."""
    by_folded = {str(other).casefold(): other for other in known}
    if nearest := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {listing(by_folded.values())}."


def _value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float | np.floating) else repr(str(value))
