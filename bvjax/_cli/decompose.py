"""Decompose the error of a GLM on a CSV, Excel or Parquet file."""

import argparse
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from bvjax._base.pytree import brief
from bvjax._cli import arguments, loading, model
from bvjax._cli.output import show, show_json
from bvjax._core.data import Data
from bvjax._host.messages import listing
from bvjax._host.tables import printable
from bvjax._kernels import bits
from bvjax._learners.glm import GLM
from bvjax._report import sections
from bvjax._report.page import Page
from bvjax._results.decomposition import Result
from bvjax._results.describe import TERMS
from bvjax._results.sweep import Sweep
from bvjax._sources.bootstrap import Bootstrap
from bvjax._sources.simulation import Simulation
from bvjax._sources.source import Source
from bvjax._verbs.decompose import decompose, sweep

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_arguments(parser)
    add = parser.add_argument
    add("--k", metavar="K", help="of marked terms, as 50 or Region=50,a:b=9; tuned if absent")
    add("--sweep", metavar="NAME=A,B,C", action="append", help="try each penalty, k or link")
    add("--truth", metavar="FORMULA", help="simulate from this model, and give all three terms")
    add("--replicates", type=int, default=1000, help="default 1000")


def run(options: argparse.Namespace) -> Page | None:
    learner, over = model.learner(options), dict(map(_sweep_axis, options.sweep or []))
    if len(over) < len(options.sweep or []):
        raise ValueError("--sweep names a setting twice. List all its values in one.")
    for name in over:
        if getattr(options, name):
            raise ValueError(f"Pass --{name} or --sweep {name}=..., not both.")
    split_key, key = bits.split(jax.random.key(options.seed), 2)
    source, train, scored, heading = _source(options, learner, split_key)
    if not model.has_strengths(train):
        if options.k is not None or "k" in over:
            raise ValueError(
                "k belongs to cred(), ordered() and smooth() terms, and the formula has none."
            )
    elif options.k is not None:
        learner = learner.replace(k=_k(options.k))
    elif "k" not in over:
        learner = model.tune_k(learner, train, key).learner
        heading += f" By cross-validation, k = {brief(learner.k)}."
    with warnings.catch_warnings():
        if not options.json:  # the table says it all
            warnings.filterwarnings("ignore", ".*(replicates failed|Resamples overstate)")
        keywords = {"key": key, "replicates": options.replicates}
        result = (
            sweep(learner, source, over, **keywords)
            if over
            else decompose(learner, source, **keywords)
        )
    failed = np.asarray(result.failed)
    is_void = np.all(failed == np.asarray(result.replicates))
    if not over and isinstance(source, Bootstrap) and is_void:
        learner.fit(source.data)  # raises, and names the columns
    if failed.any() and (thin := model.thin_levels(learner, train)):
        heading += f" Levels with few claims or rows, in which fits can fail: {listing(thin)}."
    if options.json:
        show_json(_figures(result) | ({} if learner.k is None else {"k": learner.k}))
    else:
        show(printable(heading), result)
    if is_void:
        raise ValueError("Every replicate failed, so there are no figures.")
    if options.report is None:
        return None
    page = model.page(options, heading)
    sections.study(page, result, learner, train, loading.predictors(scored, options))
    return page


def _k(text: str) -> float | dict[str, float]:
    try:
        if "=" not in text:
            return float(text)
        pairs = [pair.rpartition("=") for pair in text.split(",")]
        found = {name.strip(): float(value) for name, _, value in pairs}
    except ValueError:
        raise ValueError(f"Cannot read --k {text!r}. Write 50, or Region=50,a:b=9.") from None
    if len(found) < len(pairs):
        raise ValueError(f"--k {text!r} names a factor twice. Give each one value.")
    return found


def _sweep_axis(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.replace(" ", "").partition("=")
    try:
        convert = {"penalty": float, "k": float, "link": str}[name]
        return name, [convert(value) for value in values.split(",")]
    except KeyError, ValueError:
        raise ValueError(
            f"Cannot read --sweep {text!r}. Write penalty=1,10,100, k=1,10 or link=log,identity."
        ) from None


def _source(
    options: argparse.Namespace, learner: GLM, key: Array
) -> tuple[Source, Data, pd.DataFrame, str]:
    """The source, the rows behind its training sets, the scored frame, and a description."""
    data = loading.data(frame := loading.frame(options), options)
    if options.truth is None:
        train, test, held = loading.split(frame, data, key)
        heading = (
            f"Bootstrap of {loading.rows(train)} rows, scored on {loading.rows(test)} held out."
        )
        return Bootstrap(train, test), train, held, heading
    response, (given, _, terms) = options.formula.split("~")[0], options.truth.rpartition("~")
    if given.split() not in ([], response.split()):
        raise ValueError(f"--truth must have the formula's response, {response.strip()}.")
    known = loading.data(frame, options, formula := f"{response.strip()} ~ {terms.strip()}")
    truth = learner.replace(penalty=0)
    if model.has_strengths(known):
        truth = model.tune_k(truth, known, key).learner
    world = Simulation.from_model(truth.fit(known), known).replace(x=data.x)
    return world, data, frame, f"Simulation on {loading.rows(data)} rows from the fit of {formula}."


def _figures(result: Result) -> dict[str, Any]:
    figures = _terms(result)
    names = ["replicates", "failed", "heavy_tailed"]
    figures |= {name: getattr(result, name) for name in names}
    if isinstance(result, Sweep):
        figures |= {"settings": result.settings, "best": result.best}
        figures |= {"vs_best": result.vs_best, "se_vs_best": result.se_vs_best}
    if np.asarray(result.failed).any():
        figures["drop_failed"] = _terms(result.drop_failed())
    return figures


def _terms(result: Result) -> dict[str, Any]:
    values, errors = ({name: getattr(of, name) for name in TERMS} for of in (result, result.se))
    return values | {"se": errors}
