"""Bases for linear learners."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import REAL, Numbers, as_count, as_floats, as_points, as_setting, is_traced


def legendre(degree: int, domain: Numbers = (-1.0, 1.0)) -> Callable[[Numbers], Array]:
    """The Legendre polynomials of degrees 1 to `degree` in one variable, as a `basis`.

    They are orthogonal on `domain`, a pair (low, high). The intercept is the learner's.
    """
    ends = as_setting(domain, "domain", REAL)
    if ends.shape != (2,) or not (is_traced(ends) or ends.tolist()[0] < ends.tolist()[1]):
        raise ValueError(f"`domain` must be a pair (low, high) with low < high, not {domain!r}.")
    return jax.tree_util.Partial(_of_degree(as_count(degree, "degree", least=0, most=20_000)), ends)


@functools.cache  # one function for each degree, so that equal bases compile once
def _of_degree(degree: int) -> Callable[[Array, Numbers], Array]:
    def legendre(domain: Array, x: Numbers) -> Array:
        x, (low, high) = as_points(x, "x"), as_floats(domain, "domain")
        if x.shape[1:] not in [(), (1,)]:
            raise ValueError(f"bv.legendre takes one variable, but `x` has shape {x.shape}.")
        t = 2 * (x.reshape(len(x)) - low) / (high - low) - 1

        def advance(pair: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], Array]:
            before, last = pair
            return (last, ((2 * n + 1) * t * last - n * before) / (n + 1)), last

        return jax.lax.scan(advance, (jnp.ones_like(t), t), jnp.arange(1.0, degree + 1))[1].T

    return legendre
