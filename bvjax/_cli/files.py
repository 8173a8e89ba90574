"""Reading CSV, Excel and Parquet files into frames."""

import csv
import dataclasses
import functools
import io
import itertools
import unicodedata
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bvjax._cli import fields
from bvjax._cli.fields import Use
from bvjax._cli.summaries import refuse_summaries
from bvjax._cli.where import Where
from bvjax._host import extras
from bvjax._host.messages import listing, suggestion

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ",;\t|"
_TOP = 31  # the lines among which the header is sought
_KINDS = dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "a workbook")
_KINDS |= dict.fromkeys([".parquet", ".pq"], "Parquet")
_OPTIONS = {"encoding": ["CSV"], "sheet": ["a workbook"], "decimal": ["CSV", "a workbook"]}


@dataclasses.dataclass(frozen=True)
class File:
    """`uses` has the columns that the model reads, by which the header is found."""

    path: Path
    uses: Mapping[str, Use]
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None

    def read(
        self, where: str | None = None, test: str | None = None
    ) -> tuple[pd.DataFrame, np.ndarray | None]:
        """The rows for which `where` holds, indexed by their place; and flags for `test`.

        Unused columns stay text.
        """
        rows, decimal = self._open()

        def typed_for(condition: Where) -> pd.DataFrame:
            return _typed(rows, decimal, self._uses_in(condition, rows, decimal))

        if where is not None:  # before the final types: it may leave out the text among numbers
            whole = typed_for(condition := Where(where, "--where"))
            refuse_summaries(whole, self.uses, is_kept := condition.holds(whole))
            rows = rows[is_kept]
        is_held = None if test is None else (held := Where(test, "--test")).holds(typed_for(held))
        refuse_summaries(rows := _typed(rows, decimal, self.uses), self.uses)
        return rows, is_held

    def _uses_in(self, where: Where, rows: pd.DataFrame, decimal: str | None) -> dict[str, Use]:
        """Numbers, but for codes that are quoted or that would equal each other, as 1 and 01."""
        uses = dict.fromkeys(rows.columns, Use.NUMBER) | dict.fromkeys(where.quoted, Use.LABEL)
        for name, text in rows.loc[:, rows.columns.isin(where.matched)].items() if decimal else ():
            use = min(self.uses.get(name, Use.TERM), Use.TERM)
            codes, numbers = (fields.typed(text, str(decimal), own) for own in (use, Use.NUMBER))
            if codes[numbers.notna()].nunique() > numbers.nunique():
                uses[name] = Use.LABEL
        return uses

    def _open(self) -> tuple[pd.DataFrame, str | None]:
        """The file's columns, and their decimal mark if they are still text."""
        if not self.path.is_file():
            raise ValueError(f"There is no file {str(self.path)!r}. Check the path.")
        kind, name = _KINDS.get(self.path.suffix.lower(), "CSV"), self.path.name
        for option, kinds in _OPTIONS.items():
            if getattr(self, option) is not None and kind not in kinds:
                raise ValueError(f"{name} is read as {kind}, which takes no --{option}.")
        try:
            return {"CSV": self._csv, "a workbook": self._sheet, "Parquet": self._parquet}[kind]()
        except UnicodeError:
            raise ValueError(
                f"{name} is not {self.encoding or 'UTF-8'} text. Save it as CSV UTF-8, "
                "or name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None
        except ImportError, MemoryError:
            raise
        except Exception as error:  # each reader has errors of its own
            raise ValueError(f"Cannot read {name} as {kind}: {str(error).strip()}") from None

    def _parquet(self) -> tuple[pd.DataFrame, None]:
        extras.load("pyarrow")
        frame = extras.load("pandas").read_parquet(self.path)
        frame = frame.reset_index(drop=set(frame.index.names) <= {None, *frame.columns})
        texts = frame.filter(self.uses).select_dtypes(["object", "string", "category"])
        return frame.assign(**{name: own.mask(own == "") for name, own in texts.items()}), None

    def _csv(self) -> tuple[pd.DataFrame, str]:
        pandas = extras.load("pandas")
        with (
            pandas.io.common.get_handle(self.path, "rb", compression="infer", is_text=False) as raw,
            io.TextIOWrapper(raw.handle, self.encoding or "utf-8-sig") as file,
            warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning),
        ):
            lines = list(itertools.islice(file, _TOP))
            split = functools.partial(csv.reader, lines, skipinitialspace=True)
            tops = {sep: list(split(delimiter=sep)) for sep in _SEPARATORS}
            separator = max(tops, key=lambda sep: self._best_likeness(tops[sep]))
            place = self._header(tops[separator])
            file.seek(0)
            layout = {"skiprows": place, "index_col": False, "skip_blank_lines": False}
            # Everything is read as text: pandas would take the region NA for a missing value.
            text = pandas.read_csv(
                file, sep=separator, dtype=object, na_filter=False, skipinitialspace=True, **layout
            )
        _refuse_swallowed(text := _labelled(text, tops[separator], place), separator)
        return text, self._decimal_mark(text, separator)

    def _sheet(self) -> tuple[pd.DataFrame, str]:
        extras.load("python_calamine")
        options = {"header": None, "dtype": str, "na_filter": False, "engine": "calamine"}
        sheets = extras.load("pandas").read_excel(self.path, sheet_name=None, **options)
        if self.sheet is not None and self.sheet not in sheets:
            raise ValueError(f"it has no sheet {self.sheet!r}. {suggestion(self.sheet, sheets)}")
        names = sheets if self.sheet is None else [self.sheet]
        tops = {name: sheets[name][:_TOP].to_numpy().tolist() for name in names}
        found = {name: self._best_likeness(tops[name])[:1] for name in names}
        best = [name for name in names if found[name] == max(found.values())]
        if len(best) > 1:
            raise ValueError(f"the data could be in {listing(best)}. Choose with --sheet.")
        place = self._header(top := tops[best[0]])
        text = _labelled(sheets[best[0]][place + 1 :].fillna(""), top, place)
        return text, self._decimal_mark(text, ",")

    def _decimal_mark(self, text: pd.DataFrame, separator: str) -> str:
        """The other mark in a number is then an error, and never read as parting thousands."""
        numeric = [name for name, use in self.uses.items() if use >= Use.NUMBER]
        used = text.loc[:, text.columns.isin(numeric)]
        if mark := self.decimal or fields.plain_decimal_mark(used):
            return mark
        # Other columns, as of months like 01.2020, may make 1.200 ambiguous but never decide it.
        usual, shown = "," if separator == ";" else ".", fields.plain_decimal_mark(text)
        if shown is None or any(shown in value for value in fields.distinct(used)):
            return usual
        return shown if separator != "," else usual

    def _likeness(self, row: list[str]) -> tuple[int, int]:
        """How much a row looks like the header: its used names, and then its width."""
        return len(set(names := _names(row)) & set(self.uses)), sum(map(bool, names))

    def _best_likeness(self, rows: list[list[str]]) -> tuple[int, ...]:
        return max(map(self._likeness, rows), default=())

    def _header(self, rows: list[list[str]]) -> int:
        """Its place. What stands above it must be too narrow to be data."""
        if not any(map(any, rows)):
            raise ValueError("it is empty.")
        place = rows.index(max(rows, key=self._likeness))
        width = self._likeness(rows[place])[1]
        for number, row in enumerate(rows[:place], 1):
            if self._likeness(row)[1] > max(width // 2, width > 1):
                raise ValueError(
                    f"the header seems to be line {place + 1}, but line {number} is too full for a "
                    "title. Remove what stands above the header."
                )
        return place


def _names(row: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", str(name)).strip().lstrip("\ufeff") for name in row]


def _labelled(text: pd.DataFrame, top: list[list[str]], place: int) -> pd.DataFrame:
    """The rows below the header that are not blank, indexed by line."""
    text = text.astype(str).astype("category").set_axis(_names(top[place]), axis=1)
    text.index = extras.load("pandas").RangeIndex(place + 2, place + 2 + len(text), name="line")
    filled = [(own.cat.categories.str.strip() != "")[own.cat.codes] for _, own in text.items()]
    return text[np.any(filled, axis=0)]


def _typed(rows: pd.DataFrame, decimal: str | None, uses: Mapping[str, Use]) -> pd.DataFrame:
    if decimal is None:
        return rows
    columns = [
        fields.typed(own, decimal, uses[name]) if name in uses else own
        for name, own in rows.items()
    ]
    return extras.load("pandas").concat(columns, axis=1).set_axis(rows.columns, axis=1)


def _refuse_swallowed(text: pd.DataFrame, separator: str) -> None:
    """A quote that is not closed on its own line takes whole rows into one field."""
    for _, column in text.items():
        broken = column.cat.categories[column.cat.categories.str.contains("\n", regex=False)]
        if rows := [value for value in broken if value.count(separator) >= text.shape[1] - 1]:
            line = column.isin(rows).idxmax()
            raise ValueError(
                f"a quote in line {line} runs on over later rows. Close it, or remove it."
            )
