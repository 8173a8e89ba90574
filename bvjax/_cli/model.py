"""The GLM that the commands fit."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from bvjax._base.status import FitError
from bvjax._cli.arguments import family_of, response_of
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._families.families import Poisson
from bvjax._host.tables import printable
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

    def rows(self, data: Data) -> Data:
        """Its `view`, less the rows that have no weight there: most, for a severity."""
        if (own := self.view(data)) is data or not np.asarray(own.weight).any():
            return own
        return own.take(np.asarray(own.weight) > 0)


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
    for prefix, part in parts(learner).items():
        k = tune_k(part.glm, part.rows(data), key).learner.k
        learner = learner.replace(**{f"{prefix}k": k})
    return learner


def described(options: argparse.Namespace, learner: Learner) -> str:
    """The model, in a sentence or two."""
    response, family = response_of(options.formula), family_of(options)
    unit = f"unit of {options.exposure}" if options.exposure else "row"
    roles = f", weighted by {options.weight}" * bool(options.weight)
    name = str(family).replace("()", "")
    roles += f", with {options.offset} as its offset" * bool(options.offset)
    if isinstance(learner, GLM):
        link = learner.likelihood.link_name
        return f"A GLM of {response} for each {unit}{roles}: {name}, with the {link} link."
    return (
        f"Frequency × severity{roles}: a Poisson GLM of {options.claims} for each {unit}, times "
        f"a GLM of the mean claim ({name}). {response} is read as the total cost of a "
        "row's claims."
    )


def introduction(options: argparse.Namespace, learner: Learner, method: str) -> str:
    """For the terminal. With --claims the response is easily misread, so the model is described."""
    paragraphs = [described(options, learner), method] if options.claims else [method]
    return "\n\n".join(map(printable, paragraphs))


def has_strengths(data: Data) -> bool:
    return isinstance(data.x, Design) and bool(data.x.schema.with_strength)


def tune_k(learner: GLM, data: Data, key: Array, by: str = "folds") -> Tuning[GLM]:
    try:
        return tune(learner, CRITERIA[by][0](data), "k", key=key)
    except FitError:
        learner.replace(k=1).fit(data)  # may raise, and name the columns
        raise
