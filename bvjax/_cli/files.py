"""Reading CSV, Excel and Parquet files into frames."""

import csv
import dataclasses
import itertools
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bvjax._cli import fields
from bvjax._cli.where import chosen
from bvjax._host import extras
from bvjax._host.messages import listing, suggestion

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 30
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TOTAL = r"(?i)\s*(grand )?(totals?|sum|summe|gesamt|totaal|totale)\b.*"


@dataclasses.dataclass(frozen=True)
class File:
    """`wanted` are the columns that the model uses, by which the header is found."""

    path: Path
    wanted: Collection[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None

    def read(self, where: str | None = None, labels: Iterable[str] = ()) -> Any:
        """The rows for which `where` holds, indexed by their place. `labels` are never numbers."""
        if not self.path.is_file():
            raise ValueError(f"There is no file {str(self.path)!r}. Check the path.")
        if self.path.suffix.lower() in (".parquet", ".pq"):
            frame = self._explaining("Parquet", self._parquet)
            return frame if where is None else frame[chosen(frame, where)]
        is_workbook = self.path.suffix.lower() in _WORKBOOKS
        text, separator = self._explaining(
            *("a workbook", self._sheet) if is_workbook else ("CSV", self._csv)
        )
        decimal = self.decimal or fields.decimal_mark(text, self.wanted, separator)
        # Typed again after the choice, which may have left out the text among a column's numbers.
        text = text if where is None else text[chosen(fields.typed(text, decimal), where)]
        _refuse_total(text)
        frame = fields.typed(text, decimal)
        for name in labels:
            if list(frame.columns).count(name) == 1 and frame[name].dtype == float:
                frame[name] = fields.as_labels(name, text[name], frame[name])
        return frame

    def _explaining(self, kind: str, reader: Any) -> Any:
        try:
            return reader()
        except UnicodeError:
            raise ValueError(
                f"{self.path.name} is not {self.encoding or 'UTF-8'} text. Save it as CSV UTF-8, "
                "or name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # each reader has errors of its own
            raise ValueError(
                f"Cannot read {self.path.name} as {kind}: {str(error).strip()}"
            ) from None

    def _parquet(self) -> Any:
        extras.load("pyarrow")
        frame = extras.load("pandas").read_parquet(self.path)
        return frame.reset_index(drop=frame.index.names == [None])

    def _csv(self) -> Any:
        pandas = extras.load("pandas")
        with (
            self.path.open(encoding=self.encoding or "utf-8-sig") as file,
            warnings.catch_warnings(),
        ):
            lines = list(itertools.islice(file, _MOST_TITLE_LINES + 1))
            starts = {
                sep: list(csv.reader(lines, delimiter=sep, skipinitialspace=True))
                for sep in _SEPARATORS
            }
            separator = max(
                starts, key=lambda sep: max(map(self._likeness, starts[sep]), default=())
            )
            place, names = self._header(starts[separator])
            file.seek(0)
            warnings.simplefilter("error", pandas.errors.ParserWarning)  # of fields that it drops
            # Everything is read as text: pandas would take the region NA for a missing value.
            text = pandas.read_csv(
                file,
                sep=separator,
                skiprows=place,
                dtype=str,
                na_filter=False,
                index_col=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        _refuse_swallowed(text := _labelled(text, names, place), separator)
        return text, separator

    def _sheet(self) -> Any:
        extras.load("python_calamine")
        options = {"header": None, "dtype": str, "na_filter": False, "engine": "calamine"}
        sheets = extras.load("pandas").read_excel(self.path, sheet_name=None, **options)
        if self.sheet is not None and self.sheet not in sheets:
            raise ValueError(f"it has no sheet {self.sheet!r}. {suggestion(self.sheet, sheets)}")
        starts = {
            name: own[: _MOST_TITLE_LINES + 1].to_numpy().tolist()
            for name, own in sheets.items()
            if self.sheet in (None, name)
        }
        found = {
            name: max(map(self._likeness, own), default=(-1,))[0] for name, own in starts.items()
        }
        name, *others = (name for name in found if found[name] == max(found.values()))
        if others:
            raise ValueError(
                f"the data could be in {listing([name, *others])}. Choose with --sheet."
            )
        place, names = self._header(starts[name])
        return _labelled(sheets[name][place + 1 :].fillna(""), names, place), None

    def _likeness(self, row: list[str]) -> tuple[int, int]:
        """How much a row looks like the header."""
        return len(set(names := _names(row)) & set(self.wanted)), sum(map(bool, names))

    def _header(self, rows: list[list[str]]) -> tuple[int, list[str]]:
        """Its place and its names. What stands above it must be too narrow to be data."""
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
        return place, _names(rows[place])


def _names(row: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", str(name)).strip() for name in row]


def _labelled(text: Any, names: list[str], place: int) -> Any:
    """The rows below the header that are not blank, indexed by line."""
    text = text.astype("category").set_axis(names, axis=1)
    text.index = extras.load("pandas").RangeIndex(place + 2, place + 2 + len(text), name="line")
    filled = [(own.cat.categories.str.strip() != "")[own.cat.codes] for _, own in text.items()]
    return text[np.any(filled, axis=0)]


def _refuse_swallowed(text: Any, separator: str) -> None:
    """A quote that is not closed on its own line takes whole rows into one field."""
    for _, column in text.items():
        broken = column.cat.categories[column.cat.categories.str.contains("\n", regex=False)]
        if rows := [value for value in broken if value.count(separator) >= text.shape[1] - 1]:
            line = column.isin(rows).idxmax()
            raise ValueError(
                f"a quote in line {line} runs on over later rows. Close it, or remove it."
            )


def _refuse_total(text: Any) -> None:
    """A spreadsheet's last row of totals would count as one enormous policy."""
    for _, column in text.items() if len(text) > 1 else ():
        if re.fullmatch(_TOTAL, last := column.iloc[-1]) and (column == last).sum() == 1:
            raise ValueError(
                f"Line {text.index[-1]} says {last!r}, so it seems to hold totals. Remove it, or "
                "leave it out with --where. If it is data, move it up."
            )
