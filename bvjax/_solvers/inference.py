"""The variances of a linear model's coefficients, and the degrees of freedom that it spends."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._kernels.sums import dot, inner
from bvjax._solvers.hessian import Hessian, Inverse

_PROBES = 32


def covariance(hessian: Hessian, inverse: Inverse, contrasts: Array) -> Array:
    """C·H⁻¹·Cᵀ, where each row of C weights the first few coefficients."""
    contrasts = jnp.pad(contrasts, ((0, 0), (0, len(hessian.l2) - contrasts.shape[1])))
    if hessian.inverts_exactly:
        return inner(root := dot(contrasts, inverse.whitening), root)
    return jax.lax.map(lambda c: dot(contrasts, hessian.solve(inverse, c)), contrasts)


def variances_around(
    hessian: Hessian, inverse: Inverse, scale: Array, shares: Sequence[Array]
) -> list[Array]:
    """The variance of each of scale·β less their mean, which is weighted by each of `shares`."""
    size = len(inverse.kept)
    given_the_rest = jnp.pad(1 / inverse.diagonal[size:], (size, 0))
    if hessian.inverts_exactly:
        own = scale**2 * (jnp.sum(inverse.whitening**2, axis=1) + given_the_rest)
        with_means = (scale * inverse.times(scale * share) for share in shares)
        pairs = zip(shares, with_means, strict=True)
        return [jnp.maximum(own - 2 * each + dot(share, each), 0) for share, each in pairs]

    # Among large factors it is sampled, from fixed draws of β: all but a level's variance given
    # the others, which is known (Sidén and others, 2018).
    def draw(key: Array) -> tuple[Array, Array]:
        by_row, by_prior = (
            jnp.sqrt(own) * jax.random.rademacher(own_key, own.shape)
            for own, own_key in zip(
                (hessian.weight, hessian.l2), jax.random.split(key), strict=True
            )
        )
        coef = hessian.solve(inverse, push := hessian.columns.sums(by_row) + by_prior)
        return scale * coef, scale * (coef - given_the_rest * push)

    whole, expected = jax.lax.map(draw, jax.random.split(jax.random.key(0), _PROBES))
    centred = (expected - dot(whole, share)[:, None] for share in shares)
    return [given_the_rest + jnp.mean(own**2, axis=0) for own in centred]


def degrees_spent(hessian: Hessian, inverse: Inverse) -> Array:
    """Each column's share of the hat matrix's trace."""
    size = len(inverse.kept)
    return inverse.kept - hessian.l2[:size] * jnp.sum(inverse.whitening[:size] ** 2, axis=1)


def effective_rank(hessian: Hessian, inverse: Inverse) -> Array:
    """The trace of the hat matrix: a penalized coefficient spends only part of a degree."""
    size, l2 = len(inverse.kept), hessian.l2
    shrinkage = dot(l2, inverse.whitening**2).sum() + jnp.sum(l2[size:] / inverse.diagonal[size:])
    if not hessian.inverts_exactly:
        # What the overlap of large factors adds is too costly to sum, so fixed probes sample it.
        probes = jax.random.rademacher(jax.random.key(0), (_PROBES, len(l2))) * jnp.sqrt(l2[None])
        overlaps = jax.lax.map(
            lambda v: dot(v, hessian.solve(inverse, v) - inverse.times(v)), probes
        )
        shrinkage += overlaps.mean()
    return inverse.kept.sum() + len(l2) - size - shrinkage
