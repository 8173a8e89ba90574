"""Reading CSV, Excel and Parquet files into frames."""

import csv
import dataclasses
import io
import itertools
import unicodedata
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from bvjax._cli import fields
from bvjax._cli.totals import refuse_totals
from bvjax._cli.where import chosen
from bvjax._host import extras
from bvjax._host.messages import listing, suggestion

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 30
_KINDS = dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "a workbook")
_KINDS |= dict.fromkeys([".parquet", ".pq"], "Parquet")
_OPTIONS = {"encoding": ["CSV"], "sheet": ["a workbook"], "decimal": ["CSV", "a workbook"]}


@dataclasses.dataclass(frozen=True)
class File:
    """`wanted` are the columns that the model uses, by which the header is found."""

    path: Path
    wanted: Collection[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None

    def read(
        self,
        where: str | None = None,
        labels: Collection[str] = (),
        bare: Collection[str] = (),
        summed: Collection[str] = (),
    ) -> Any:
        """The rows for which `where` holds, indexed by their place. The rest are column names."""
        if not self.path.is_file():
            raise ValueError(f"There is no file {str(self.path)!r}. Check the path.")
        kind = _KINDS.get(self.path.suffix.lower(), "CSV")
        for option, kinds in _OPTIONS.items():
            if getattr(self, option) is not None and kind not in kinds:
                raise ValueError(f"{self.path.name} is read as {kind}, which takes no --{option}.")
        readers = {"CSV": self._csv, "a workbook": self._sheet, "Parquet": self._parquet}
        rows, separator = self._explaining(kind, readers[kind])
        is_text = kind != "Parquet"
        decimal = is_text and (self.decimal or fields.decimal_mark(rows, self.wanted, separator))
        if where is not None:  # before the final types: it may leave out the text among numbers
            whole = fields.typed(rows, decimal) if decimal else rows
            refuse_totals(whole, summed, is_kept := chosen(whole, where).to_numpy())
            rows = rows[is_kept]
        rows = fields.typed(rows, decimal, labels, bare) if decimal else rows
        refuse_totals(rows, summed)
        return rows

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
        frame = frame.reset_index(drop=set(frame.index.names) <= {None, *frame.columns})
        texts = frame.filter(self.wanted).select_dtypes(["object", "string", "category"])
        return frame.assign(**{name: own.mask(own == "") for name, own in texts.items()}), None

    def _csv(self) -> Any:
        pandas = extras.load("pandas")
        with (
            pandas.io.common.get_handle(self.path, "rb", compression="infer", is_text=False) as raw,
            io.TextIOWrapper(raw.handle, self.encoding or "utf-8-sig") as file,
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
