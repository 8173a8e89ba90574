"""Run two studies on generated data."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.blocks import dot
from bvjax._core.families import Poisson
from bvjax._learners.glm import GLM
from bvjax._learners.polynomial import Polynomial
from bvjax._results.sweep import Sweep
from bvjax._sources.simulation import Simulation
from bvjax._verbs.decompose import sweep

_POLICIES, _TERRITORIES = 20_000, 30


def run(options: argparse.Namespace) -> None:
    key = jax.random.key(options.seed)
    print("Polynomials fitted to 30 noisy points of a curve.")
    print("A higher degree trades bias for variance, while the training error only falls.\n")
    print(polynomial_study(key), end="\n\n", flush=True)
    print(f"A Poisson GLM of claim frequency: {_POLICIES:,} policies, {_TERRITORIES} territories.")
    print(
        "A penalty shrinks the noisy territory effects, until its bias costs more than it saves.\n"
    )
    print(portfolio_study(key))


def polynomial_study(key: Array) -> Sweep:
    def curve(x: Array) -> Array:
        return jnp.sin(4 * x + 0.6)

    world = Simulation(curve, np.linspace(-1, 1, 30), dispersion=0.25)
    return sweep(Polynomial(), world, {"degree": range(1, 11)}, key=key, replicates=100_000)


def portfolio_study(key: Array) -> Sweep:
    penalties = {"penalty": [0.1, 10, 30, 100, 1000]}
    return sweep(GLM(Poisson()), motor_portfolio(), penalties, key=key, replicates=200)


def motor_portfolio() -> Simulation:
    """Young drivers and powerful cars claim more often, and territories differ a little."""
    rng = np.random.default_rng(0)
    youth = np.exp(-(rng.uniform(18, 80, _POLICIES) - 18) / 10)
    power = rng.normal(size=_POLICIES)
    territory = np.eye(_TERRITORIES)[rng.integers(_TERRITORIES, size=_POLICIES)]
    x = np.column_stack([youth / youth.std(), power, territory])
    effects = np.concatenate([[0.25, 0.15], rng.normal(0, 0.15, _TERRITORIES)])
    exposure = rng.uniform(0.1, 1, _POLICIES)
    return Simulation(
        lambda x: 0.08 * jnp.exp(dot(x, effects)), x, family=Poisson(), weight=exposure
    )
