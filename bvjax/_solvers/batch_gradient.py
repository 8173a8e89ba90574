"""One pass over a shared design, for a batch of coefficients along the last axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Float, PyTree

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._core.data import Data
from bvjax._families.links import Likelihood
from bvjax._kernels.backend import block_size, whole_vectors
from bvjax._kernels.batching import vmap_axes
from bvjax._kernels.blocks import Block, fold_blocks
from bvjax._kernels.codes import look_up, with_zero
from bvjax._kernels.sums import dot, elementwise, inner, stored, thin_product
from bvjax._solvers.columns import Columns, parts_of

_FLOATS_PER_BLOCK = 2**17
_FLOATS_PER_CODED_BLOCK = 2**15


class Batch(Pytree):
    """Training sets on one design. A pass takes its precision from `y`.

    The arrays of `rows` have two axes. With codes the replicates' is last, so that a row reads and
    adds to its cell in whole vectors.
    """

    columns: Columns
    rows: Data[None]
    likelihood: Likelihood = static()

    @classmethod
    def of[X](cls, columns: Columns, data: Data[X], likelihood: Likelihood) -> Batch:
        rows = jax.tree.map(jnp.atleast_2d, data.with_x(None))
        return cls(
            columns, jax.tree.map(jnp.transpose, rows) if columns.codes else rows, likelihood
        )

    def in_float32(self) -> Batch:
        """The design is not copied."""
        return evolve(self, rows=evolve(self.rows, y=self.rows.y.astype(jnp.float32)))


def _batch_gradient(batch: Batch, coef: Float[Array, "k+levels r"]) -> tuple[Array, Array]:
    """The gradient of the deviance, and its curvature in each level.

    There may be several coefficient vectors for each training set, side by side.
    """
    columns, likelihood, dtype = batch.columns, batch.likelihood, batch.rows.y.dtype
    axis, count = 0 if columns.codes else 1, coef.shape[1]
    spare = whole_vectors(count) - count if columns.codes else 0
    expanded = jnp.pad(columns.expand(coef.T).astype(dtype), ((0, spare), (0, 0)))
    slopes, *effects = (own.T for own in parts_of(expanded, (len(columns.z), *columns.sizes)))

    tables = list(map(with_zero, effects))

    def for_each_fit(values: Array) -> Array:
        sets, values = values.shape[1 - axis], values.astype(dtype)
        if sets in (1, count + spare):
            return values
        # A product is the quickest copy. What is not finite has no weight, or fails anyway.
        copies = np.arange(count + spare) // (count // sets) == np.arange(sets)[:, None]
        values, copies = finite_or_zero(values), copies.astype(dtype)
        return dot(copies.T, values) if axis else dot(values, copies)

    def add_block(sums: PyTree, block: Block) -> PyTree:
        rows, (z, codes) = block.of(batch.rows, axis), block.of((columns.z, columns.codes))
        weight = jnp.where(jnp.expand_dims(block.fresh, 1 - axis), rows.weight.astype(dtype), 0)
        z, y, weight = z.astype(dtype), for_each_fit(rows.y), for_each_fit(weight)
        eta = 0 if rows.offset is None else for_each_fit(rows.offset)

        def weighted(values: Array) -> Array:
            return jnp.where(weight > 0, weight * values, 0)

        if not codes:
            return sums[0] + inner(z, weighted(likelihood.score(y, dot(slopes.T, z) + eta))), [], []

        def added(sums: list[Array], codes: tuple[Array, ...], values: Array) -> list[Array]:
            pairs = zip(sums, codes, strict=True)
            return [own.at[code].add(values, mode="drop") for own, code in pairs]

        z, codes, y = stored((z, codes, y))
        eta = stored(eta + thin_product(z.T, slopes) + look_up(tables, codes))
        slopes_of_loss = likelihood.score, likelihood.observed_curvature
        score, curvature = (weighted(elementwise(own, y, eta)) for own in slopes_of_loss)
        by_level = added(sums[2], codes[columns.tabled :], curvature)
        # A product of one row would miss XLA's fast routines.
        dense = dot(z if len(z) > 1 else jnp.tile(z, (2, 1)), score)[: len(z)]
        return sums[0] + dense, added(sums[1], codes, score), by_level

    zeros = list(map(jnp.zeros_like, effects))
    blank = jnp.zeros_like(slopes, coef.dtype), zeros, zeros[columns.tabled :]
    floats = block_size(_FLOATS_PER_CODED_BLOCK if columns.codes else _FLOATS_PER_BLOCK)
    most = max(floats // (len(slopes) + count), 256 if columns.codes else 1024)
    dense, by_code, curvature = fold_blocks(add_block, blank, columns.z.shape[1], most)
    gradient = columns.collect(jnp.vstack([dense, *by_code])[:, :count].T).T
    return gradient, jnp.maximum(jnp.vstack([dense[:0], *curvature])[:, :count], 0)


batch_gradient = custom_vmap(_batch_gradient)


@batch_gradient.def_vmap
def _under_several_penalties(size: int, batched: list[PyTree], batch: Batch, coef: Array) -> PyTree:
    """Further coefficients for the same training sets join the same pass."""
    if any(jax.tree.leaves(batched[0])):
        return jax.vmap(_batch_gradient, vmap_axes(batched))(batch, coef), (True, True)
    found = batch_gradient(batch, jnp.moveaxis(coef, 0, 2).reshape(coef.shape[1], -1))
    shape = coef.shape[2], size
    return tuple(jnp.moveaxis(own.reshape(len(own), *shape), 2, 0) for own in found), (True, True)
