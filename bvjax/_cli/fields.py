"""From a file's text to numbers and levels, refusing what could be either."""

import contextlib
import enum
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from bvjax._host import extras
from bvjax._host.labels import folded
from bvjax._host.messages import refuse_rows

if TYPE_CHECKING:
    import pandas as pd

# How programs write a missing number. In a column of text, NA may be North America.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-", "?"}
# Text that is plainly a level: no digit, a short code such as R11, or a band such as 18-25 or <25.
_LEVEL = re.compile(
    r"\D*|[^\W\d]+\d{1,3}[^\W\d]*|[<>≤≥].*|.*\+|\(.*,.*\]|\[.*,.*[\])]"
    r"|(?!\d{4}-\d\d?$|\d\d?-\d{4}$)[\d.,]+\s*([-–_]|to)\s*[\d.,]+\D*"
)
# A number whose mark, the one group, stands where it could not part thousands.
_PLAIN_DECIMAL = re.compile(r"-?(?:0?|\d{4,}|\d+(?![.,]\d{3}$))([.,])\d+")


class Use(enum.IntEnum):
    """How a model reads a column. Of several uses, the greatest holds."""

    LABEL = 0  # as a code: in C(), cred() or --groups
    CONVERTED = 1  # by map() or astype(), which may take it for a code or for a number
    TEXT = 2  # compared with text, or through .str
    NUMBER = 3  # in any other expression, or as the offset
    TERM = 4  # on its own, where text would make it a factor
    AMOUNT = 5  # as the response, the exposure or the weight, which a row of totals adds up


def distinct(text: pd.DataFrame) -> list[str]:
    return [value.strip() for _, own in text.items() for value in own.cat.categories.tolist()]


def plain_decimal_mark(text: pd.DataFrame) -> str | None:
    """The mark that these columns show to be the decimal one, if only one does."""
    marks = {found[1] for found in map(_PLAIN_DECIMAL.fullmatch, distinct(text)) if found}
    return marks.pop() if len(marks) == 1 else None


def typed(text: pd.Series, decimal: str, use: Use) -> pd.Series:
    """A column as numbers if it is all numbers, unless they would lose part of a code."""
    text = text.cat.remove_unused_categories()
    values = text.cat.categories.astype(str).str.strip().str.normalize("NFC")
    numbers = None if use is Use.TEXT else _numbers(values, decimal)
    if numbers is not None and use in (Use.LABEL, Use.CONVERTED, Use.TERM):
        spellings = values[numbers.notna()]
        is_merged = use is not Use.TERM and spellings.nunique() > numbers.nunique()
        numbers = None if is_merged or spellings.str.fullmatch(r"0\d+|\d{19,}").any() else numbers
    distinct = values.where(values != "").to_series() if numbers is None else numbers
    return distinct.take(text.cat.codes).set_axis(text.index)


def _numbers(values: pd.Index, decimal: str) -> pd.Series | None:
    """Integers, floats or booleans, if every value is one or is missing."""
    plain = values.where(~values.str.lower().isin(_MISSING))
    if decimal == ",":  # a point then parts thousands, or the file contradicts itself
        plain = plain.str.translate(str.maketrans(",.", ".,"))
    arrow, numbers = extras.load("pyarrow"), None
    with contextlib.suppress(arrow.ArrowInvalid):
        is_boolean = plain.dropna().str.lower().isin(["true", "false"]).all()
        for kind in ["bool"] if is_boolean else ["float64", "int64"]:  # the last that fits
            numbers = arrow.array(plain, arrow.string(), from_pandas=True).cast(kind).to_pandas()
    if numbers is None or numbers.isna().all():
        return None
    return numbers.astype(float) if numbers.hasnans else numbers


def refuse_doubtful(column: pd.Series) -> None:
    """Refuse text that would become a factor, though half its values may be numbers or dates."""
    column = column.astype(str).where(column.notna())
    values = [own for own in column.dropna().unique() if own.lower() not in _MISSING]
    if values and 2 * sum(not _LEVEL.fullmatch(value.strip()) for value in values) >= len(values):
        is_odd = column.isin(values) & extras.load("pandas").to_numeric(column, "coerce").isna()
        problem = f"Column {column.name!r} looks numeric, but has no plain number"
        remedy = (
            "Store a number as a number, with one decimal mark (see --decimal), and no unit, "
            "leading zero or thousands separator. From a date, derive a number. "
            f"If it is a factor, write C({column.name})."
        )
        bad = is_odd if is_odd.any() else column.isin(values)
        refuse_rows(bad, problem, remedy, column, column.index)


def refuse_alike(name: str, levels: Collection[object]) -> None:
    """Refuse levels that may be one level, written in two ways."""
    first: dict[str, str] = {}
    for level in (level for level in levels if isinstance(level, str)):
        if (other := first.setdefault(folded(level), level)) != level:
            raise ValueError(
                f"{name} has the levels {other!r} and {level!r}. If they are one, write them "
                "alike; if two, let them differ in more than case, spaces or zeros."
            )
