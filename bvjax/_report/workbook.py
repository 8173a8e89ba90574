"""Rating tables as a workbook, in which users' text stays text."""

import math
import numbers
import re
from pathlib import Path

from bvjax._core.rating import Rating
from bvjax._host import drafts, extras
from bvjax._host.tables import printable

_LONGEST_TITLE = 31


def require_workbook(path: Path, name: str) -> None:
    drafts.require_writable(path, name, ".xlsx")
    extras.load("openpyxl")


def write_workbook(path: Path, facts: dict[str, object], ratings: dict[str, Rating]) -> None:
    """A sheet for the base and other `facts`, and one for each table."""
    book = extras.load("openpyxl").Workbook()
    book.remove(book.active)
    sheets: list[tuple[str, list]] = [("Base", list(facts.items()))]
    for name, rating in ratings.items():
        frame = rating.to_frame()
        keys = frame.index.tolist() if len(rating.columns) > 1 else [(own,) for own in frame.index]
        rows = [
            (*key, *figures) for key, figures in zip(keys, frame.to_numpy().tolist(), strict=True)
        ]
        sheets.append((name, [(*rating.columns, *frame.columns), *rows]))
    for name, rows in sheets:
        # Room is left for the number that openpyxl adds to a title that is taken.
        sheet = book.create_sheet(
            re.sub(r"[\\/*?:\[\]']", "_", printable(name))[: _LONGEST_TITLE - 3]
        )
        for row, values in enumerate(rows, 1):
            for column, value in enumerate(values, 1):
                cell = sheet.cell(row, column, _as_cell(value))
                if isinstance(cell.value, str):
                    cell.data_type = "s"
                    cell.quotePrefix = True  # never a formula, even once edited
    with drafts.replacing(path) as file:
        book.save(file)


def _as_cell(value: object) -> object:
    """A spreadsheet keeps 15 digits, so a longer code is text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    is_short = isinstance(value, numbers.Integral) and abs(int(value)) < 10**15
    return value if is_short else printable(str(value))
