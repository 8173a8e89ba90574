"""Decompose the error of a GLM on a CSV, Excel or Parquet file."""

import argparse
import itertools
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from bvjax._base.pytree import brief
from bvjax._cli import arguments, levels, loading, model, results
from bvjax._cli.arguments import response_of
from bvjax._cli.output import show, show_json
from bvjax._core.data import Data
from bvjax._host.messages import listing, suggestion
from bvjax._kernels import bits
from bvjax._learners.learner import Learner
from bvjax._report.page import Page
from bvjax._results.decomposition import Decomposition, Result
from bvjax._results.describe import TERMS
from bvjax._results.sweep import Sweep
from bvjax._sources.bootstrap import Bootstrap
from bvjax._sources.simulation import Simulation
from bvjax._sources.source import Source
from bvjax._verbs.decompose import compare, decompose, sweep

if TYPE_CHECKING:
    import pandas as pd

_MUCH_OVERDISPERSION = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_arguments(parser)
    add = parser.add_argument
    add("--k", metavar="K", help="of marked terms, as 50 or Region=50,a:b=9; tuned if absent")
    add("--sweep", metavar="NAME=A,B,C", action="append", help="try each penalty, k or link")
    add("--truth", metavar="FORMULA", help="simulate from this model, and give all three terms")
    add("--against", metavar="FORMULA", action="append", default=[], help="compare with this too")
    add("--replicates", type=int, default=1000, help="default 1000")


def run(options: argparse.Namespace) -> Page | None:
    learner, over = model.learner(options), dict(map(_sweep_axis, options.sweep or []))
    if len(over) < len(options.sweep or []):
        raise ValueError("--sweep names a setting twice. List all its values in one.")
    for name in over:
        if getattr(options, name):
            raise ValueError(f"Pass --{name} or --sweep {name}=..., not both.")
    if over and (options.against or options.claims):
        raise ValueError("--sweep goes with neither --against nor --claims. Run it on its own.")
    split_key, key = bits.split(jax.random.key(options.seed), 2)
    (frame, is_held), formulas = loading.frame(options), _formulas(options)
    splits = [
        loading.split(loading.data(frame, options, own), is_held, split_key) for own in formulas
    ]
    if not (over or options.against or options.penalty or options.truth):
        levels.refuse_unseen(splits[0].train, splits[0].test)
    sources, heading = _sources(options, frame, splits, learner, split_key)
    trained = [rows.train if options.truth is None else rows.whole for rows in splits]
    if (options.k is not None or "k" in over) and not any(map(model.has_strengths, trained)):
        raise ValueError(
            "k belongs to cred() terms, ordered() and smooth(), and the formula has none."
        )
    if options.k is not None and options.against:
        _require_known(_k(options.k), trained)
    learners = [learner if "k" in over else _with_k(options, learner, own, key) for own in trained]
    for formula, own in zip(formulas, learners, strict=True):
        if options.k is None and (k := _k_of(own)) is not None:
            which = f" in {formula}" * bool(options.against)
            heading += f" By cross-validation, k = {brief(k)}{which}."
    with warnings.catch_warnings(), results.compiling(options, learners[0], splits[0].whole):
        if not options.json:  # the table says it all
            warnings.filterwarnings("ignore", ".*(replicates failed|Resamples overstate)")
        keywords = {"key": key, "replicates": options.replicates}
        result: Decomposition | Sweep
        if options.against:
            pairs = zip(learners, sources, strict=True)
            result = compare(dict(zip(formulas, pairs, strict=True)), **keywords)
        elif over:
            result = sweep(learners[0], sources[0], over, **keywords)
        else:
            result = decompose(learners[0], sources[0], **keywords)
    failed = np.asarray(result.failed)
    is_void = np.all(failed == np.asarray(result.replicates))
    if not over and options.truth is None and is_void:
        learners[0].fit(trained[0])  # raises, and names the columns
    if failed.any() and (thin := _thin_levels(learner, trained)):
        heading += f" Fits can fail in thin levels: {listing(thin)}."
    if options.json:
        show_json(_figures(result) | ({} if (k := _k_of(learners[0])) is None else {"k": k}))
    else:
        show(model.introduction(options, learner, heading), result)
    if is_void:
        raise ValueError("Every replicate failed, so there are no figures.")
    place = results.best(result) if options.against and isinstance(result, Sweep) else 0
    if isinstance(result, Sweep) and over:
        learners[0] = learners[0].replace(**result.settings[results.best(result)])
    chosen = results.Chosen(formulas[place], learners[place], splits[place])
    return results.write(options, result, chosen, heading)


