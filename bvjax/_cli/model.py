"""The GLM that the commands fit."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from bvjax._base.status import FitError
from bvjax._cli.arguments import family_of
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._families.families import Poisson
from bvjax._learners.frequency_severity import FrequencySeverity
from bvjax._learners.glm import GLM
from bvjax._learners.learner import Learner
from bvjax._results.tuning import Tuning
from bvjax._sources.kfold import KFold
from bvjax._sources.one_fit import REML, LeaveOneOut
from bvjax._sources.source import Source
from bvjax._tuning.tune import tune

# Each source that `k` can be tuned on, and its name.
CRITERIA: dict[str, tuple[Callable[[Data], Source], str]] = {
    "folds": (KFold, "5-fold cross-validation"),
    "loo": (LeaveOneOut, "leave-one-out cross-validation"),
    "reml": (REML, "REML"),
}


def learner(options: argparse.Namespace) -> Learner:
    glm = GLM(family_of(options), link=options.link, penalty=options.penalty)
    if options.claims is None:
        return glm
    if options.link not in (None, "log"):
        raise ValueError("--claims multiplies two models, so it takes no other --link than log.")
    return FrequencySeverity(GLM(Poisson(), penalty=options.penalty), glm.replace(link="log"))


class Part(NamedTuple):
    glm: GLM
    view: Callable[[Data], Data]  # gives the rows as it is fitted to them


def parts(learner: Learner) -> dict[str, Part]:
    """Its GLMs, by the prefix of their settings."""
    if not isinstance(learner, FrequencySeverity):
        return {"": Part(cast("GLM", learner), lambda data: data)}
    return {
        f"{name}.": Part(getattr(learner, name), functools.partial(learner.data_for, name))
        for name in learner.parts
    }


def with_tuned_k(learner: Learner, data: Data, key: Array) -> Learner:
    """Each part is tuned on its own deviance."""
    for prefix, (glm, view) in parts(learner).items():
        learner = learner.replace(**{f"{prefix}k": tune_k(glm, view(data), key).learner.k})
    return learner


def thin_levels(learner: GLM, data: Data) -> list[str]:
    """The levels of plain factors that a resample can leave with every outcome on one edge."""
    assert isinstance(data.x, Design)
    schema, side, found = data.x.schema, np.asarray(learner.likelihood.boundary(data.y)), []
    for run, table, codes in zip(
        schema.runs, schema.tables, np.asarray(data.x.codes, int).clip(0).T, strict=False
    ):
        if table is not None:
            continue
        inside = ((side != edge) & (np.asarray(data.weight) > 0) for edge in (-1, 1))
        counts = np.minimum(*(np.bincount(codes, own, len(run) + 1) for own in inside))
        names = [schema.bases.get(schema.terms[run[0]], "a base"), *(schema.names[i] for i in run)]
        found += [(count, name) for count, name in zip(counts, names, strict=True) if count < 8]
    return [f"{name} ({count:.0f})" for count, name in sorted(found)]


def has_strengths(data: Data) -> bool:
    return isinstance(data.x, Design) and bool(data.x.schema.with_strength)


def tune_k(learner: GLM, data: Data, key: Array, by: str = "folds") -> Tuning[GLM]:
    try:
        return tune(learner, CRITERIA[by][0](data), "k", key=key)
    except FitError:
        learner.replace(k=1).fit(data)  # may raise, and name the columns
        raise
