"""Drawing outcomes."""

import functools

import jax.numpy as jnp
import numpy as np

import bvjax as bv
from benchmarks.case import KEY, Case
from benchmarks.peers import by_numpy, by_vmap

_FAMILIES = {"Poisson": bv.Poisson(), "Gamma": bv.Gamma(), "Tweedie": bv.Tweedie(1.5)}


def draws(size, name, low, high):
    """Each draw has a mean of its own, between `low` and `high`."""
    rng, dispersion = np.random.default_rng(0), 1.0 if name == "Poisson" else 0.7
    mean = np.exp(rng.uniform(np.log(low), np.log(high), size))
    on_device, family = jnp.asarray(mean), _FAMILIES[name]
    numpy = {
        "Poisson": lambda: rng.poisson(mean),
        "Gamma": lambda: mean * dispersion * rng.standard_gamma(1 / dispersion, size),
        "Tweedie": lambda: by_numpy.tweedie(rng, mean, dispersion, 1.5),
    }[name]

    def checked(draw):
        squares = (np.asarray(draw()) - mean) ** 2 / (dispersion * mean**family.power)
        assert abs(squares.mean() - 1) < 5 * squares.std() / size**0.5
        return draw, size

    ours = checked(lambda: family.sample(KEY, on_device, dispersion))[0]
    peers = {"NumPy": numpy, "jax.random": lambda: by_vmap.draws(name, KEY, on_device, dispersion)}
    aside = "jax.random" if name == "Poisson" else "NumPy"
    return Case(
        ours,
        size,
        {f"({n})" if n == aside else n: functools.partial(checked, peers[n]) for n in peers},
    )
