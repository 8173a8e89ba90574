"""The variances of a linear model's coefficients, and the degrees of freedom that it spends."""

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._core.blocks import dot
from bvjax._solvers.hessian import Hessian, Inverse

_PROBES = 32


def variances(hessian: Hessian, inverse: Inverse, contrasts: Array) -> Array:
    """cᵀH⁻¹c for each row c, which weights the first few coefficients."""
    contrasts = jnp.pad(contrasts, ((0, 0), (0, len(hessian.l2) - contrasts.shape[1])))
    if hessian.inverts_exactly:
        return jnp.sum(dot(contrasts, inverse.whitening) ** 2, axis=1)
    return jax.lax.map(lambda c: dot(c, hessian.solve(inverse, c)), contrasts)


def variances_around(inverse: Inverse, scale: Array, share: Array) -> Array:
    """The variance of each of scale·β less their mean, which is weighted by `share`.

    It leaves out any overlap among the levels of several coded factors.
    """
    size = len(inverse.kept)
    own = jnp.sum(inverse.whitening**2, axis=1) + jnp.pad(1 / inverse.diagonal[size:], (size, 0))
    with_mean = scale * inverse.times(scale * share)
    return jnp.maximum(scale**2 * own - 2 * with_mean + dot(share, with_mean), 0)


def effective_rank(hessian: Hessian, inverse: Inverse) -> Array:
    """The trace of the hat matrix: a penalized coefficient spends only part of a degree."""
    size, l2 = len(inverse.kept), hessian.l2
    shrinkage = dot(l2, inverse.whitening**2).sum() + jnp.sum(l2[size:] / inverse.diagonal[size:])
    if not hessian.inverts_exactly:
        # What the overlap of large factors adds is too costly to sum, so fixed probes sample it.
        probes = jax.random.rademacher(jax.random.key(0), (_PROBES, len(l2))) * jnp.sqrt(l2)
        overlaps = jax.lax.map(
            lambda v: dot(v, hessian.solve(inverse, v) - inverse.times(v)), probes
        )
        shrinkage += overlaps.mean()
    return inverse.kept.sum() + len(l2) - size - shrinkage
