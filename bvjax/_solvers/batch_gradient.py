"""One pass over a shared design, for a batch of coefficients along the last axis."""

import jax.numpy as jnp
from jax import Array

from bvjax._base.pytree import evolve
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import Block, dot, fold_blocks, inner
from bvjax._solvers.columns import Columns
from bvjax._solvers.problem import Problem

_CELLS_PER_BLOCK = 2**17


def in_float32(problem: Problem[Columns]) -> Problem[Columns]:
    """With `y` in float32, the type that `batch_gradient` then uses. The design is not copied."""
    data = problem.data
    return evolve(problem, data=evolve(data, y=data.y.astype(jnp.float32)))


def batch_gradient(problem: Problem[Columns], coef: Array) -> tuple[Array, Array]:
    """The gradient of all but `l1`, and the curvature in each coded level."""
    columns = problem.data.x
    dtype = problem.data.y.dtype
    size, likelihood, l2 = columns.width, problem.likelihood, problem.penalty.l2[:, None]
    slopes, effects = coef[:size].astype(dtype), coef[size:].astype(dtype)
    with_unseen = jnp.pad(effects, ((0, 1), (0, 0)))

    def add_block(sums: list[Array], block: Block) -> list[Array]:
        rows = block.of(problem.data)
        weight = jnp.where(block.fresh, rows.weight.astype(dtype), 0)
        z, y = rows.x.z.astype(dtype), rows.y
        offset = jnp.zeros((), dtype) if rows.offset is None else rows.offset.astype(dtype)

        def weighted(values: Array) -> Array:
            return jnp.where(weight > 0, weight * values, 0)

        if not columns.levels:
            y, weight, offset = map(jnp.atleast_2d, (y, weight, offset))
            score = weighted(likelihood.score(y, dot(slopes.T, z) + offset))
            return [sums[0] + inner(z, score), *sums[1:]]
        # With replicates last, a row reads and adds to its level's in whole vectors.
        (codes,) = rows.x.codes
        y, weight, offset = (jnp.atleast_2d(v).T for v in (y, weight, offset))
        eta = dot(z.T, slopes) + jnp.take(with_unseen, codes, axis=0, mode="clip") + offset
        parts = [weighted(of(y, eta)) for of in (likelihood.score, likelihood.observed_curvature)]
        by_level = (
            old.at[codes].add(new, mode="drop") for old, new in zip(sums[1:], parts, strict=True)
        )
        return [sums[0] + dot(z, parts[0]), *by_level]

    blank = [jnp.zeros_like(coef[:size]), jnp.zeros_like(effects), jnp.zeros_like(effects)]
    most = max(block_size(_CELLS_PER_BLOCK) // (size + coef.shape[1]), 1024)
    dense, by_level, curvature = fold_blocks(add_block, blank, columns.z.shape[1], most)
    return jnp.vstack([dense, by_level]) + l2 * coef, jnp.maximum(curvature, 0) + l2[size:]
