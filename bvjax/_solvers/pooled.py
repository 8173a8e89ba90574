"""The fit to pooled data, and what replicates on the same design can borrow from it."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import Block, dot, fold_blocks, map_blocks, total, vmap_axes
from bvjax._solvers.columns import ROWS_PER_BLOCK, Inputs, Standardized, gram
from bvjax._solvers.factor import Factor, factorize
from bvjax._solvers.newton import newton
from bvjax._solvers.problem import Problem, Solution

_POOLED_REPLICATES = 64
_SAMPLE_ROWS_PER_COLUMN = 16
# The least share of the pooled curvature that a replicate may have, in any direction.
LEAST_CURVATURE = 0.01


class Preconditioner(Pytree):
    """The pooled Hessian, over the dense columns.

    The leverage sample is a few scaled rows, drawn by leverage. Their Gram matrix under a
    replicate's weights estimates its whitened Hessian, and is singular whenever that is.
    """

    matrix: Float[Array, "k k"]
    factor: Factor
    is_clear: Bool[Array, ""]  # whether the pooled fit succeeded, and this matrix resolves it
    sample_rows: Int[Array, " sampled"]
    leverage_sample: Float[Array, "k sampled"]
    directions: Float[Array, "k+levels k"]  # the whitening, with any levels kept at their best

    @classmethod
    def of(
        cls, problem: Problem, design: Standardized, fit: Solution, matrix: Array
    ) -> Preconditioner:
        z, factor = design.dense.z, factorize(matrix, ~fit.aliased)
        _, weight, eta = problem.at(problem.data, design.columns.times(fit.coef))
        curvature = problem.likelihood.expected_curvature(eta)
        directions, is_clear = factor.whitening, factor.clear
        if design.columns.levels:
            # Newton's matrix is what the levels leave. Only the whole one shows a missing column.
            hessian = problem.hessian(design.scaling, design.columns, fit.coef)
            quadratic = hessian.quadratic(jnp.zeros_like(weight), jnp.zeros_like(hessian.l2))
            directions, following = quadratic.along(directions), quadratic.along(jnp.eye(len(z)))
            matrix += gram(following[len(z) :].T, quadratic.diagonal[len(z) :])
            factor = factorize(matrix, ~fit.aliased)
        rows, copies = jnp.arange(len(weight)), jnp.ones_like(weight)
        if len(rows) > (wanted := _SAMPLE_ROWS_PER_COLUMN * len(z)):

            def add_lengths(lengths: Array, block: Block) -> Array:
                return block.add(lengths, total(dot(factor.whitening.T, block.of(z)) ** 2))

            lengths = fold_blocks(
                add_lengths, jnp.zeros_like(weight), len(rows), block_size(ROWS_PER_BLOCK)
            )
            leverage = finite_or_zero(weight * curvature * lengths)
            spacing = leverage.sum() / wanted
            rows = jnp.searchsorted(jnp.cumsum(leverage), (jnp.arange(wanted) + 0.5) * spacing)
            copies = spacing / leverage[rows]
        leverage_sample = (
            dot(factor.whitening.T, z[:, rows]) * jnp.sqrt(curvature[rows] * copies)[None]
        )
        is_clear = (fit.status == Status.OK) & (is_clear & factor.clear | fit.aliased).all()
        return cls(matrix, factor, is_clear, rows, finite_or_zero(leverage_sample), directions)

    def holds_for(self, data: Data[Inputs], l2: Array) -> Bool[Array, " r"]:
        """Whether each of a batch of weights leaves every direction determined.

        A level missing from a resample has no gradient, and would keep its pooled coefficient.
        """
        margin = gram(self.factor.whitening.T, l2) - LEAST_CURVATURE * jnp.eye(len(l2))
        rows = evolve(data, x=None)
        weights = jax.tree.map(lambda leaf: leaf[..., self.sample_rows], rows).weight

        def is_definite(weight: Array) -> Array:
            clear = factorize(gram(self.leverage_sample, weight) + margin, self.factor.clear).clear
            return (clear == self.factor.clear).all()

        return map_blocks(
            jax.vmap(is_definite), weights, block_size(2**18) // self.leverage_sample.size
        )


class PooledFit(Pytree):
    """With several coded factors it has no `preconditioner`, and lends only its coefficients."""

    solution: Solution
    preconditioner: Preconditioner | None

    @classmethod
    def of(cls, problem: Problem, design: Standardized, guess: Solution | None = None) -> PooledFit:
        fit, matrix = newton(problem, design, guess)
        return cls(
            fit,
            None
            if len(design.columns.levels) > 1
            else Preconditioner.of(problem, design, fit, matrix),
        )


def pool(problem: Problem, varies: Data[Inputs], size: int) -> Problem:
    """One problem with the mean data of a batch. `varies` says which leaves are batched."""
    # A sample of the outcomes will do, but every row that any replicate weights must count.
    every = 1 if varies.prior_weight or varies.count else -(-size // _POOLED_REPLICATES)
    data = jax.tree.map(lambda leaf, each: leaf[::every] if each else leaf, problem.data, varies)

    def parts(rows: Data[Inputs]) -> tuple[Array, ...]:
        weight = jnp.where(rows.is_valid(problem.likelihood.family, with_x=False), rows.weight, 0)
        offset = jnp.zeros_like(weight) if rows.offset is None else rows.offset
        return weight, finite_or_zero(weight * rows.y), finite_or_zero(weight * offset)

    each = jax.vmap(parts, [vmap_axes(varies)])(data)
    weight, y, offset = (total(values) / len(values) for values in each)
    data = evolve(data, y=y / weight, prior_weight=weight, count=None)
    return evolve(
        problem, data=data if data.offset is None else evolve(data, offset=offset / weight)
    )
