"""Find the k of each cred(), ordered() or smooth() term, and test it on held-out rows."""

import argparse
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bvjax._base.status import FitError
from bvjax._cli import arguments, loading, model, results
from bvjax._cli.output import show, show_json
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._core.ties import merge_ties
from bvjax._engine.threads import beside
from bvjax._families.family import Family
from bvjax._families.links import Likelihood
from bvjax._host.tables import Table, number, plus_minus
from bvjax._kernels import bits
from bvjax._kernels.compiling import numpy_if_small, one_off_jit
from bvjax._learners.glm import GLM
from bvjax._report.page import Page
from bvjax._results.terms import Scoring, Term
from bvjax._sources.bootstrap import Bootstrap
from bvjax._verbs.decompose import decompose
from bvjax._verbs.deviance import deviances

_REPLICATES = 200  # of the bootstrap in a report
# Multiples of a factor's mean Fisher weight, at which k ignores it and all but trusts it fully.
_IGNORED, _TRUSTED = 1e12, 1e-7


class _Found(NamedTuple):
    figures: dict[str, Any]
    levels: list[Table]  # of each factor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_arguments(parser)
    parser.add_argument("--by", choices=model.CRITERIA, default="folds", help="default folds")


def run(options: argparse.Namespace) -> Page | None:
    learner, (frame, is_held) = model.learner(options), loading.frame(options)
    if not model.has_strengths(data := loading.data(frame, options)):
        raise ValueError('The formula has no factor to tune. Mark one, as in "y ~ cred(Region)".')
    split_key, key = bits.split(jax.random.key(options.seed), 2)
    _, train, test = rows = loading.split(data, is_held, split_key)
    found = {
        prefix: _tune(part.glm, part.rows(train), part.rows(test), key, options.by)
        for prefix, part in model.parts(learner).items()
    }
    learner = learner.replace(**{f"{prefix}k": own.figures["k"] for prefix, own in found.items()})
    heading = (
        f"Tuned by {model.CRITERIA[options.by][1]} on {loading.rows(train)} rows; "
        f"{loading.held(test, options)}."
    )

    def titled(prefix: str, tables: Iterable[Table]) -> list[Table]:
        part = f", for the {prefix.rstrip('.')}" * bool(prefix)
        return [dataclasses.replace(own, title=own.title + part) for own in tables]

    overview = [
        table
        for prefix, own in found.items()
        for table in titled(prefix, _overview(own.figures, options.by))
    ]
    if options.json:
        figures = {prefix.rstrip("."): own.figures for prefix, own in found.items()}
        show_json(figures.get("", figures))
    else:
        levels = (table for prefix, own in found.items() for table in titled(prefix, own.levels))
        show(
            model.introduction(options, learner, heading),
            *(table.text() for table in (*overview, *levels)),
        )
    result = None
    if options.report is not None:
        with warnings.catch_warnings(), results.compiling(options, learner, data):
            warnings.filterwarnings("ignore", ".*replicates failed")  # the page says so
            result = decompose(learner, Bootstrap(train, test), key=key, replicates=_REPLICATES)
    heading += " The error is split by a bootstrap, at the tuned k."
    finding = " ".join(_finding(own.figures, prefix.rstrip(".")) for prefix, own in found.items())
    chosen = results.Chosen(options.formula, learner, rows)
    return results.write(options, result, chosen, heading, overview, finding.strip())


def _finding(figures: dict[str, Any], part: str) -> str:
    """Whether each factor earns its place."""
    sentences = []
    for name, own in figures["factors"].items():
        gain, error = own["gain_over_ignoring"], own["se"]["gain_over_ignoring"]
        if not math.isnan(gain):
            verdict = "more than chance explains" if abs(gain) > 2 * error else "as chance might"
            sentences.append(
                f"Giving {name} credibility{f' in the {part}' * bool(part)}, rather than ignoring "
                f"it, {'lowers' if gain >= 0 else 'raises'} the held-out deviance by "
                f"{plus_minus(abs(gain), error)}, {verdict}."
            )
    return " ".join(sentences)


def _tune(learner: GLM, train: Data, test: Data, key: Array, by: str) -> _Found:
    cells, features = merge_ties(train)[0], learner.features(train.x)

    def rate(learner: GLM) -> tuple[np.ndarray, dict[str, Rating], dict[str, Array]]:
        fitted: Any = learner.fit(cells)
        summary = fitted.summary(train)
        return _held_out(fitted, test), fitted.credibility_tables(train, summary), summary.df

    # Any k compiles what the tuned one will need.
    names = [*(own.name for own in features.factors), *(own.name for own in features.curves)]
    with beside(functools.partial(rate, learner.replace(k=dict.fromkeys(names, 100.0)))):
        found = model.tune_k(learner, train, key, by)
    tuned, ratings, df = rate(found.learner)
    k = found.learner.setting("k")
    figures = {
        "k": k,
        "risk": found.risk,
        "converged": found.converged,
        "history": found.history,
        "test_deviance": _mean_and_error(learner.family, test, tuned)[0],
        "factors": _factors(found.learner, ratings, tuned, cells, test),
        "curves": {own.term: {"k": k[own.name], "df": df[own.term]} for own in features.curves},
    }
    return _Found(figures, [rating.table() for rating in ratings.values()])


