"""The fit to pooled data, and what replicates on the same design can borrow from it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._families.links import LEAST_SQUARES
from bvjax._kernels.backend import block_size
from bvjax._kernels.batching import vmap_axes
from bvjax._kernels.blocks import Block, fold_blocks
from bvjax._kernels.sums import dot, running_sum, total
from bvjax._solvers.batch_gradient import Batch, batch_gradient
from bvjax._solvers.columns import ROWS_PER_BLOCK, Columns, gram
from bvjax._solvers.factor import Factor, factorize
from bvjax._solvers.hessian import conjugate_gradients
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.newton import newton
from bvjax._solvers.problem import Problem, Solution
from bvjax._solvers.scaling import Standardized

_POOLED_REPLICATES = 64
_SAMPLE_ROWS_PER_COLUMN = 16
_SKETCHES = 8
_MOST_PROBING_STEPS = 100
# The least share of the pooled curvature that a replicate may have, in any direction.
LEAST_CURVATURE = 0.01


class Preconditioner(Pytree):
    """The pooled Hessian of the columns: alone, and with the largest factor's levels following.

    The leverage sample is a few rows, drawn by leverage. Their Hessian under a replicate's weights
    estimates its own, and is singular whenever that is.
    """

    matrix: Float[Array, "k k"]
    factor: Factor  # of `matrix`
    root: Float[Array, "k k"]  # of what the levels leave of it
    directions: Float[Array, "k+levels k"]  # along which that is the identity
    shrinkage: Float[Array, ""]  # the least share of a further level's curvature that is its k
    is_clear: Bool[Array, ""]  # whether the pooled fit succeeded, and this matrix resolves it
    sample_rows: Int[Array, " sampled"]
    sample_copies: Float[Array, " sampled"]  # how many rows each stands for

    @classmethod
    def of(
        cls, problem: Problem, design: Standardized, fit: Solution, matrix: Array
    ) -> Preconditioner:
        columns, size = design.columns, len(matrix)
        hessian = problem.hessian(design.scaling, columns, fit.coef, expected=True)
        factor = reduced = factorize(matrix, ~fit.aliased)
        directions, shrinkage = reduced.whitening, jnp.ones(())
        if columns.levels:
            # Newton's matrix is the Schur complement of the levels. Add them back, since only the
            # full block shows a column that a replicate lacks.
            observed = problem.hessian(design.scaling, columns, fit.coef)
            quadratic = observed.quadratic(*map(jnp.zeros_like, (hessian.weight, hessian.l2)))
            directions, following = quadratic.along(directions), quadratic.along(jnp.eye(size))
            matrix += gram(following[size:].T, quadratic.diagonal[size:])
            factor = factorize(matrix, ~fit.aliased)
            shrinkage = (hessian.l2 / quadratic.diagonal)[size + columns.levels[0] :].min(initial=1)
        is_clear = (fit.status == Status.OK) & (reduced.clear & factor.clear | fit.aliased).all()
        sample = _leverage_sample(columns.without_levels(), hessian.weight, factor.whitening)
        return cls(matrix, factor, reduced.root, directions, shrinkage, is_clear, *sample)

    def holds_for(
        self, problem: Problem, columns: Columns, l2: Array, coef: Float[Array, "r k+levels"]
    ) -> Bool[Array, " r"]:
        """Whether each of a batch of fits has curvature in every direction, near the pooled one's.

        A level missing from a resample has no gradient, and would keep its pooled coefficient.
        Against a generic vector, a system that is nearly singular has a long solution, or none.
        """
        sample, whitening = columns.take(self.sample_rows), self.factor.whitening
        rows = jax.tree.map(lambda leaf: leaf[..., self.sample_rows], problem.data.with_x(None))
        rows = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(coef), leaf.shape[-1])), rows)
        # A vector could miss a flat direction by chance, which in float32 takes two to rule out.
        count = 2 if whitening.dtype == jnp.float32 else 1
        probes = self.factor.clear[None] * _normals(count, len(whitening)).astype(whitening.dtype)

        def curvature(rows: Data[Inputs], coef: Array) -> Array:
            _, weight, eta = problem.at(rows, sample.times(coef))
            return weight * self.sample_copies * problem.likelihood.expected_curvature(eta)

        # A Hessian's product is the gradient of least squares, where every outcome is 0.
        weight = jnp.repeat(jax.vmap(curvature)(rows, coef), count, axis=0)
        zeros = jnp.zeros_like(self.sample_copies)
        squares = evolve(rows, y=zeros, prior_weight=weight, count=None, offset=None)
        batch = Batch.of(sample.without_levels(), squares, LEAST_SQUARES)

        def times(vectors: Array) -> Array:
            moves = dot(whitening, vectors)
            images = batch_gradient(batch, moves)[0] + l2[: len(moves), None] * moves
            return dot(whitening.T, images)

        vectors = jnp.tile(probes.T, len(coef))
        found = conjugate_gradients(times, lambda same: same, vectors, _MOST_PROBING_STEPS)
        is_short = total(found**2) <= 16 * len(whitening) + LEAST_CURVATURE**-2
        return is_short.reshape(len(coef), count).all(axis=1)


def _leverage_sample(columns: Columns, weight: Array, whitening: Array) -> tuple[Array, Array]:
    """Some rows, and how many each stands for. Among many columns, a sketch gives the leverage."""
    size, count = len(whitening), len(weight)
    if count <= (wanted := _SAMPLE_ROWS_PER_COLUMN * size):
        return jnp.arange(count), jnp.ones_like(weight)
    if size > 2 * _SKETCHES:
        whitening = dot(whitening, _normals(size, _SKETCHES).astype(whitening.dtype))
    by_cell, expanded = columns.by_cell, columns.expand(whitening.T)

    def add_lengths(lengths: Array, block: Block) -> Array:
        return block.add(lengths, total(block.of(by_cell).times(expanded) ** 2))

    lengths = fold_blocks(add_lengths, jnp.zeros_like(weight), count, block_size(ROWS_PER_BLOCK))
    leverage = finite_or_zero(weight * lengths)
    spacing = leverage.sum() / wanted
    rows = jnp.searchsorted(running_sum(leverage), (jnp.arange(wanted) + 0.5) * spacing)
    return rows, finite_or_zero(spacing / leverage[rows])


def _normals(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape)


class PooledFit(Pytree):
    solution: Solution
    preconditioner: Preconditioner | None  # unless no replicates follow

    @classmethod
    def of(cls, problem: Problem, design: Standardized, guess: Solution | None = None) -> PooledFit:
        fit, matrix = newton(problem, design, guess)
        if problem.method.is_one_fit:
            return cls(fit, None)
        return cls(fit, Preconditioner.of(problem, design, fit, matrix))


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
