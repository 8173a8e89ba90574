"""Refusing rows of totals or averages, each of which would count as one more policy."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from bvjax._cli.averages import UsedNumbers, averages
from bvjax._cli.fields import Use
from bvjax._cli.totals import subtotals, totals_anywhere, unit_of
from bvjax._host import extras
from bvjax._host.messages import refuse_rows

if TYPE_CHECKING:
    import pandas as pd

_MOST_CHANCE = 2e-5  # of a match being a coincidence
_REMEDY = "Remove such rows, or leave them out with --where. If it is data, move it."


def refuse_summaries(
    frame: pd.DataFrame, uses: Mapping[str, Use], is_kept: np.ndarray | bool = True
) -> None:
    """Raise if a row that is kept adds up others in an amount, or averages them in every number."""
    if len(frame) < 2:
        return
    numbers, is_amount, is_labelled = [], [], np.zeros(len(frame), bool)
    for name, column in frame.items():
        bad, use = np.zeros(len(frame), bool), uses.get(name, Use.LABEL)
        kind = extras.load(".columns").kind_of(column)
        if use >= Use.NUMBER and kind == "numbers":
            numbers.append(column.to_numpy(float, na_value=np.nan))
            is_amount.append(use is Use.AMOUNT)
            if use is Use.AMOUNT:
                bad = _totals(np.nan_to_num(numbers[-1], posinf=0, neginf=0))
        elif kind == "text":
            is_labelled |= _has_word(column, r"(?i)\b(?:average|avg|mean)s?\b")
            if re.search(r"(?i)totals?\b", str(last := column.iloc[-1])):
                bad[-1] = (column == last).sum() == 1
        problem = f"Column {name!r} seems to hold a total of other rows"
        refuse_rows(bad & is_kept, problem, _REMEDY, column, frame.index)
    if numbers:
        bad = _averages(np.array(numbers), np.array(is_amount), is_labelled)
        refuse_rows(bad & is_kept, "The file seems to hold averages", _REMEDY, None, frame.index)


def _has_word(column: pd.Series, pattern: str) -> np.ndarray:
    codes, values = column.factorize()
    return np.append(values.astype(str).str.contains(pattern), False)[codes]


def _totals(values: np.ndarray) -> np.ndarray:
    unit = unit_of(values)
    found = _from_either_end(lambda rows: subtotals(values[rows], unit, _MOST_CHANCE), len(values))
    found[totals_anywhere(values, unit, _MOST_CHANCE)] = True
    return found


def _averages(numbers: np.ndarray, is_amount: np.ndarray, is_labelled: np.ndarray) -> np.ndarray:
    found = np.isfinite(numbers).all(axis=0)  # a row with a gap is refused later, if it is kept
    if not found.any():
        return found
    table = UsedNumbers.of(numbers[:, found], is_amount, is_labelled[found])
    found[found] = _from_either_end(
        lambda rows: averages(table.rows(rows), _MOST_CHANCE), int(found.sum())
    )
    return found


def _from_either_end(find: Callable[[slice], list[int]], length: int) -> np.ndarray:
    """Summaries stand below or above their rows, with perhaps a grand one at the other end."""
    found = np.zeros(length, bool)
    for rows in np.s_[:, ::-1, 1:, -2::-1]:  # down and up, and each without its first row
        found[rows][find(rows)] = True
    return found