def _factors(
    learner: GLM, ratings: dict[str, Rating], tuned: np.ndarray, train: Data, test: Data
) -> dict[str, dict[str, Any]]:
    k = learner.k
    assert isinstance(k, dict)

    def gain(name: str, multiple: float) -> tuple[float, float]:
        z = np.asarray(ratings[name].z)
        weight = float(k[name]) * np.mean(z / (1 - z))
        other = learner.replace(k=k | {name: multiple * weight})
        try:
            difference = _held_out(other.fit(train), test) - tuned
        except FitError:
            return math.nan, math.nan
        mean, error = _mean_and_error(learner.family, test, difference)
        return float(mean), float(error)

    def factor(name: str) -> dict[str, Any]:
        ignoring = gain(name, _IGNORED)
        is_endless = _rules_out_an_outcome(learner.likelihood, train, test, name)
        trusting = (math.inf, math.nan) if is_endless else gain(name, _TRUSTED)
        rating = ratings[name]
        return {
            "k": k[name],
            "levels": rating.levels,
            "z": rating.z,
            "relativities" if rating.unit == "relativity" else "effects": rating.estimate,
            "gain_over_ignoring": ignoring[0],
            "gain_over_trusting": trusting[0],
            "se": {"gain_over_ignoring": ignoring[1], "gain_over_trusting": trusting[1]},
        }

    return {name: factor(name) for name in ratings}


def _rules_out_an_outcome(likelihood: Likelihood, train: Data, test: Data, name: str) -> bool:
    """Whether a level with no claims, which full trust gives none, has one that was held out."""

    train, test = jax.device_get((train, test))

    def has_any(rows: Any, chosen: Any = True) -> np.ndarray:
        factor = next(factor for factor in rows.x.schema.factors if factor.name == name)
        return np.bincount(rows.x.codes_of(factor), chosen & (rows.weight > 0), len(factor) + 1) > 0

    def is_ruled_out(edge: int) -> np.ndarray:
        seen, held = (has_any(rows, likelihood.boundary(rows.y) != edge) for rows in (train, test))
        return has_any(train) & ~seen & held

    return bool((is_ruled_out(-1) | is_ruled_out(1)).any())


def _held_out(fitted: Model, test: Data) -> np.ndarray:
    return np.asarray(_deviances(fitted, test))


@one_off_jit
def _deviances(fitted: Model, test: Data) -> Array:
    return deviances(fitted.family, fitted.mean, test)


@numpy_if_small
def _mean_and_error(family: Family, test: Data, pointwise: Array) -> tuple[Array, Array]:
    scoring = Scoring(family, test.weight, groups=test.groups, is_sample=True)
    term = Term(pointwise, pointwise[:0])
    return scoring.mean(term), scoring.standard_error(term)


def _overview(figures: dict[str, Any], by: str) -> list[Table]:
    def gain(factor: dict[str, Any], name: str) -> str:
        if math.isinf(factor[name]):
            return "infinite"
        return plus_minus(factor[name], factor["se"][name])

    rows = [
        [
            name,
            f"{len(own['levels']):,}",
            number(float(own["k"])),
            gain(own, "gain_over_ignoring"),
            gain(own, "gain_over_trusting"),
        ]
        for name, own in figures["factors"].items()
    ]
    curves = [
        [term, *map(number, map(float, own.values()))] for term, own in figures["curves"].items()
    ]
    risk, held = (number(float(figures[name])) for name in ("risk", "test_deviance"))
    inside = "" if by == "reml" else f"{risk} in cross-validation and "
    gains = (
        " A gain is the fall in the held-out one from Z = 0 or Z = 1 for that factor, "
        "the others staying as tuned."
    )
    notes = [f"Mean deviance {inside}{held} held out.{gains * bool(rows)}"]
    notes += [] if figures["converged"] else ["The search did not converge. Its best k is shown."]
    header = ["factor", "levels", "k", "gain over ignoring", "gain over trusting"]
    tables = [
        Table("Curves", ["term", "k", "degrees of freedom"], curves, [] if rows else notes),
        Table("Credibility", header, rows, notes),
    ]
    return [table for table in tables if table.rows]
