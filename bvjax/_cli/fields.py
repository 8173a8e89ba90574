"""From a file's text to numbers and levels, refusing what could be either."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from bvjax._host import extras
from bvjax._host.messages import refuse_rows

# How programs write a missing number. In a column of text, NA may be North America.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-", "?"}
_LOOKS_NUMERIC = re.compile(
    r"[-+−(]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s*[$€£¥%]?\)?"
)
_LOOKS_LIKE_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?")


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


def typed(text: Any, decimal: str) -> Any:
    columns = [_typed(column.cat.remove_unused_categories(), decimal) for _, column in text.items()]
    return extras.load("pandas").concat(columns, axis=1).set_axis(text.columns, axis=1)


def as_labels(name: str, text: Any, numbers: Any) -> Any:
    """Codes keep their text where numbers would lose some of it."""
    text = text.astype(str).str.strip().where(numbers.notna())
    if (spellings := text.groupby(numbers).unique()).map(len).max() > 1:
        alike = next(own for own in spellings if len(own) > 1)
        raise ValueError(
            f"Column {name!r} has {alike[0]!r} and {alike[1]!r}, which are one number. If they are "
            "one level, write them alike; if two, put a letter before each code."
        )
    return (
        text.astype("category") if any(re.match(r"0\d", own[0]) for own in spellings) else numbers
    )


def refuse_numbers_as_text(frame: Any, names: Iterable[str]) -> None:
    """Refuse the columns of a CSV file that would become factors by a slip of formatting."""
    if frame.index.name != "line":
        return
    for name in names:
        if list(frame.columns).count(name) != 1 or frame[name].dtype != "category":
            continue
        column, fix = frame[name], f"If it is a factor, write C({name})."
        values = column.dropna().unique().tolist()
        if values and all(map(_LOOKS_LIKE_DATE.fullmatch, values)):
            raise ValueError(f"Column {name!r} holds dates. Derive a number from it. {fix}")
        present = [value for value in values if value.lower() not in _MISSING]
        numeric = column.isin(list(filter(_LOOKS_NUMERIC.fullmatch, values))).sum()
        if numeric and 2 * numeric >= column.isin(present).sum():
            odd = [value for value in present if not _is_number(value)] or present
            problem = f"Column {name!r} looks numeric, but has no plain number"
            remedy = "Use one decimal mark (see --decimal), and no units or thousands separators."
            refuse_rows(column.isin(odd), problem, f"{remedy} {fix}", column, frame.index)


def _typed(column: Any, decimal: str) -> Any:
    """A column of numbers if all its values are numbers or missing, else of categories."""
    pandas, codes = extras.load("pandas"), column.cat.codes.to_numpy()
    values = column.cat.categories.astype(str).str.strip().str.normalize("NFC")
    missing = values.str.lower().isin(_MISSING)
    plain = values.where(~missing, "nan").tolist()
    if decimal == ",":  # then a point separates thousands, or the file contradicts itself
        plain = [value.translate(str.maketrans(",.", ".,")) for value in plain]
    if not missing.all() and all(map(_is_number, plain)):
        return pandas.Series(np.array(plain, float)[codes], column.index)
    recoded, levels = pandas.factorize(values.where(values != ""), sort=True)
    return pandas.Series(pandas.Categorical.from_codes(recoded[codes], levels), column.index)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text  # Python reads the age band 18_25 as 1825
