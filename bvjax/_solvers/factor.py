"""Cholesky's factorization, skipping the columns that depend on earlier ones.

It is plain JAX because LAPACK has no such rule, and because several batched LAPACK calls in one
program can deadlock XLA's CPU back end.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from bvjax._core.blocks import dot
from bvjax._core.pytree import Pytree

# A pivot is rounding noise when it is within this many ulps of the terms that cancelled in it.
NOISE_ULPS = 256


class Factor(Pytree):
    """H = root·rootᵀ and whiteningᵀ·H·whitening = I, over the columns that were kept."""

    root: Float[Array, "k k"]
    whitening: Float[Array, "k k"]
    kept: Bool[Array, " k"]

    def solve(self, vector: Array) -> Array:
        return dot(self.whitening, dot(vector, self.whitening))


def factorize(matrix: Float[Array, "k k"], allowed: Bool[Array, " k"] | bool = True) -> Factor:
    """Factorize a symmetric matrix in column order, over the `allowed` columns."""
    size = len(matrix)
    columns, allowed = jnp.arange(size), jnp.broadcast_to(allowed, size)
    noise = NOISE_ULPS * jnp.finfo(matrix.dtype).eps * jnp.abs(jnp.diagonal(matrix))

    # Row j holds column j of the matrix beside column j of the transformation so far.
    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, scales = state
        row = table[j]
        kept = allowed[j] & (row[j] > jnp.sum(row[size:] ** 2 * noise))
        inverse = jnp.where(kept, 1 / row[j], 0)
        multiples = jnp.where(columns > j, row[:size] * inverse, 0)
        return table - multiples[:, None] * row, jnp.where(columns == j, jnp.sqrt(inverse), scales)

    start = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    table, scales = lax.fori_loop(0, size, eliminate, (start, jnp.zeros_like(noise)))
    table = jnp.where(scales[:, None] > 0, table * scales[:, None], 0)
    return Factor(jnp.triu(table[:, :size]).T, table[:, size:].T, scales > 0)


def exceeds_rounding(gradient: Array, diagonal: Array, size: Array) -> Array:
    """Whether entries of a gradient Xᵀr are more than rounding.

    `diagonal` is that of XᵀX, and `size` the norm of the terms that cancel in r.
    """
    eps = jnp.finfo(gradient.dtype).eps
    return ~(jnp.abs(gradient) <= eps**0.7 * size * jnp.sqrt(jnp.abs(diagonal)))


def hides_curvature(
    curvature: Callable[[Array], Array],
    solve: Callable[[Array], Array],
    diagonal: Array,
    ask: Array,
) -> Array:
    """Whether the directions that `solve` leaves out are not truly flat, if we `ask`.

    XᵀX cannot tell a dependent column from one within √eps of it, such as the square of a
    calendar year. `curvature(v)`, which computes Xᵀ(Xv) from the data, can.
    """
    uneven = jnp.sqrt(jnp.arange(2, len(diagonal) + 2))  # so that columns do not cancel
    probe = jnp.where(diagonal > 0, uneven * lax.rsqrt(diagonal), 0)

    def project(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        vector = state[0]
        image = curvature(vector)
        limit = jnp.finfo(image.dtype).eps ** 1.4 * dot(vector**2, diagonal)
        return vector - solve(image), dot(vector, image) > limit

    return lax.fori_loop(0, jnp.where(ask, 5, 0), project, (probe, jnp.array(False)))[1]
