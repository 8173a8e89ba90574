"""What the commands share: the file, the formula and the GLM."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from bvjax._cli import fields, files
from bvjax._core import families
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._core.family import Family
from bvjax._core.links import LINKS
from bvjax._core.status import FitError
from bvjax._host import extras
from bvjax._host.messages import refuse_rows
from bvjax._learners.glm import GLM
from bvjax._report.page import Page
from bvjax._results.tuning import Tuning
from bvjax._sources.kfold import KFold
from bvjax._tuning.tune import tune

# Each family, and the option that it needs.
_FAMILIES: dict[str, tuple[Any, str | None]] = {
    "gaussian": (families.Gaussian, None),
    "poisson": (families.Poisson, None),
    "gamma": (families.Gamma, None),
    "inverse-gaussian": (families.InverseGaussian, None),
    "tweedie": (families.Tweedie, "power"),
    "binomial": (families.Binomial, None),
    "negative-binomial": (families.NegativeBinomial, "theta"),
}
_ROLES = {
    "exposure": "the response is a total over this exposure",
    "weight": "prior weights",
    "offset": "an offset on the link scale",
    "groups": "rows that share this label stay together",
}
FOLDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="a CSV, Excel or Parquet file")
    add("formula", help='such as "ClaimNb ~ DrivAge + Area"')
    add("--family", choices=_FAMILIES, default="gaussian", type=str.lower, help="default gaussian")
    add("--power", type=float, help="of the tweedie family, from 1 to 2")
    add("--theta", type=float, help="of the negative-binomial family")
    add("--link", choices=LINKS, help="default identity, logit for binomial, log for the rest")
    for role, meaning in _ROLES.items():
        add(f"--{role}", metavar="COLUMN", help=meaning)
    add("--where", metavar="EXPR", help='use only the rows where this holds, as in "Exposure > 0"')
    add("--sheet", help="of a workbook, where several have the formula's columns")
    add("--encoding", help="of a CSV file that is not UTF-8, such as cp1252")
    add("--decimal", choices=".,", metavar="MARK", help="a point or a comma, where it is in doubt")
    add("--penalty", type=float, default=0.0, help="the ridge penalty (default 0)")
    add("--json", action="store_true", help="print the figures as JSON")


def learner(options: argparse.Namespace) -> GLM:
    return GLM(_family(options), link=options.link, penalty=options.penalty)


def _family(options: argparse.Namespace) -> Family:
    make, needed = _FAMILIES[options.family]
    for name in ("power", "theta"):
        if (getattr(options, name) is None) == (name == needed):
            verb = "needs" if name == needed else "takes no"
            raise ValueError(f"--family {options.family} {verb} --{name}.")
    return make(getattr(options, needed)) if needed else make()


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


def page(options: argparse.Namespace, heading: str) -> Page:
    page = Page(f"Prediction error in {options.file.name}")
    page.add("pre", options.formula)
    page.add("p", heading)
    return page


def split(frame: Any, data: Data, key: Array) -> tuple[Data, Data, Any]:
    """The training rows, the held-out fifth, and that fifth of the frame."""
    kept, held = data.split_rows(key)
    return data.take(kept), data.take(held), frame.iloc[held]


def _variables(formula: str, skip_factors: bool) -> list[str]:
    formulas = extras.load(".formulas")
    sides = formulas.parse(formula)
    return [name for side in sides for name in formulas.variables(side, skip_factors=skip_factors)]


def data(frame: Any, options: argparse.Namespace, formula: str | None = None) -> Data:
    formula, family = formula or options.formula, _family(options)
    roles = {role: getattr(options, role) for role in _ROLES}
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


def rows(data: Data) -> str:
    """How many count."""
    return f"{np.count_nonzero(np.asarray(data.weight)):,}"


def thin_levels(learner: GLM, data: Data) -> list[str]:
    """The levels of plain factors that a resample can leave with every outcome on one edge."""
    assert isinstance(data.x, Design)
    schema, pull, found = data.x.schema, np.asarray(learner.likelihood.pull(data.y)), []
    for run, codes in zip(schema.runs, np.asarray(data.x.codes, int).T, strict=False):
        inside = ((pull != edge) & (np.asarray(data.weight) > 0) for edge in (-1, 1))
        counts = np.minimum(*(np.bincount(codes, own, len(run) + 1) for own in inside))
        names = [schema.bases.get(schema.terms[run[0]], "a base"), *(schema.names[i] for i in run)]
        found += [(count, name) for count, name in zip(counts, names, strict=True) if count < 8]
    return [f"{name} ({count:.0f})" for count, name in sorted(found)]


def has_factors(data: Data) -> bool:
    return isinstance(data.x, Design) and bool(data.x.schema.factors)


def tune_k(learner: GLM, data: Data, key: Array, groups: str | None) -> Tuning:
    for factor in data.x.schema.factors if isinstance(data.x, Design) else ():
        if groups in factor.columns:
            raise ValueError(
                f"With --groups {groups}, no held-out level of {factor.term} is seen in training, "
                "so its k cannot be tuned. Drop one of the two."
            )
    try:
        return tune(learner, KFold(data, FOLDS), "k", key=key)
    except FitError:
        learner.replace(k=1).fit(data)  # may raise, and name the columns
        raise
