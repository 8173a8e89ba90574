"""From the options to a frame, and to the formula's data."""

import argparse
from typing import Any

import numpy as np
from jax import Array

from bvjax._cli import fields, files
from bvjax._cli.arguments import ROLES, family_of
from bvjax._core.data import Data
from bvjax._host import extras
from bvjax._host.messages import refuse_rows


def frame(options: argparse.Namespace) -> Any:
    truth = [f"y ~ {options.truth.rpartition('~')[2]}"] if getattr(options, "truth", None) else []
    every, numeric = (
        {name for formula in [options.formula, *truth] for name in _variables(formula, skip)}
        for skip in (False, True)
    )
    numeric |= {options.exposure, options.weight, options.offset}
    labels = (every | {options.groups}) - numeric - {None}
    file = files.File(
        options.file, labels | numeric, options.encoding, options.sheet, options.decimal
    )
    return file.read(options.where, labels)


def predictors(frame: Any, options: argparse.Namespace) -> dict[str, Any]:
    """The columns that the formula's terms read, with factors as categories."""
    formulas = extras.load(".formulas")
    terms = formulas.parse(options.formula)[1]
    numeric = formulas.variables(terms, skip_factors=True)
    return {
        name: frame[name] if name in numeric else frame[name].astype("category")
        for name in formulas.variables(terms)
    }


def _variables(formula: str, skip_factors: bool) -> list[str]:
    formulas = extras.load(".formulas")
    sides = formulas.parse(formula)
    return [name for side in sides for name in formulas.variables(side, skip_factors=skip_factors)]


def data(frame: Any, options: argparse.Namespace, formula: str | None = None) -> Data:
    formula, family = formula or options.formula, family_of(options)
    roles = {role: getattr(options, role) for role in ROLES}
    numeric = [roles[role] for role in ("exposure", "weight", "offset") if roles[role]]
    fields.refuse_numbers_as_text(frame, _variables(formula, skip_factors=True) + numeric)
    data = Data.from_frame(frame, formula, **roles)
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
