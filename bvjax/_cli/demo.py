"""Run two studies on generated data."""

import argparse
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._cli.output import show
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._engine.threads import beside
from bvjax._families.families import Poisson
from bvjax._host.portfolio import motor_portfolio
from bvjax._host.schema import CredTerm, Schema
from bvjax._learners.glm import GLM
from bvjax._learners.polynomial import Polynomial
from bvjax._plots.replicates import fits
from bvjax._report import sections
from bvjax._report.finding import finding
from bvjax._report.page import Page
from bvjax._results.sweep import Sweep
from bvjax._sources.simulation import Simulation
from bvjax._verbs.decompose import sweep

_CURVE = (
    "Polynomials fitted to 30 noisy points of a curve.\n"
    "A higher degree trades bias for variance, while the training error only falls."
)
_PORTFOLIO = (
    "A Poisson GLM of claim frequency: 20,000 generated policies in 22 regions.\n"
    "A higher k gives each region less credibility, until the bias costs more than it saves."
)


def run(options: argparse.Namespace) -> Page | None:
    key = jax.random.key(options.seed)
    curve = Simulation(_curve, np.linspace(-1, 1, 30), dispersion=0.25)
    columns, learner = motor_portfolio(), GLM(Poisson())
    data = Data(_design(columns), columns["ClaimNb"] / columns["Exposure"], columns["Exposure"])
    rates = jnp.asarray(columns["Frequency"])
    world = Simulation(lambda _: rates, data.x, family=Poisson(), weight=data.weight)

    def of_curve() -> Sweep:
        found = sweep(Polynomial(), curve, {"degree": range(1, 11)}, key=key, replicates=100_000)
        show(_CURVE, f"{found}\n")
        return found

    with beside(of_curve) as first:
        shrunk = sweep(learner, world, {"k": [1, 10, 30, 100, 1000]}, key=key, replicates=200)
    degrees = first.result()
    show(_PORTFOLIO, shrunk)
    if options.report is None:
        return None

    page = Page("Two studies on generated data")
    page.add("h2", "A curve")
    page.add("p", _CURVE)
    sections.decomposition(page, degrees)
    page.picture(functools.partial(fits, degrees.best_learner, curve, key=key), "The best fits")
    page.add("h2", "A motor portfolio")
    page.add("p", _PORTFOLIO)
    for paragraph in finding(shrunk):
        page.add("p", paragraph)
    sections.decomposition(page, shrunk)
    model = shrunk.best_learner.fit(data)
    sections.relativities(page, model, data, model.ratings(data))
    return page


def _curve(x: Array) -> Array:
    return jnp.sin(4 * x + 0.6)


def _design(columns: dict[str, np.ndarray]) -> Design:
    """What a formula would make, without the packages that formulas need."""
    numbers = {
        "youth": np.exp(-(columns["DrivAge"] - 18) / 10),
        "BonusMalus": columns["BonusMalus"],
        "log(Density)": np.log(columns["Density"]),
        "VehPower": columns["VehPower"],
    }
    regions, codes = np.unique(columns["Region"], return_inverse=True)
    names, zeros = tuple(numbers), np.zeros(len(numbers))
    factor = CredTerm(("Region",), tuple(regions.tolist()))
    schema = Schema(names, names, zeros, zeros + 1, (factor,), _no_frames)
    return Design.of(np.column_stack(list(numbers.values())), codes[:, None].astype("f4"), schema)


def _no_frames(*_: object) -> NoReturn:
    raise ValueError("This design has no formula, so it cannot encode a frame.")
