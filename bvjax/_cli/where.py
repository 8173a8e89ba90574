"""The rows that `--where` or `--test` chooses."""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bvjax._host import extras

if TYPE_CHECKING:
    import pandas as pd

_DAY_FIRST = re.compile(r"\d\d?([-/. ]\w|[A-Za-z]{3}\d)")


class _Comparison(NamedTuple):
    column: str
    kinds: frozenset[str]  # of the constants in it: "text" or "numbers"
    is_ordered: bool
    has_date: bool


class Where:
    """A pandas expression, with the columns that it takes for text and those that it matches."""

    def __init__(self, source: str, option: str) -> None:
        self.option = option
        self.source, self._comparisons = source, list(_comparisons(source))
        self.quoted = [own.column for own in self._comparisons if "text" in own.kinds]
        self.matched = [own.column for own in self._comparisons if not own.is_ordered]

    def holds(self, frame: pd.DataFrame) -> np.ndarray:
        self._refuse_unlike(frame)
        try:
            kept = frame.eval(self.source, engine="python", local_dict={}, global_dict={})
        except Exception as error:  # the expression is the user's own Python
            hint = ". A name with spaces goes between backticks." * isinstance(error, SyntaxError)
            raise ValueError(
                f"Cannot evaluate {self.option} {self.source!r}: {error}{hint}"
            ) from None
        if getattr(kept, "dtype", None) not in (bool, "boolean"):
            raise ValueError(
                f"{self.option} {self.source!r} must be a condition, as in 'Exposure > 0'."
            )
        if not kept.any():
            raise ValueError(f"{self.option} {self.source!r} holds in no row. Loosen it.")
        return kept.fillna(False).to_numpy(bool)

    def _refuse_unlike(self, frame: pd.DataFrame) -> None:
        """Text never equals a number, so `Year != 2020` would keep every row of text."""
        for name, kinds, is_ordered, has_date in self._comparisons:
            if list(frame.columns).count(name) != 1:
                continue
            if (held := extras.load(".columns").kind_of(frame[name])) != "dates" and kinds - {held}:
                how = "with" if held == "text" else "without"
                raise ValueError(
                    f"Column {name!r} holds {held}. "
                    f"In {self.option}, write its values {how} quotes."
                )
            if held == "text" and is_ordered and has_date:
                raise ValueError(f"Column {name!r} is compared as text. Save dates as 2020-01-31.")


def _comparisons(source: str) -> Iterator[_Comparison]:
    backticked = {f"_{i}_": name for i, name in enumerate(re.findall(r"`([^`]*)`", source))}
    names = iter(backticked)
    plain = re.sub(r"`[^`]*`", lambda _: next(names), source)
    try:  # in pandas, & and | bind as loosely as `and`
        nodes = ast.walk(ast.parse(re.sub("[&|]", " and ", plain).strip()))
    except SyntaxError:
        return
    for node in nodes:
        kinds, is_ordered = extras.load(".programs").compared_constants(node), False
        match node:
            case ast.Compare(left, [operator, *_], others):
                sides = [left, *others]
                is_ordered = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            case ast.Call(ast.Attribute(column, "isin")):
                sides = [column]
            case ast.Attribute(column, "str"):
                sides, kinds = [column], frozenset(["text"])
            case _:
                continue
        texts = [str(side.value) for side in sides if isinstance(side, ast.Constant)]
        has_date = any(map(_DAY_FIRST.match, texts))
        for name in (side.id for side in sides if isinstance(side, ast.Name)):
            yield _Comparison(backticked.get(name, name), kinds, is_ordered, has_date)
