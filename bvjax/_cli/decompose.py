"""Decompose the error of a GLM on a CSV or Parquet file."""

import argparse
import json
import math
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from bvjax._cli import files
from bvjax._core import families
from bvjax._core.data import Data
from bvjax._core.family import Family
from bvjax._core.links import LINKS
from bvjax._host import extras
from bvjax._host.messages import refuse_rows
from bvjax._host.tables import printable
from bvjax._learners.glm import GLM
from bvjax._results.describe import TERMS
from bvjax._results.sweep import Sweep
from bvjax._sources.bootstrap import Bootstrap
from bvjax._sources.simulation import Simulation
from bvjax._sources.source import Source
from bvjax._verbs.decompose import decompose, sweep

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="a CSV or Parquet file")
    add("formula", help='such as "ClaimNb ~ DrivAge + Area"')
    add("--family", choices=_FAMILIES, default="gaussian", type=str.lower, help="default gaussian")
    add("--power", type=float, help="of the tweedie family, from 1 to 2")
    add("--theta", type=float, help="of the negative-binomial family")
    add("--link", choices=LINKS, help="default identity, logit for binomial, log for the rest")
    for role, meaning in _ROLES.items():
        add(f"--{role}", metavar="COLUMN", help=meaning)
    add("--where", metavar="EXPR", help='use only the rows where this holds, as in "Exposure > 0"')
    add("--penalty", type=float, default=0.0, help="the ridge penalty (default 0)")
    add("--sweep", metavar="NAME=A,B,C", action="append", help="try each penalty or link")
    add("--truth", metavar="FORMULA", help="simulate from this model, and give all three terms")
    add("--replicates", type=int, default=1000, help="default 1000")
    add("--json", action="store_true", help="print the figures as JSON")


def run(options: argparse.Namespace) -> None:
    learner = GLM(_family(options), link=options.link, penalty=options.penalty)
    over = dict(map(_sweep_axis, options.sweep or []))
    split_key, key = jax.random.split(jax.random.key(options.seed))
    source, heading = _source(options, learner, split_key)
    with warnings.catch_warnings():
        if not options.json:  # the table says it all
            warnings.filterwarnings("ignore", ".*replicates failed")
        warnings.formatwarning = lambda message, *_: f"bvjax: warning: {message}\n"  # type: ignore
        keywords = {"key": key, "replicates": options.replicates}
        result = (
            sweep(learner, source, over, **keywords)
            if over
            else decompose(learner, source, **keywords)
        )
    if not over and isinstance(source, Bootstrap) and result.failed == result.replicates:
        learner.fit(source.data)  # raises, and names the columns
    if options.json:
        print(json.dumps(_figures(result), indent=2))
    else:
        print(printable(heading), result, sep="\n\n")
    if np.all(result.failed == result.replicates):
        raise ValueError("Every replicate failed, so there are no figures.")


def _family(options: argparse.Namespace) -> Family:
    make, needed = _FAMILIES[options.family]
    for name in ("power", "theta"):
        if (getattr(options, name) is None) == (name == needed):
            verb = "needs" if name == needed else "takes no"
            raise ValueError(f"--family {options.family} {verb} --{name}.")
    return make(getattr(options, needed)) if needed else make()


def _sweep_axis(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.replace(" ", "").partition("=")
    try:
        convert = {"penalty": float, "link": str}[name]
        return name, [convert(value) for value in values.split(",")]
    except (KeyError, ValueError):
        raise ValueError(
            f"Cannot read --sweep {text!r}. Write penalty=1,10,100 or link=log,identity."
        ) from None


def _source(options: argparse.Namespace, learner: GLM, key: Array) -> tuple[Source, str]:
    """The source, and a line that describes it."""
    frame = files.read(options.file, options.where)
    data = _data(frame, options.formula, options, learner.family)
    if options.truth is None:
        train, test = data.split(key)
        heading = f"Bootstrap of {len(train):,} rows, scored on {len(test):,} held out."
        return Bootstrap(train, test), heading
    response, (given, _, terms) = options.formula.split("~")[0], options.truth.rpartition("~")
    if given.split() not in ([], response.split()):
        raise ValueError(f"--truth must have the formula's response, {response.strip()}.")
    known = _data(
        frame, formula := f"{response.strip()} ~ {terms.strip()}", options, learner.family
    )
    world = Simulation.from_model(learner.replace(penalty=0).fit(known), known)
    return world.replace(x=data.x), f"Simulation on {len(data):,} rows from the fit of {formula}"


def _data(frame: Any, formula: str, options: argparse.Namespace, family: Family) -> Data:
    roles = {role: getattr(options, role) for role in _ROLES}
    numeric = [roles[role] for role in ("exposure", "weight", "offset") if roles[role]]
    formulas = extras.load(".formulas")
    read = [
        name
        for side in formulas.parse(formula)
        for name in formulas.variables(side, skip_factors=True)
    ]
    files.refuse_numbers_as_text(frame, read + numeric)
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


def _figures(result: Any) -> dict[str, Any]:
    figures = _terms(result)
    names = ["replicates", "failed", "heavy_tailed"]
    figures |= {name: _plain(getattr(result, name)) for name in names}
    if isinstance(result, Sweep):
        figures |= {"settings": result.settings, "best": result.best}
        figures["se_vs_best"] = _plain(result.se_vs_best)
    if np.any(result.failed):
        figures["drop_failed"] = _terms(result.drop_failed())
    return figures


def _terms(result: Any) -> dict[str, Any]:
    values, errors = (
        {name: _plain(getattr(of, name)) for name in TERMS} for of in (result, result.se)
    )
    return values | {"se": errors}


def _plain(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    value = value.tolist() if isinstance(value, Array) else value
    if isinstance(value, list):
        return list(map(_plain, value))
    return value if value is not None and math.isfinite(value) else None
