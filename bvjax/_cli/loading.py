"""From the options to a frame, and to the formula's data."""

import argparse
import re
import sys
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from bvjax._cli import fields, files
from bvjax._cli.arguments import ROLES, family_of
from bvjax._core.data import Data
from bvjax._core.design import schema_of
from bvjax._host import extras
from bvjax._host.messages import refuse_rows
from bvjax._host.tables import printable


class _Uses(NamedTuple):
    """The columns that a command reads, by how it reads them."""

    every: list[str]
    summed: list[str]  # the response, the exposure and the weight
    labels: set[str]  # only in C(), cred() or --groups
    bare: set[str]  # terms on their own, which are factors if they are text
    numeric: set[str]  # those, and all others that are not handled as text

    @classmethod
    def of(cls, options: argparse.Namespace, *formulas: str) -> "_Uses":
        module = extras.load(".formulas")
        parsed = [module.parse(formula) for formula in formulas]
        summed = [*module.variables(parsed[0].response), options.exposure, options.weight]
        predictors = [name for own in parsed for name in own.predictors]
        every = dict.fromkeys(filter(None, [*summed, *predictors, options.offset, options.groups]))
        bare, numeric, unmarked = set(), {*summed, options.offset}, {*summed, options.offset}
        for program in (each for own in parsed for each in module.programs(own.terms).values()):
            if not program.steps or not program.source.startswith("C("):
                unmarked |= (names := set(program.columns.values()))
                is_text = program.steps and re.search(r"""['"]|\.str\b""", program.source)
                numeric |= set() if is_text else names
                bare |= set() if program.steps else names
        return cls(list(every), summed, set(every) - unmarked, bare, numeric)


def frame(options: argparse.Namespace) -> Any:
    """The file's rows. How each column was read goes to standard error."""
    truth = [f"y ~ {options.truth.rpartition('~')[2]}"] if getattr(options, "truth", None) else []
    uses = _Uses.of(options, options.formula, *truth)
    file = files.File(options.file, uses.every, options.encoding, options.sheet, options.decimal)
    rows = file.read(options.where, uses.labels, uses.bare, uses.summed)
    used = (columns := extras.load(".columns")).select(rows, uses.every)
    for name, column in used.items():
        if name in uses.numeric and columns.kind_of(column) == "text":
            fields.refuse_doubtful(column)
    if options.groups is not None:
        fields.refuse_alike(options.groups, rows[options.groups].unique())
    readings = ", ".join(_reading(used[name], name in uses.labels) for name in used)
    print(printable(f"bvjax: read {len(rows):,} rows: {readings}"), file=sys.stderr)
    return rows


def _reading(column: Any, is_label: bool) -> str:
    kind = extras.load(".columns").kind_of(column)
    if is_label or kind == "text" or column.dtype == "category":
        return f"{column.name} (factor with {(n := column.nunique()):,} level{'s' * (n != 1)})"
    return f"{column.name} ({'date' if kind == 'dates' else 'number'})"


def predictors(frame: Any, options: argparse.Namespace) -> dict[str, Any]:
    """The columns that the formula's terms read, with factors as categories."""
    labels = _Uses.of(options, options.formula).labels
    return {
        name: frame[name].astype("category") if name in labels else frame[name]
        for name in extras.load(".formulas").parse(options.formula).predictors
    }


def data(frame: Any, options: argparse.Namespace, formula: str | None = None) -> Data:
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
    response = formula.split("~")[0].strip() + (
        f" / {options.exposure}" if options.exposure else ""
    )
    problem = f"Under --family {options.family}, {response} must be {family.outcomes}, but is not"
    bad = ~family.outcomes.holds(y) & (np.asarray(data.weight) > 0)
    remedy = "Correct those rows, leave them out with --where, or choose another family."
    refuse_rows(bad, problem, remedy, y, frame.index)
    return data


def split(frame: Any, data: Data, key: Array) -> tuple[Data, Data, Any]:
    """The training rows, the held-out fifth, and that fifth of the frame."""
    kept, held = data.split_rows(key)
    return data.take(kept), data.take(held), frame.iloc[held]


def rows(data: Data) -> str:
    """How many count."""
    return f"{np.count_nonzero(np.asarray(data.weight)):,}"
