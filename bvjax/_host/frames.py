"""From a frame and a formula to arrays. No row is dropped, and no level is guessed."""

import copy
import functools
import math
import pickle
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec

from bvjax._host import columns, cred, narrowing
from bvjax._host.formulas import Materializer, explained, parse, part_credibility, variables
from bvjax._host.messages import refuse_rows
from bvjax._host.schema import CredTerm, Schema, loose_columns

MOST_COLUMNS = 5_000
MOST_CELLS = 2_000_000_000
_OPTIONS = {"output": "pandas", "na_action": "ignore", "materializer": Materializer}


class Table(NamedTuple):
    x: np.ndarray
    codes: np.ndarray
    schema: Schema
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray | None
    groups: np.ndarray | None


def read_table(
    frame: Any,
    formula: str,
    weight: str | None,
    exposure: str | None,
    offset: str | None,
    groups: str | None,
    dtype: np.dtype,
) -> Table:
    response, predictors = parse(formula)
    roles = [name for name in (weight, exposure, offset, groups) if name is not None]
    ordinary, crossed = part_credibility(predictors)
    frame = columns.select(frame, [*variables(response), *variables(predictors), *roles])
    weights, exposures = _weights(frame, weight, "weight"), _weights(frame, exposure, "exposure")
    used = weights * exposures > 0
    if not used.any():
        raise ValueError("Every row has weight or exposure 0. Give some row a positive one.")

    y = _response(response, frame, used)
    problem = f"The response is not 0, though the exposure {exposure!r} is,"
    lost = (exposures == 0) & (weights > 0) & (np.nan_to_num(y) != 0)
    refuse_rows(lost, problem, "Correct the exposure or remove those rows.", y, frame.index)
    x, spec = _evaluate(ordinary, frame, used)
    factors = tuple(cred.learn(frame, names, used) for names in crossed)
    sampled = narrowing.sample(x, used)
    schema = _schema(spec, factors, _runs(spec, x), sampled, _is_rowwise(spec, frame, x, used))
    if dtype == np.float32:
        narrowing.refuse_lost_columns(sampled, schema.names)

    for name in filter(None, (offset, groups)):
        columns.refuse_missing(frame[name], used)
    return Table(
        *_stored(x, frame, used, schema.origin, schema.runs, factors, dtype),
        schema,
        y / np.where(used, exposures, 1),
        weights * exposures,
        None if offset is None else columns.numbers(frame[offset], "offset"),
        None if groups is None else pd.factorize(frame[groups], sort=True)[0],
    )


def _weights(frame: pd.DataFrame, name: str | None, role: str) -> np.ndarray:
    if name is None:
        return np.ones(len(frame))
    values = columns.numbers(frame[name], role)
    problem = f"The {role} column {name!r} is missing, negative or infinite"
    bad = ~(np.isfinite(values) & (values >= 0))
    refuse_rows(bad, problem, "Correct or remove those rows.", values, frame.index)
    return values


def _response(response: Formula, frame: pd.DataFrame, used: np.ndarray) -> np.ndarray:
    y, spec = _evaluate(response, frame, used)
    if len(y) != 1 or _levels(spec):
        raise ValueError(
            f"The response {str(response)!r} must be one column of numbers. "
            "Code a yes or no as 1 or 0."
        )
    # A placeholder must not pass for a claim on zero exposure.
    return np.where(frame[variables(response)].isna().any(axis=1), np.nan, y[0])


def _evaluate(
    side: Formula | ModelSpec, frame: pd.DataFrame, used: np.ndarray
) -> tuple[list[np.ndarray], ModelSpec]:
    """The columns of one side of a formula, without the intercept."""
    formula = getattr(side, "formula", side)
    inputs = {name: _complete(frame[name], used) for name in variables(formula)}
    for factor in (factor for term in formula for factor in term.factors):
        if factor.expr in inputs:
            columns.refuse_dates(inputs[factor.expr])
    if isinstance(side, ModelSpec):
        _refuse_unseen(side, inputs)
        side = side.update(
            encoder_state=copy.deepcopy(side.encoder_state)
        )  # formulaic writes to it
    _refuse_too_wide(formula, inputs, len(frame))
    table = pd.DataFrame(inputs, frame.index).reset_index(drop=True)
    options = {} if isinstance(side, ModelSpec) else _OPTIONS
    with explained(formula):
        result = side.get_model_matrix(table, context={"np": np}, **options)
    named = [(name, own.to_numpy()) for name, own in result.items()]["1" in map(str, formula) :]
    found = [own if own.dtype.kind in "biuf" else own.astype(float) for _, own in named]
    for (name, _), own in zip(named, found, strict=True):
        if own.dtype.kind == "f" and not np.isfinite(own.sum()):
            bad, remedy = used & ~np.isfinite(own), "Correct or remove those rows."
            refuse_rows(bad, f"{name!r} is not finite", remedy, own, frame.index)
    return found, result.model_spec


def _complete(column: pd.Series, used: np.ndarray) -> pd.Series:
    """A normalized column, in which a used row's value fills the gaps of unused rows."""
    column = columns.normalize(column)
    columns.refuse_missing(column, used)
    if hasattr(column, "cat") and not used.all():  # a level of unused rows must not be the base
        column = column.cat.set_categories(
            column[used].cat.remove_unused_categories().cat.categories
        )
    return column.fillna(column.iloc[used.argmax()]) if column.hasnans else column


