"""Reading CSV and Parquet files into frames."""

import functools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bvjax._host import extras
from bvjax._host.messages import refuse_rows

_SEPARATORS = ",;\t|"
# How programs write a missing number. In a column of text, NA may be North America.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-", "?"}
_LOOKS_NUMERIC = re.compile(
    r"[-+−(]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s*[$€£¥%]?\)?"
)
_LOOKS_LIKE_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?")


def read(path: Path, where: str | None, labels: Iterable[str] = ()) -> Any:
    """The file's rows for which `where` holds, indexed by their place in the file.

    The columns that are only `labels` keep their text where numbers would lose some of it.
    """
    if not path.exists():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    try:
        frame, decimal = (_read_parquet(path), None) if is_parquet else _read_csv(path)
    except UnicodeError:
        raise ValueError(
            f"{path.name} is not UTF-8 text. Save it as CSV UTF-8 or Parquet."
        ) from None
    except (ValueError, Warning) as error:
        kind = "Parquet" if is_parquet else "CSV with a header on its first line"
        raise ValueError(f"Cannot read {path.name} as {kind}: {str(error).strip()}") from None

    def typed(rows: Any) -> Any:
        return rows if decimal is None else _typed_frame(rows, decimal)

    # Typed again after the choice, which may have left out the text among a column's numbers.
    chosen = frame if where is None else frame[_chosen(typed(frame), where)]
    result = typed(chosen)
    for name in labels if decimal else ():
        if list(result.columns).count(name) == 1 and result[name].dtype == float:
            text = chosen[name].astype(str).str.strip().where(result[name].notna())
            result[name] = _as_labels(name, text, result[name])
    return result


def _as_labels(name: str, text: Any, numbers: Any) -> Any:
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
        if column.isin(list(filter(_LOOKS_NUMERIC.fullmatch, values))).mean() >= 0.5:
            present = [value for value in values if value.lower() not in _MISSING]
            odd = [value for value in present if not _is_number(value)] or present
            problem = f"Column {name!r} looks numeric, but has no plain number"
            remedy = f"Use one decimal mark, and no units or thousands separators. {fix}"
            refuse_rows(column.isin(odd), problem, remedy, column, frame.index)


def _read_parquet(path: Path) -> Any:
    extras.load("pyarrow")
    frame = extras.load("pandas").read_parquet(path)
    return frame.reset_index(drop=frame.index.names == [None])


def _read_csv(path: Path) -> tuple[Any, str]:
    """The fields as text, and the file's decimal mark."""
    pandas = extras.load("pandas")
    # Everything is read as text: pandas would take the region NA for a missing value.
    load = functools.partial(
        pandas.read_csv, path, na_filter=False, index_col=False, skip_blank_lines=False
    )
    headers = {sep: load(sep=sep, header=None, nrows=1, dtype=str).iloc[0] for sep in _SEPARATORS}
    separator = max(headers, key=lambda sep: len(headers[sep]))
    names = headers[separator].str.strip().str.normalize("NFC").tolist()
    if sum(map(bool, names)) == 1 < len(names):
        raise ValueError(f"the first line holds only {''.join(names)!r}. Remove any title.")
    with warnings.catch_warnings():
        warnings.simplefilter("error", pandas.errors.ParserWarning)  # of fields that it drops
        text = load(sep=separator, dtype=str, skipinitialspace=True).astype("category")
    text.index = pandas.RangeIndex(2, len(text) + 2, name="line")
    text = text[(text != "").any(axis=1)]
    fields = (text[key].cat.categories.astype(str).str.strip() for key in text)
    has_commas = separator == ";" and any(f.str.fullmatch(r"-?\d+,\d+").any() for f in fields)
    return text.set_axis(names, axis=1), "," if has_commas else "."


def _typed_frame(text: Any, decimal: str) -> Any:
    columns = [_typed(column.cat.remove_unused_categories(), decimal) for _, column in text.items()]
    return extras.load("pandas").concat(columns, axis=1).set_axis(text.columns, axis=1)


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


def _chosen(frame: Any, where: str) -> Any:
    try:
        kept = frame.eval(where, engine="python", local_dict={}, global_dict={})
    except Exception as error:  # the expression is the user's own Python
        raise ValueError(f"Cannot evaluate --where {where!r}: {error}") from None
    if getattr(kept, "dtype", None) not in (bool, "boolean"):
        raise ValueError(f"--where {where!r} must be a condition, such as 'Exposure > 0'.")
    if not kept.any():
        raise ValueError(f"--where {where!r} holds in no row. Loosen it.")
    return kept
