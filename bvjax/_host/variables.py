"""What a formula's terms multiply together: a factor, or one or more columns of numbers."""

import dataclasses
import hashlib
import itertools
import pickle

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import C
from formulaic.utils.cast import as_columns

from bvjax._host import columns
from bvjax._host.expressions import Columns, Expression, Value
from bvjax._host.messages import refuse_rows
from bvjax._host.programs import Program
from bvjax._host.transforms import MOST_COLUMNS, Marked


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An expression with the `levels` that it had in training, if it is a factor."""

    expression: Expression
    levels: pd.Index | None
    state: bytes  # equal for variables that give every row the same value

    @classmethod
    def learn(cls, program: Program, inputs: Columns, index: pd.Index) -> tuple[Variable, Value]:
        """The variable, and its expression's value in these training rows."""
        expression, value = Expression.learn(program, inputs, len(index))
        levels, found = None, _parsed(program.source, value, index)
        if isinstance(found, Marked):
            given = found.levels
            levels = (
                found.values.categories
                if given is None
                else pd.Index(list(itertools.islice(given, 10 * MOST_COLUMNS)), object)
            )
            _refuse_unusable(program.source, levels)
        learned = expression.summaries, expression.states
        state = hashlib.sha256(pickle.dumps(learned if expression.is_rowwise else _cells(found)))
        state.update(repr(None if levels is None else levels.tolist()).encode())
        return cls(expression, levels, state.digest()), found

    @property
    def name(self) -> str:
        return self.expression.program.source

    def evaluate(self, inputs: Columns, index: pd.Index) -> Value:
        if not self.expression.is_rowwise:
            raise ValueError(
                f"{self.name!r} uses other rows, as a rank or a running sum does, and would mean "
                "something else in a new frame. Make the column first."
            )
        found = _parsed(self.name, self.expression(inputs), index)
        if isinstance(found, Marked) != (self.levels is not None):
            raise ValueError(f"{self.name!r} held another type in the training data. Convert it.")
        return found

    def faults(self, value: Value) -> np.ndarray:
        """The rows that have no level, or no finite number."""
        if self.levels is not None:
            return columns.codes_among(self.levels, value.values) < 0
        return ~np.all([np.isfinite(own) for own in _cells(value)], axis=0)

    def refuse_faults(self, value: Value, index: pd.Index) -> None:
        if not (bad := self.faults(value)).any():
            return
        if self.levels is None:
            remedy = "Correct or remove those rows."
            if "bs(" in self.name:
                remedy += " To go beyond a spline's range, give bs() extrapolation='clip'."
            refuse_rows(bad, f"{self.name!r} is not finite", remedy, _cells(value)[0], index)
        remedy = "Give every row a level, or remove those rows."
        refuse_rows(value.values.isna(), f"{self.name!r} has no value", remedy, None, index)
        problem = f"{self.name!r} has a level that the training data, or its `levels`, lacked"
        refuse_rows(bad, problem, "Map it to a known level, or refit with it.", value.values, index)

    def width(self, value: Value) -> int:
        return len(_cells(value) if self.levels is None else self.levels)

    def for_formulaic(self, value: Value) -> Value:
        if self.levels is None:
            return value
        codes = columns.codes_among(self.levels, value.values).clip(0)  # `faults` has the rest
        coded = pd.Categorical.from_codes(codes, self.levels)
        return C(coded, value.contrasts, spans_intercept=value.spans_intercept)


def _parsed(name: str, value: Value, index: pd.Index) -> Value:
    """A `Marked` categorical; or floats or booleans, as one array or a dict of them."""
    if isinstance(value, Marked):
        if np.isscalar(value.contrasts):
            raise ValueError(f"For a base level in {name}, write contr.treatment(that level).")
        return value._replace(values=columns.as_factor(_column(name, value.values, index)))
    if isinstance(parts := as_columns(value), dict):
        numbers = {key: _numbers(_column(name, own, index)) for key, own in parts.items()}
        return FactorValues(numbers, metadata=getattr(value, "__formulaic_metadata__", None))
    column = _column(name, value, index)
    if columns.kind_of(column) == "numbers" and column.dtype != "category":
        return _numbers(column)
    return Marked(columns.as_factor(column))


def _column(name: str, value: Value, index: pd.Index) -> pd.Series:
    if np.shape(value) != (len(index),):
        raise ValueError(f"{name!r} must give one value for each row. Make the column first.")
    is_pandas = isinstance(value, pd.Series | pd.Categorical)
    column = pd.Series(getattr(value, "array", value) if is_pandas else np.asarray(value))
    return column.set_axis(index).rename(name)


def _numbers(column: pd.Series) -> np.ndarray:
    """Integers become floats only now, so that a product of columns cannot overflow."""
    column = columns.normalize(column)
    return column.to_numpy(bool if column.dtype == bool else float)


def _cells(value: Value) -> list[Value]:
    if isinstance(value, Marked):
        return [value.values.codes]
    return list(value.values()) if isinstance(value, dict) else [value]


def _refuse_unusable(name: str, levels: pd.Index) -> None:
    if not levels.is_unique:
        raise ValueError(f"The `levels` of {name!r} repeat one. Name each once.")
    for level in levels[:MOST_COLUMNS]:
        if str(level).startswith("__"):
            raise ValueError(
                f"{name!r} has the level {level!r}, but formulaic makes no column for a name that "
                "starts with two underscores. Rename it."
            )