def _refuse_too_wide(formula: Formula, inputs: dict[str, pd.Series], rows: int) -> None:
    def levels(factor: Any) -> int:
        if factor.expr in marked:
            return marked[factor.expr].nunique()
        column: Any = inputs.get(factor.expr)
        return len(column.cat.categories) if hasattr(column, "cat") else 1

    marked = {f"C({name})": column for name, column in inputs.items()}

    widths = {str(term): math.prod(map(levels, term.factors)) for term in formula}
    if (width := sum(widths.values())) > MOST_COLUMNS or width * rows > MOST_CELLS:
        widest = max(widths, key=widths.__getitem__)
        raise ValueError(
            f"The formula makes about {width:,} columns of {rows:,} rows, {widths[widest]:,} of "
            f"them for {widest!r}. The limits are {MOST_COLUMNS:,} columns and {MOST_CELLS:,} "
            "cells. Mark a factor of many levels with cred(), or group its levels."
        )


def _refuse_unseen(spec: ModelSpec, inputs: dict[str, pd.Series]) -> None:
    levels = _levels(spec)
    for name, column in inputs.items():
        known = levels.get(name, levels.get(f"C({name})"))
        if known is None and name in spec.encoder_state and column.dtype != np.float64:
            raise ValueError(f"Column {name!r} held numbers in the training data. Convert it.")
        if known is not None:
            problem = f"Column {name!r} has a level that the training data lacked"
            remedy = "Map it to a known level, or refit with it."
            refuse_rows(~column.isin(known), problem, remedy, column, column.index)


def _levels(spec: ModelSpec) -> dict[str, list[Any]]:
    states = {factor: state for factor, (_, state) in spec.encoder_state.items()}
    return {
        name: list(state["categories"]) for name, state in states.items() if "categories" in state
    }


def _schema(
    spec: ModelSpec,
    factors: tuple[CredTerm, ...],
    runs: tuple[range, ...],
    sampled: np.ndarray,
    is_rowwise: bool,
) -> Schema:
    # C() of whole numbers sees them as floats.
    names = tuple(
        re.sub(r"(?<=\))(\[(?:T\.)?-?\d+)\.0\]", r"\1]", name) for name in spec.column_names[1:]
    )
    terms = tuple(str(term) for term, own in spec.term_indices.items() for _ in own)[1:]
    state = repr(sorted(_levels(spec).items())).encode() + pickle.dumps(spec.transform_state)
    bases = {
        term: f"{term}[{levels[0]}]".replace(".0]", "]")
        for term, levels in _levels(spec).items()
        if not term.startswith("C(") or "," not in term
    }
    origin, span = narrowing.origin_and_span(sampled)
    encode = functools.partial(_encode, spec, factors, runs, origin, is_rowwise)
    return Schema(names, terms, origin, span, runs, bases, factors, state, encode)


def _is_rowwise(
    spec: ModelSpec, frame: pd.DataFrame, x: list[np.ndarray], used: np.ndarray
) -> bool:
    """Whether a row on its own is encoded as it is among the others."""

    def agrees(row: int) -> bool:
        try:
            alone = _evaluate(spec, frame.iloc[[row]], used[[row]])[0]
            return np.allclose(alone, [own[[row]] for own in x])
        except ValueError:
            return False

    is_plain = all(
        factor.eval_method.value != "python" for term in spec.formula for factor in term.factors
    )
    return is_plain or all(map(agrees, np.flatnonzero(used)[[0, -1]]))


def _encode(
    spec: ModelSpec,
    factors: tuple[CredTerm, ...],
    runs: tuple[range, ...],
    origin: np.ndarray,
    is_rowwise: bool,
    frame: Any,
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    if not is_rowwise:
        raise ValueError(
            f"The terms {str(spec.formula)!r} use other rows, as x - x.mean() does, and would mean "
            "something else in a new frame. Use center(x) or scale(x), or make the column first."
        )
    crossed = [name for factor in factors for name in factor.columns]
    frame = columns.select(frame, [*variables(spec.formula), *crossed])
    used = np.ones(len(frame), bool)
    return _stored(_evaluate(spec, frame, used)[0], frame, used, origin, runs, factors, dtype)


def _runs(spec: ModelSpec, x: list[np.ndarray]) -> tuple[range, ...]:
    """The columns of each term that is made of factors alone, and coded by dummies."""
    levels = _levels(spec)
    runs = [
        range(own[0] - 1, own[-1])
        for term, own in spec.term_indices.items()
        if len(own) and all(factor.expr in levels for factor in term.factors)
    ]
    return tuple(run for run in runs if all(x[column].dtype == bool for column in run))


def _stored(
    x: list[np.ndarray],
    frame: pd.DataFrame,
    used: np.ndarray,
    origin: np.ndarray,
    runs: tuple[range, ...],
    factors: tuple[CredTerm, ...],
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    """The columns that are in no run, shifted; and the codes of the runs and `cred` factors."""
    loose, rows = loose_columns(len(x), runs), len(frame)
    codes = [narrowing.code_of([x[column] for column in run]) for run in runs]
    codes += [factor.encode(frame, used) for factor in factors]
    return (
        narrowing.matrix_of([x[column] for column in loose], rows, origin[loose], dtype),
        narrowing.matrix_of(codes, rows, np.zeros(len(codes), int), np.dtype(np.float32)),
    )
