"""Evaluating a formula's Python so that each row's value depends on that row alone.

A step that sums up the training rows, such as `x.mean()` or the knots of a spline, is kept and
never evaluated again. One that reads other rows in any other way, such as `x.rank()`, is found by
trying some rows apart from the rest.
"""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bvjax._host.columns import kind_of
from bvjax._host.programs import Program, Step
from bvjax._host.transforms import SCOPE, Marked

_ROWS_TO_TRY, _MOST_ROWS_ALONE = 64, 8

Columns = Mapping[str, pd.Series]

# What a step of an expression gives: a column, several, or a summary of any type.
type Value = Any


@dataclasses.dataclass(eq=False)
class Expression:
    """A program, with the `summaries` and transforms' `states` that its steps have learned."""

    program: Program
    summaries: dict[str, Value] = dataclasses.field(default_factory=dict)
    states: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    is_rowwise: bool = True

    @classmethod
    def learn(cls, program: Program, columns: Columns, rows: int) -> tuple[Expression, Value]:
        """The expression, and its value in these training rows."""
        self = cls(program)
        values = self._steps(columns)
        self.summaries = {
            name: values[name] for name in program.steps if _is_summary(values[name], rows)
        }
        self.is_rowwise = not program.steps or self._holds_apart(columns, rows, values)
        return self, values[program.result]

    def __call__(self, columns: Columns) -> Value:
        return self._steps(columns)[self.program.result]

    def _steps(self, columns: Columns) -> dict[str, Value]:
        """The values of the columns, and of the steps that the result needs."""
        values = {
            own: columns[name].reset_index(drop=True) for own, name in self.program.columns.items()
        } | self.summaries

        def value(name: str) -> Value:
            if name not in values:
                step, state = self.program.steps[name], self.states.setdefault(name, {})
                values[name] = _take(step, {own: value(own) for own in step.operands}, state)
            return values[name]

        try:
            with np.errstate(all="ignore"):
                value(self.program.result)
        except Exception as error:  # the expression is the user's own Python
            raise ValueError(f"Cannot evaluate {self.program.source!r}: {error}") from None
        return values

    def _holds_apart(self, columns: Columns, rows: int, whole: dict[str, Value]) -> bool:
        """Whether every step gives some rows, repeated, shuffled or alone, what it gave in all."""
        drawn = np.random.default_rng(0).integers(rows, size=_ROWS_TO_TRY)
        # A step that is 0 in nearly every row shows itself only at its extremes.
        parts = (own for name in reversed(self.program.steps) for own in _parts(whole[name]))
        numbers = (own for own in parts if _kind(own) in "biuf" and own.shape == (rows,))
        found = (end(np.asarray(own)) for own in numbers for end in (np.argmax, np.argmin))
        ends = np.unique(np.fromiter(itertools.islice(found, _MOST_ROWS_ALONE), int))

        def agrees(picks: np.ndarray) -> bool:
            apart = self._steps({name: own.iloc[picks] for name, own in columns.items()})
            return all(
                _is_close(np.asarray(getattr(among, "iloc", among)[picks]), np.asarray(alone))
                for name in apart.keys() - self.summaries.keys()
                for among, alone in zip(_parts(whole[name]), _parts(apart[name]), strict=True)
                if getattr(among, "shape", ())[:1] == (rows,)
            )

        try:
            return all(map(agrees, [np.r_[drawn, drawn[0], ends], *np.c_[[drawn[0], *ends]]]))
        except ValueError:
            return False


def _take(step: Step, operands: dict[str, Value], state: dict[str, Any]) -> Value:
    """A step's value. Integers and booleans give way to floats only where they cannot serve."""

    def evaluate(operands: dict[str, Value]) -> Value:
        return eval(step.code, SCOPE | operands | {"_state": state})

    for own in operands.values():
        kind = kind_of(own) if step.compares_with and isinstance(own, pd.Series) else "dates"
        if kind != "dates" and kind not in step.compares_with:
            raise ValueError(
                f"it compares {kind} with {min(step.compares_with)}. Check the quotes."
            )
    operands = {name: _as_written(own, step.code) for name, own in operands.items()}
    if step.counts:  # NumPy would take + for "or", and pandas - for "not"
        operands = {name: 1 * own if _kind(own) == "b" else own for name, own in operands.items()}
    floats = {name: own.astype(float) for name, own in operands.items() if _kind(own) in "biu"}
    try:
        exact = evaluate(operands)
    except (TypeError, ValueError, OverflowError) as error:
        with contextlib.suppress(Exception):  # as for a negative power
            return evaluate(operands | floats)
        raise error
    is_narrow = _kind(exact) in "iuf" and exact.dtype.itemsize < 8
    if floats and (is_narrow or _kind(exact) in "iu"):
        with contextlib.suppress(Exception):
            rough = evaluate(operands | floats)
            if _kind(exact) == "f" or np.nanmax(np.abs(rough)) >= 2.0**63:
                return rough
    return exact.astype(float if _kind(exact) == "f" else np.int64) if is_narrow else exact


def _as_written(value: Value, code: str) -> Value:
    """A column that was stored in float32 must still equal a fraction in `code`, such as 0.3."""
    if not isinstance(value, pd.Series) or _kind(value) != "f":
        return value
    constants = (own.value for own in ast.walk(ast.parse(code)) if isinstance(own, ast.Constant))
    for written in (own for own in constants if isinstance(own, float) and own % 1):
        if (stored := float(np.float32(written))) not in (0, written):
            value = value.mask(value == stored, written).mask(value == -stored, -written)
    return value


def _kind(value: Value) -> str:
    dtype = getattr(value, "dtype", None)
    return dtype.kind if isinstance(dtype, np.dtype) else "O"


def _is_summary(value: Value, rows: int) -> bool:
    """Whether a value is plain data without an entry for each row."""
    if isinstance(value, dict):
        return all(map(pd.api.types.is_scalar, value.values()))
    if type(value) in (list, tuple):
        return len(value) != rows and all(map(pd.api.types.is_scalar, value))
    if hasattr(value, "__array__") and hasattr(value, "shape"):
        return rows not in value.shape
    return pd.api.types.is_scalar(value)


def _parts(value: Value) -> list[Value]:
    value = value.values if isinstance(value, Marked) else value
    if isinstance(value, list) and value and pd.api.types.is_scalar(value[0]):
        return [np.array(value)]
    return list(value.values()) if isinstance(value, dict) else [value]


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape:
        return False
    if a.dtype.kind in "biuf" and b.dtype.kind in "biuf":
        size = np.abs(np.nan_to_num(a.astype(float), posinf=0, neginf=0)).max(initial=0)
        return np.allclose(a, b, rtol=1e-9, atol=1e-12 * size, equal_nan=True)
    return np.array_equal(a.astype(str), b.astype(str))
