"""Many GLM fits on one design, for the price of two matrix products a pass.

Every replicate starts at the fit to the pooled data, in coordinates where the pooled Hessian is
the identity, and BFGS learns the rest. That needs no Hessian of its own. A replicate is accepted
only if its gradient vanishes and its curvature is near the pooled one; Newton's method takes the
others, and so gives every diagnosis.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from bvjax._core.arrays import finite_or_zero
from bvjax._core.blocks import Block, dot, fold_blocks, inner, map_blocks, once, total, vmap_axes
from bvjax._core.data import Data
from bvjax._core.pytree import Pytree, evolve
from bvjax._core.status import Status
from bvjax._solvers.factor import Factor, factorize
from bvjax._solvers.newton import newton
from bvjax._solvers.problem import ROWS_PER_BLOCK, Problem, Solution, Standardized, gram

_MAX_PASSES = 24
_POOLED_REPLICATES = 64
_CELLS_PER_BLOCK = 2**17
_WITNESSES_PER_COLUMN = 16
# The least share of the pooled curvature that a replicate may have, in any direction.
_LEAST_CURVATURE = 0.01


class Pilot(Pytree):
    """The fit to pooled data, and what replicates can borrow from it.

    The witnesses are a few rows, sampled by leverage. Scaled as they are, their Gram matrix under
    a replicate's weights estimates its whitened Hessian, and is singular whenever that is.
    """

    solution: Solution
    factor: Factor
    witness_rows: Int[Array, " witnesses"]
    witnesses: Float[Array, "p+1 witnesses"]


class _Search(NamedTuple):
    """BFGS in whitened coordinates, with replicates along the last axis."""

    position: Float[Array, "k r"]
    step: Float[Array, "k r"]  # the one that led to `position`
    gradient: Float[Array, "k r"]  # before that step
    inverse: Float[Array, "k k r"]
    error: Float[Array, " r"]  # the step's size, in tolerances; NaN once abandoned
    passes: Int[Array, ""]


def pilot(problem: Problem, design: Standardized) -> Pilot:
    solution, factor = newton(problem, design)
    _, weight, eta = problem.at(problem.data, dot(solution.coef, design.z))
    curvature = problem.likelihood.expected_curvature(eta)
    rows, copies = jnp.arange(len(weight)), jnp.ones_like(weight)
    if len(rows) > (wanted := _WITNESSES_PER_COLUMN * len(solution.coef)):

        def add_lengths(lengths: Array, block: Block) -> Array:
            whitened = dot(factor.whitening.T, block.of(design.z))
            return block.add(lengths, dot(jnp.ones(len(whitened)), whitened**2))

        lengths = fold_blocks(add_lengths, jnp.zeros_like(weight), len(rows), ROWS_PER_BLOCK)
        leverage = finite_or_zero(weight * curvature * lengths)
        spacing = leverage.sum() / wanted
        rows = jnp.searchsorted(jnp.cumsum(leverage), (jnp.arange(wanted) + 0.5) * spacing)
        copies = spacing / leverage[rows]
    witnesses = dot(factor.whitening.T, design.z[:, rows]) * jnp.sqrt(curvature[rows] * copies)
    return Pilot(solution, factor, rows, finite_or_zero(witnesses))


def pool(problem: Problem, varies: Data, size: int) -> Problem:
    """One problem with the mean data of a batch. `varies` says which leaves are batched."""
    # A sample of the outcomes will do, but every row that any replicate weights must count.
    every = 1 if varies.prior_weight or varies.count else -(-size // _POOLED_REPLICATES)
    data = jax.tree.map(lambda leaf, each: leaf[::every] if each else leaf, problem.data, varies)

    def parts(rows: Data) -> tuple[Array, ...]:
        weight = jnp.where(rows.is_valid(problem.likelihood.family, with_x=False), rows.weight, 0)
        offset = jnp.zeros_like(weight) if rows.offset is None else rows.offset
        return weight, finite_or_zero(weight * rows.y), finite_or_zero(weight * offset)

    each = jax.vmap(parts, [vmap_axes(varies)])(data)
    weight, y, offset = (total(values) / len(values) for values in each)
    data = evolve(data, y=y / weight, prior_weight=weight, count=None)
    return evolve(
        problem, data=data if data.offset is None else evolve(data, offset=offset / weight)
    )


def solve_batch(problem: Problem, varies: Data, design: Standardized, pilot: Pilot) -> Solution:
    """Solve a batch whose leaves have a leading axis where `varies`. Its scaling is left out."""
    is_valid = functools.partial(Data.is_valid, family=problem.likelihood.family, with_x=False)
    eligible = jax.vmap(is_valid, [vmap_axes(varies)])(problem.data)
    eligible &= pilot.solution.status == Status.OK
    if varies.prior_weight or varies.count:
        eligible &= _keeps_curvature(problem, pilot)

    standardized = evolve(problem, data=evolve(problem.data, x=design.z))
    coef, converged, passes = _search(standardized, pilot, eligible)
    each = evolve(pilot.solution, coef=None, scaling=None, iterations=passes)
    each = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(coef), *leaf.shape)), each)

    def solve_one(index: Array) -> Solution:
        rows = jax.tree.map(lambda leaf, each: leaf[index] if each else leaf, problem.data, varies)
        return evolve(newton(evolve(problem, data=rows), design)[0], scaling=None)

    return _replace_where(~converged, solve_one, evolve(each, coef=coef))


def _keeps_curvature(problem: Problem, pilot: Pilot) -> Bool[Array, " r"]:
    """Whether weights leave every direction determined.

    A level missing from a resample has no gradient, and would keep its pooled coefficient.
    """
    penalty = pilot.solution.scaling.penalties(problem.penalty)
    margin = gram(pilot.factor.whitening.T, penalty) - _LEAST_CURVATURE * jnp.eye(len(penalty))
    rows = evolve(problem.data, x=None)
    weights = jax.tree.map(lambda leaf: leaf[..., pilot.witness_rows], rows).weight

    def is_definite(weight: Array) -> Array:
        kept = factorize(gram(pilot.witnesses, weight) + margin, pilot.factor.kept).kept
        return (kept == pilot.factor.kept).all()

    return map_blocks(jax.vmap(is_definite), weights, 2**18 // pilot.witnesses.size)


def _search(problem: Problem, pilot: Pilot, eligible: Array) -> tuple[Array, Array, Array]:
    """Coefficients, whether each converged, and the number of passes over the data."""
    start, whitening, root = pilot.solution.coef, pilot.factor.whitening, pilot.factor.root
    zeros = jnp.zeros((len(start), len(eligible)))
    identity = jnp.eye(len(start))[:, :, None] + zeros
    unknown = jnp.where(eligible, jnp.inf, jnp.nan)
    search = _Search(zeros, zeros, zeros, identity, unknown, jnp.int32(0))

    def coef(search: _Search) -> Array:
        return start[:, None] + dot(whitening, search.position)

    def advance(search: _Search, dtype: DTypeLike, accuracy: float) -> _Search:
        gradient = dot(whitening.T, _gradient(problem, pilot, coef(search), dtype))
        inverse, step = _quasi_newton(search, gradient)

        # Sizes are root mean squares of η, weighted by the pooled curvature.
        whitened = dot(root.T, coef(search))
        unit = _norm(whitened[1:]) + problem.likelihood.is_unitless * root[0, 0]
        error = _norm(step) / (accuracy * unit + 8 * jnp.finfo(dtype).eps * _norm(whitened) + 1e-30)
        # Curvature that collapses is the mark of separation.
        growth = jnp.sum(jnp.diagonal(inverse) - 1, axis=-1)
        error *= jnp.maximum(growth, 1)  # it may have fallen as far where no step has been
        sound = (growth < 1 / _LEAST_CURVATURE) & jnp.isfinite(error) & ~jnp.isnan(search.error)
        step, error = jnp.where(sound, step, 0), jnp.where(sound, error, jnp.nan)
        return _Search(search.position + step, step, gradient, inverse, error, search.passes + 1)

    def converge(search: _Search, dtype: DTypeLike, accuracy: float) -> _Search:
        return lax.while_loop(
            lambda search: (search.error > 1).any() & (search.passes < _MAX_PASSES),
            lambda search: advance(search, dtype, accuracy),
            search,
        )

    # Even where more is wanted, float32 is twice as fast and good enough to get close.
    search = converge(search, jnp.float32, 2e-6)
    if start.dtype == jnp.float64:
        # No secant may span two precisions, and what overflowed in float32 gets a second chance.
        search = converge(search._replace(step=zeros, error=unknown), jnp.float64, 1e-8)
    return coef(search).T, search.error <= 1, search.passes


def _gradient(problem: Problem, pilot: Pilot, coef: Float[Array, "k r"], dtype: DTypeLike) -> Array:
    narrow = coef.T.astype(dtype)

    def summand(rows: Data) -> Array:
        rows = jax.tree.map(lambda leaf: leaf.astype(dtype), rows)
        eta = dot(narrow, rows.x) + (0 if rows.offset is None else rows.offset)
        score = jnp.where(rows.weight > 0, rows.weight * problem.likelihood.score(rows.y, eta), 0)
        return inner(score, rows.x).astype(coef.dtype)

    sums = problem.data.sum_blocks(summand, max(_CELLS_PER_BLOCK // sum(coef.shape), 1024), axis=-1)
    return once(sums).T + pilot.solution.scaling.penalties(problem.penalty)[:, None] * coef


def _quasi_newton(search: _Search, gradient: Array) -> tuple[Array, Array]:
    """The BFGS update and its step. A last step that was lost in rounding teaches nothing."""
    last, change = search.step, gradient - search.gradient
    image = total(search.inverse * gradient[:, None])
    mapped = image + last  # the inverse applied to the change, as last = −inverse·old gradient
    curvature = total(last * change)
    rho = jnp.where((curvature > 0) & (search.error > 1), 1 / curvature, 0)
    other = finite_or_zero(rho * ((1 + rho * total(change * mapped)) / 2 * last - mapped))
    step = -(image + last * total(other * gradient) + other * total(last * gradient))
    return search.inverse + last[:, None] * other + other[:, None] * last, step


def _norm(vectors: Array) -> Array:
    return jnp.sqrt(total(vectors**2))


def _replace_where(pending: Array, solve: Callable[[Array], Solution], batch: Solution) -> Solution:
    """Solve the pending replicates one at a time, so that each pays only for itself."""

    def replace_next(state: tuple[Array, Solution]) -> tuple[Array, Solution]:
        pending, batch = state
        index = pending.argmax()
        batch = jax.tree.map(lambda leaves, leaf: leaves.at[index].set(leaf), batch, solve(index))
        return pending.at[index].set(False), batch

    def replace_all() -> Solution:
        return lax.while_loop(lambda state: state[0].any(), replace_next, (pending, batch))[1]

    # Without the branch, XLA hoists work out of the loop even when it never runs.
    return lax.cond(pending.any(), replace_all, lambda: batch)
