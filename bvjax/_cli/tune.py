"""Find each cred() factor's k by cross-validation, and what it gains on held-out rows."""

import argparse
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._cli import model
from bvjax._core.data import Data
from bvjax._core.links import Likelihood
from bvjax._core.status import FitError
from bvjax._core.ties import merge_ties
from bvjax._host.tables import Table, number, with_error
from bvjax._learners.glm import GLM
from bvjax._results.terms import Scoring, Term
from bvjax._verbs.deviance import deviances

_MOST_LEVELS_SHOWN = 500
# Multiples of a factor's mean Fisher weight, at which k ignores it and all but trusts it fully.
_IGNORED, _TRUSTED = 1e12, 1e-7

add_arguments = model.add_arguments


def run(options: argparse.Namespace) -> None:
    learner, data = model.learner(options), model.data(model.frame(options), options)
    if not model.has_factors(data):
        raise ValueError('The formula has no factor to tune. Mark one, as in "y ~ cred(Region)".')
    split_key, key = jax.random.split(jax.random.key(options.seed))
    train, test = data.split(split_key)
    found = model.tune_k(learner, train, key, options.groups)
    cells = merge_ties(train)[0]
    factors = _factors(found.learner, cells, test)
    figures = {
        "k": found.learner.k,
        "risk": found.risk,
        "converged": found.converged,
        "history": found.history,
        "test_deviance": _scoring(learner, test).mean(_held_out(found.learner, cells, test)),
        "factors": factors,
    }
    if options.json:
        print(json.dumps(model.plain(figures), indent=2))
        return
    print(
        f"Tuned by {model.FOLDS}-fold cross-validation on {len(train):,} rows; "
        f"{len(test):,} held out."
    )
    print(f"\n{_overview(figures).text()}")
    for name, factor in factors.items():
        print(f"\n{_levels(name, factor).text()}")


def _factors(learner: GLM, train: Data, test: Data) -> dict[str, dict[str, Any]]:
    fitted: Any = learner.fit(train)
    scoring = _scoring(learner, test)
    tuned, credibilities, k = _held_out(learner, train, test), fitted.summary(train).z, learner.k
    assert isinstance(k, dict)
    is_log = learner.likelihood.link_name == "log"

    def gain(name: str, multiple: float) -> tuple[float, float]:
        z = np.asarray(credibilities[name])
        weight = float(np.mean(k[name] * z / (1 - z)))
        other = learner.replace(k=k | {name: multiple * weight})
        try:
            difference = _held_out(other, train, test) - tuned
        except FitError:
            return math.nan, math.nan
        return float(scoring.mean(difference)), float(scoring.standard_error(difference))

    def factor(name: str) -> dict[str, Any]:
        ignoring = gain(name, _IGNORED)
        is_endless = _rules_out_an_outcome(learner.likelihood, train, test, name)
        trusting = (math.inf, math.nan) if is_endless else gain(name, _TRUSTED)
        effects = fitted.effects[name]
        return {
            "k": k[name],
            "levels": fitted.levels[name],
            "z": credibilities[name],
            **({"relativities": jnp.exp(effects)} if is_log else {"effects": effects}),
            "gain_over_ignoring": ignoring[0],
            "gain_over_trusting": trusting[0],
            "se": {"gain_over_ignoring": ignoring[1], "gain_over_trusting": trusting[1]},
        }

    return {name: factor(name) for name in credibilities}


def _rules_out_an_outcome(likelihood: Likelihood, train: Data, test: Data, name: str) -> bool:
    """Whether a level with no claims, which full trust gives none, has one that was held out."""

    def has_other(rows: Any, edge: int) -> np.ndarray:
        factor = next(factor for factor in rows.x.schema.factors if factor.name == name)
        is_other = (likelihood.pull(rows.y) != edge) & (rows.weight > 0)
        return np.bincount(rows.x.codes_of(factor), is_other, len(factor) + 1) > 0

    is_seen = has_other(train, edge=2)
    return any(
        (is_seen & ~has_other(train, edge) & has_other(test, edge)).any() for edge in (-1, 1)
    )


def _scoring(learner: GLM, test: Data) -> Scoring:
    return Scoring(learner.family, test.weight, groups=test.groups, is_sample=True)


def _held_out(learner: GLM, train: Data, test: Data) -> Term:
    return Term(_deviances(learner.fit(train), test), jnp.zeros(0))


@jax.jit
def _deviances(fitted: Any, test: Data) -> Array:
    return deviances(fitted.family, fitted.mean, test)


def _overview(figures: dict[str, Any]) -> Table:
    def gain(factor: dict[str, Any], name: str) -> str:
        if math.isinf(factor[name]):
            return "infinite"
        return " ± ".join(with_error(factor[name], factor["se"][name]))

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
    notes = [
        f"Mean deviance {number(float(figures['risk']))} in cross-validation and "
        f"{number(float(figures['test_deviance']))} held out. A gain is the fall in the latter "
        "from Z = 0 or Z = 1 for that factor, the others staying as tuned."
    ]
    notes += [] if figures["converged"] else ["The search did not converge. Its best k is shown."]
    header = ["factor", "levels", "k", "gain over ignoring", "gain over trusting"]
    return Table("Credibility", header, rows, notes)


def _levels(name: str, factor: dict[str, Any]) -> Table:
    kind = "relativities" if "relativities" in factor else "effects"
    z, values = np.asarray(factor["z"]), np.asarray(factor[kind])
    shown = np.sort(np.argsort(-z, kind="stable")[:_MOST_LEVELS_SHOWN])
    labels = [
        ":".join(map(str, own)) if isinstance(own, tuple) else str(own) for own in factor["levels"]
    ]
    rows = [[labels[i], f"{z[i]:.3f}", f"{values[i]:#.4g}"] for i in shown]
    notes = [f"These are the most credible of {len(z):,} levels. --json gives all."]
    header = ["level", "Z", "relativity" if kind == "relativities" else "effect"]
    return Table(
        f"{name}: k = {number(float(factor['k']))}", header, rows, notes * (len(z) > len(shown))
    )
