"""Cholesky's factorization, which goes on past columns that depend on earlier ones.

It is plain JAX because LAPACK has no such rule, and because several batched LAPACK calls in one
program can deadlock XLA's CPU back end.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from bvjax._base.arrays import aligned
from bvjax._base.pytree import Pytree
from bvjax._kernels.backend import unrolling
from bvjax._kernels.blocks import even_size
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, stored

# A pivot is rounding noise when it is within this many ulps of the terms that cancelled in it.
_NOISE_ULPS = 256
_ROWS_PER_PANEL = 96


class Factor(Pytree):
    """H = root·rootᵀ and whiteningᵀ·H·whitening = I, over the columns whose pivots are `clear`.

    A pivot that is lost in the noise is replaced by that noise, so its column of `whitening` is a
    long step in a direction that looks flat. Columns that were not allowed are 0.
    """

    root: Float[Array, "k k"]
    whitening: Float[Array, "k k"]
    clear: Bool[Array, " k"]

    def solve(self, vector: Array) -> Array:
        return dot(self.whitening, dot(vector, self.whitening))


def factorize(
    matrix: Float[Array, "k k"],
    allowed: Bool[Array, " k"] | bool = True,
    noise: Float[Array, " k"] | None = None,
) -> Factor:
    """Factorize a symmetric matrix, whose diagonal is uncertain by `noise`, in column order."""
    size = len(matrix)
    if noise is None:
        noise = _NOISE_ULPS * jnp.finfo(matrix.dtype).eps * jnp.abs(diagonal(matrix))
    height = even_size(size, _ROWS_PER_PANEL)
    spare = -size % height
    columns, usable = jnp.arange(size), jnp.pad(allowed & (noise > 0), (0, spare))

    def noise_in(rows: Array) -> Array:
        return jnp.multiply(*aligned(rows[..., size:] ** 2, noise)).sum(axis=-1)

    def multiples(rows: Array, j: Array, pivot: Array) -> Array:
        """How much of row j clears its column in each later row, by symmetry."""
        gain = jnp.where(usable[j] & (pivot > noise_in(rows)), 1 / pivot, 0)
        later = jnp.where(
            jnp.greater(*aligned(columns, j[..., None])), rows[..., :size] * gain[..., None], 0
        )
        return jnp.pad(later, [(0, 0)] * j.ndim + [(0, spare)])

    def eliminate_within(panel: Array, first: Array | int) -> Array:
        def eliminate(i: Array, panel: Array) -> Array:
            row, j = stored(panel[i]), first + i  # unless stored, XLA copies the whole panel
            below = multiples(row, j, row[j])
            return panel - lax.dynamic_slice_in_dim(below, first, height)[:, None] * row[None]

        return lax.fori_loop(0, height, eliminate, panel, unroll=unrolling(height))

    def eliminate_panel(number: Array, table: Array) -> Array:
        first = number * height
        panel = eliminate_within(lax.dynamic_slice_in_dim(table, first, height), first)
        own = jnp.arange(height)
        table -= dot(multiples(panel, first + own, panel[own, first + own]).T, panel)
        return lax.dynamic_update_slice_in_dim(table, panel, first, 0)

    # Row j holds column j of the matrix beside column j of the transformation so far.
    table = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    if height == size:
        table = eliminate_within(table, 0)
    else:
        padded = jnp.pad(table, ((0, spare), (0, 0)))
        table = lax.fori_loop(0, len(padded) // height, eliminate_panel, padded)[:size]

    usable, floor = usable[:size], noise_in(table)
    clear = usable & (diagonal(table) > floor)
    pivots = jnp.where(clear, diagonal(table), floor)
    upper = jnp.where(clear[:, None], jnp.triu(table[:, :size]), jnp.diag(floor))

    def scaled(rows: Array) -> Array:
        return jnp.where(usable[:, None], rows * lax.rsqrt(pivots)[:, None], 0).T

    return Factor(scaled(upper), scaled(table[:, size:]), clear)
