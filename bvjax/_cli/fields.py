"""From a file's text to numbers and levels, refusing what could be either."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from bvjax._host import extras
from bvjax._host.labels import folded
from bvjax._host.messages import refuse_rows

# How programs write a missing number. In a column of text, NA may be North America.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-", "?"}
# Text that is plainly a level: no digit, a short code such as R11, or a band such as 18-25 or <25.
_LEVEL = re.compile(
    r"\D*|[^\W\d]+\d{1,3}[^\W\d]*|[<>≤≥].*|.*\+|\(.*,.*\]|\[.*,.*[\])]"
    r"|(?!\d{4}-\d\d?$|\d\d?-\d{4}$)[\d.,]+\s*([-–_]|to)\s*[\d.,]+\D*"
)


def decimal_mark(text: Any, wanted: Collection[str], separator: str | None) -> str:
    """The one that the wanted columns plainly use, or else the others, or else the usual one.

    The other mark in a number is then an error, and never read as parting thousands.
    """
    used = text.loc[:, text.columns.isin(wanted)] if wanted else text
    for part in [used] if separator in (",", None) else [used, text]:
        if len(marks := [mark for mark in ".," if _is_plainly_decimal(mark, part)]) == 1:
            return marks[0]
    return "," if separator == ";" else "."


def _is_plainly_decimal(mark: str, text: Any) -> bool:
    """Whether it stands in some number where it could not part thousands."""
    pattern = rf"\s*-?((0?|\d{{4,}})[{mark}]\d+|\d+[{mark}](\d{{1,2}}|\d{{4,}}))\s*"
    return any(
        own.cat.categories.astype(str).str.fullmatch(pattern).any() for _, own in text.items()
    )


def typed(text: Any, decimal: str, labels: Collection[str] = (), bare: Collection[str] = ()) -> Any:
    """`labels` are codes, and a `bare` column may be. They stay text if numbers would lose some."""
    pandas, columns = extras.load("pandas"), []
    for name, column in text.items():
        column = column.cat.remove_unused_categories()
        values = column.cat.categories.astype(str).str.strip().str.normalize("NFC")
        found = _numbers(values, decimal)
        if found is not None and (name in labels or name in bare):
            spellings = values[found == found]
            is_merged = name in labels and spellings.nunique() > len(set(found[found == found]))
            found = None if is_merged or spellings.str.fullmatch(r"0\d+|\d{19,}").any() else found
        found = values.where(values != "") if found is None else found
        columns.append(pandas.Series(found[column.cat.codes.to_numpy()], column.index))
    return pandas.concat(columns, axis=1).set_axis(text.columns, axis=1)


def _numbers(values: Any, decimal: str) -> np.ndarray | None:
    """Booleans, integers or floats, if every value is one or is missing."""
    missing = (lower := values.str.lower()).isin(_MISSING)
    if not missing.all() and lower[~missing].isin(["true", "false"]).all():
        return np.where(missing, np.nan, lower == "true") if missing.any() else lower == "true"
    plain = values.where(~missing, "nan").tolist()
    if decimal == ",":  # then a point separates thousands, or the file contradicts itself
        plain = [value.translate(str.maketrans(",.", ".,")) for value in plain]
    if missing.all() or not all(map(_is_number, plain)):
        return None
    try:
        return np.array(plain, np.int64)
    except (ValueError, OverflowError):
        return np.array(plain, float)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text  # Python reads the age band 18_25 as 1825


def refuse_doubtful(column: Any) -> None:
    """Refuse text that would become a factor, though half its values may be numbers or dates."""
    column = column.astype(str).where(column.notna())
    values = [own for own in column.dropna().unique() if own.lower() not in _MISSING]
    if values and 2 * sum(not _LEVEL.fullmatch(value.strip()) for value in values) >= len(values):
        odd = [value for value in values if not _is_number(value)] or values
        problem = f"Column {column.name!r} looks numeric, but has no plain number"
        remedy = (
            "Store a number as a number, with one decimal mark (see --decimal), and no unit, "
            "leading zero or thousands separator. From a date, derive a number. "
            f"If it is a factor, write C({column.name})."
        )
        refuse_rows(column.isin(odd), problem, remedy, column, column.index)


def refuse_alike(name: str, levels: Collection[Any]) -> None:
    """Refuse levels that may be one level, written in two ways."""
    first: dict[str, str] = {}
    for level in (level for level in levels if isinstance(level, str)):
        if (other := first.setdefault(folded(level), level)) != level:
            raise ValueError(
                f"{name} has the levels {other!r} and {level!r}. If they are one, write them "
                "alike; if two, let them differ in more than case, spaces or zeros."
            )
