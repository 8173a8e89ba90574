"""From the options to a frame, and to the formula's data."""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax import Array

from bvjax._cli import fields, files
from bvjax._cli.arguments import ROLES, family_name, family_of, response_of
from bvjax._cli.fields import Use
from bvjax._core.data import Data
from bvjax._core.design import schema_of
from bvjax._host import extras
from bvjax._host.messages import refuse_rows
from bvjax._host.tables import printable

if TYPE_CHECKING:  # it needs formulaic, which the demo does without
    import pandas as pd

    from bvjax._host.programs import Program

_WIDEST_OFFSET = 50  # under a log link: no two real means differ by a factor of e⁵⁰


class Split(NamedTuple):
    whole: Data
    train: Data
    test: Data


def frame(options: argparse.Namespace) -> tuple[pd.DataFrame, np.ndarray | None]:
    """The file's rows, and those of --test. How each column was read goes to standard error."""
    uses, columns = _uses(options), extras.load(".columns")
    file = files.File(options.file, uses, options.encoding, options.sheet, options.decimal)
    rows, is_held = file.read(options.where, options.test)
    used = columns.select(rows, uses)
    for name, column in used.items():
        if uses[name] >= Use.NUMBER and columns.kind_of(column) == "text":
            fields.refuse_doubtful(column)
    if options.groups is not None:
        fields.refuse_alike(options.groups, rows[options.groups].unique())
    readings = ", ".join(_reading(used[name], use) for name, use in uses.items())
    print(printable(f"bvjax: read {len(rows):,} rows: {readings}"), file=sys.stderr)
    return rows, is_held


def _uses(options: argparse.Namespace) -> dict[str, Use]:
    formulas = extras.load(".formulas")
    parsed = [formulas.parse(options.formula)]
    for other in filter(None, [getattr(options, "truth", None), *getattr(options, "against", ())]):
        parsed.append(formulas.parse(f"y ~ {other.rpartition('~')[2]}"))
    amounts = [
        *formulas.variables(parsed[0].response),
        options.exposure,
        options.weight,
        options.claims,
    ]
    found = [(name, Use.AMOUNT) for name in amounts]
    for own in parsed:
        found += [(name, Use.LABEL) for name in own.predictors]
        found += [(name, Use.NUMBER) for curve in own.curves for name in curve.columns]
        for program in formulas.programs(own.terms).values():
            found += _uses_in(program)
    found += [(options.offset, Use.NUMBER), (options.groups, Use.LABEL)]
    return {name: max(use for other, use in found if other == name) for name, _ in found if name}


def _uses_in(program: Program) -> Iterator[tuple[str, Use]]:
    for column, name in program.columns.items():
        if not program.steps:
            yield name, Use.TERM
        for step in (step for step in program.steps.values() if column in step.operands):
            if "text" in step.compares_with or step.code == f"{column}.str":
                yield name, Use.TEXT
            elif re.match(rf"C\({column}|{column}\.astype\('?(str|category|object)", step.code):
                yield name, Use.LABEL
            elif step.code.startswith((f"{column}.map(", f"{column}.astype(")):
                yield name, Use.CONVERTED
            else:
                yield name, Use.NUMBER


def _reading(column: pd.Series, use: Use) -> str:
    kind = extras.load(".columns").kind_of(column)
    if use is Use.LABEL or kind == "text" or column.dtype == "category":
        return f"{column.name} (factor with {(n := column.nunique()):,} level{'s' * (n != 1)})"
    return f"{column.name} ({'date' if kind == 'dates' else 'number'})"


def data(frame: pd.DataFrame, options: argparse.Namespace, formula: str | None = None) -> Data:
    formula, family = formula or options.formula, family_of(options)
    data = Data.from_frame(frame, formula, **{role: getattr(options, role) for role in ROLES})
    schema = schema_of(data.x)
    assert schema is not None
    for name, levels in schema.levels.items():
        fields.refuse_alike(name, () if "levels=" in name else levels)
    for name in {name for factor in schema.factors for name in factor.columns}:
        fields.refuse_alike(name, frame[name].unique())
    # The library would count rows from 0, after the split. These are the file's.
    y = np.asarray(data.y)
    response = response_of(formula) + (f" / {options.exposure}" if options.exposure else "")
    problem = (
        f"Under --family {family_name(options)}, {response} must be {family.outcomes}, but is not"
    )
    weight = np.asarray((data.severities() if options.claims else data).weight)
    bad = ~family.outcomes.holds(y) & (weight > 0)
    remedy = "Correct those rows, leave them out with --where, or choose another family."
    refuse_rows(bad, problem, remedy, y, frame.index)
    if data.offset is not None and (options.link or family.default_link) == "log":
        _require_logarithms(np.asarray(data.offset)[np.asarray(data.weight) > 0], options.offset)
    return data


def _require_logarithms(offset: np.ndarray, name: str) -> None:
    if np.ptp(offset) > _WIDEST_OFFSET:
        raise ValueError(
            f"An offset is added on the log scale, but {name} runs from {offset.min():g} to "
            f"{offset.max():g}. For an exposure, pass --exposure {name} instead."
        )


def split(data: Data, is_held: np.ndarray | None, key: Array) -> Split:
    """By --test, or else with a random fifth held out."""
    if is_held is None:
        return Split(data, *data.split(key))
    has_weight = np.asarray(data.weight) > 0
    if not (has_weight & is_held).any() or not (has_weight & ~is_held).any():
        raise ValueError("--test must hold in some rows that have weight, and not in all of them.")
    return Split(data, data.take(~is_held), data.take(is_held))


def rows(data: Data) -> str:
    """The number of rows with weight, as text."""
    return f"{np.count_nonzero(np.asarray(data.weight)):,}"


def held(test: Data, options: argparse.Namespace) -> str:
    return f"{rows(test)} held out" + f", where {options.test}" * bool(options.test)