def _with_k(options: argparse.Namespace, learner: Learner, data: Data, key: Array) -> Learner:
    if not model.has_strengths(data):
        return learner
    if options.k is None:
        return model.with_tuned_k(learner, data, key)
    if isinstance(k := _k(options.k), dict) and options.against:
        k = {name: own for name, own in k.items() if name in _with_strength(data)}
    return learner.replace(**{f"{prefix}k": k for prefix in model.parts(learner)})


def _with_strength(data: Data) -> list[str]:
    return [own.name for own in data.x.schema.with_strength]  # type: ignore[union-attr]


def _require_known(k: float | dict[str, float], trained: list[Data]) -> None:
    known = [name for data in trained for name in _with_strength(data)]
    for name in k if isinstance(k, dict) else ():
        if name not in known:
            raise ValueError(f"--k names {name!r}, which no formula has. {suggestion(name, known)}")


def _k_of(learner: Learner) -> object:
    found = {prefix.rstrip("."): own.glm.k for prefix, own in model.parts(learner).items()}
    return None if all(own is None for own in found.values()) else found.get("", found)


def _thin_levels(learner: Learner, trained: list[Data]) -> list[str]:
    glm, view = next(iter(model.parts(learner).values()))
    found = (levels.thin(glm, view(own)) for own in trained)
    return list(dict.fromkeys(itertools.chain(*found)))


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


def _formulas(options: argparse.Namespace) -> list[str]:
    found = [options.formula, *(_completed(options, own, "--against") for own in options.against)]
    if len({"".join(own.split()) for own in found}) < len(found):
        raise ValueError("--against repeats a formula. Name each once.")
    return found


def _completed(options: argparse.Namespace, formula: str, option: str) -> str:
    """With the response, which may be left out."""
    response, (given, _, terms) = response_of(options.formula), formula.rpartition("~")
    if given.split() not in ([], response.split()):
        raise ValueError(f"{option} must have the formula's response, {response}.")
    return f"{response} ~ {terms.strip()}"


def _sources(
    options: argparse.Namespace,
    frame: pd.DataFrame,
    splits: list[loading.Split],
    learner: Learner,
    key: Array,
) -> tuple[list[Source], str]:
    """One for each formula, and a description."""
    if options.truth is None:
        _, train, test = splits[0]
        heading = (
            f"Bootstrap of {loading.rows(train)} rows, scored on {loading.held(test, options)}."
        )
        return [Bootstrap(own.train, own.test) for own in splits], heading
    if options.test is not None:
        raise ValueError("--truth simulates on all the rows, so it takes no --test.")
    known = loading.data(frame, options, formula := _completed(options, options.truth, "--truth"))
    truth = learner.replace(**{f"{prefix}penalty": 0 for prefix in model.parts(learner)})
    if model.has_strengths(known):
        truth = model.with_tuned_k(truth, known, key)
    world = Simulation.from_model(fitted := truth.fit(known), known)
    heading = f"Simulation on {loading.rows(known)} rows from the fit of {formula}."
    if fitted.family.has_unit_dispersion:
        excess = float(fitted.summary(known).overdispersion)
        heading += (
            f" The real rows have {excess:.1f} times the variance that this family draws, so it "
            "understates noise and variance."
        ) * (excess > _MUCH_OVERDISPERSION)
    return [world.replace(x=own.whole.x) for own in splits], heading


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
