"""Many GLM fits on one design, for the price of two matrix products a pass.

Every replicate starts at the fit to the pooled data, in coordinates where the pooled Hessian is
the identity, and BFGS learns the rest. That needs no Hessian of its own. A replicate is accepted
only if its gradient vanishes and its curvature is near the pooled one; Newton's method takes the
others, and so gives every diagnosis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._core.arrays import finite_or_zero
from bvjax._core.blocks import dot, map_blocks, vmap_axes
from bvjax._core.data import Data
from bvjax._core.pytree import Pytree, evolve
from bvjax._core.status import Status
from bvjax._solvers.factor import Factor, factorize
from bvjax._solvers.newton import newton
from bvjax._solvers.problem import ROWS_PER_BLOCK, Problem, Solution, gram

_MAX_PASSES = 24
_CELLS_PER_BLOCK = 2**16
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
    witnesses: Float[Array, "witnesses p+1"]


class _Search(NamedTuple):
    """BFGS in whitened coordinates, with replicates along the last axis."""

    position: Float[Array, "k r"]
    step: Float[Array, "k r"]  # the one that led to `position`
    gradient: Float[Array, "k r"]  # before that step
    inverse: Float[Array, "k k r"]
    error: Float[Array, " r"]  # the step's size, in tolerances; NaN once abandoned
    passes: Int[Array, ""]


def pilot(problem: Problem) -> Pilot:
    solution, factor = newton(problem, problem.scaling(problem.data.weight))

    def whitened(rows: Data) -> Array:
        z, _, _, eta = problem.at(rows, solution.scaling, solution.coef)
        return dot(z, factor.whitening) * jnp.sqrt(curvature(eta))[:, None]

    def leverage(rows: Data) -> Array:
        return finite_or_zero(rows.weight * dot(whitened(rows) ** 2, jnp.ones_like(solution.coef)))

    curvature, data = problem.likelihood.expected_curvature, problem.data
    rows, copies = jnp.arange(len(data)), jnp.ones(len(data))
    if len(data) > (wanted := _WITNESSES_PER_COLUMN * len(solution.coef)):
        leverages = map_blocks(leverage, data, ROWS_PER_BLOCK)
        spacing = leverages.sum() / wanted
        rows = jnp.searchsorted(jnp.cumsum(leverages), (jnp.arange(wanted) + 0.5) * spacing)
        copies = spacing / leverages[rows]
    witnesses = whitened(jax.tree.map(lambda leaf: leaf[rows], data)) * jnp.sqrt(copies)[:, None]
    return Pilot(solution, factor, rows, finite_or_zero(witnesses))


def pool(problem: Problem, varies: Data) -> Problem:
    """One problem with the mean data of a batch. `varies` says which leaves are batched."""

    def sums(rows: Data) -> tuple[Array, ...]:
        weight = jnp.where(rows.is_valid(problem.likelihood.family, with_x=False), rows.weight, 0)
        offset = jnp.zeros_like(weight) if rows.offset is None else rows.offset
        return weight, finite_or_zero(weight * rows.y), finite_or_zero(weight * offset)

    each = jax.vmap(sums, [vmap_axes(varies)])(problem.data)
    weight, y, offset = (values.mean(axis=0) for values in each)
    y, offset = y / weight, None if problem.data.offset is None else offset / weight
    data = evolve(problem.data, y=y, prior_weight=weight, offset=offset, count=None, groups=None)
    return evolve(problem, data=data)


def solve_batch(problem: Problem, varies: Data, pilot: Pilot) -> Solution:
    """Solve a batch whose leaves have a leading axis where `varies`. The scaling has none."""
    data = jax.tree.map(lambda leaf, each: leaf if each else leaf[None], problem.data, varies)
    data = evolve(data, x=None, groups=None)
    size = max(map(len, jax.tree.leaves(data)))
    family = problem.likelihood.family
    valid = jax.vmap(lambda rows: rows.is_valid(family, with_x=False), [vmap_axes(varies)])(
        problem.data
    )
    eligible = valid & (pilot.solution.status == Status.OK)
    if varies.prior_weight or varies.count:
        eligible &= _keeps_curvature(problem, pilot, data)

    columns = evolve(jax.tree.map(jnp.transpose, data), x=problem.data.x)
    coef, converged, passes = _search(evolve(problem, data=columns), pilot, eligible)
    each = evolve(pilot.solution, coef=None, scaling=None, iterations=passes)
    each = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape)), each)

    def solve_one(index: Array) -> Solution:
        rows = jax.tree.map(lambda leaf, each: leaf[index] if each else leaf, problem.data, varies)
        solution, _ = newton(evolve(problem, data=rows), pilot.solution.scaling)
        return evolve(solution, scaling=None)

    solutions = _replace_where(~converged, solve_one, evolve(each, coef=coef))
    return evolve(solutions, scaling=pilot.solution.scaling)


def _keeps_curvature(problem: Problem, pilot: Pilot, data: Data) -> Bool[Array, " r"]:
    """Whether weights leave every direction determined.

    A level missing from a resample has no gradient, and would keep its pooled coefficient.
    """
    penalty = pilot.solution.scaling.penalties(problem.penalty)
    margin = gram(pilot.factor.whitening, penalty) - _LEAST_CURVATURE * jnp.eye(len(penalty))
    weights = jax.tree.map(lambda leaf: leaf[:, pilot.witness_rows], data).weight

    def is_definite(weight: Array) -> Array:
        kept = factorize(gram(pilot.witnesses, weight) + margin, pilot.factor.kept).kept
        return (kept == pilot.factor.kept).all()

    return map_blocks(jax.vmap(is_definite), weights, 2**18 // pilot.witnesses.size)


def _search(problem: Problem, pilot: Pilot, eligible: Array) -> tuple[Array, Array, Array]:
    """Coefficients, whether each converged, and the number of passes over the data."""
    start, whitening, root = pilot.solution.coef, pilot.factor.whitening, pilot.factor.root
    zeros = jnp.zeros((len(start), len(eligible)))
    identity = jnp.eye(len(start))[:, :, None] + zeros
    search = _Search(zeros, zeros, zeros, identity, jnp.where(eligible, jnp.inf, jnp.nan), 0)

    def coef(search: _Search) -> Array:
        return start[:, None] + dot(whitening, search.position)

    def advance(search: _Search, dtype: type, accuracy: float) -> _Search:
        gradient = dot(whitening.T, _gradient(problem, pilot, coef(search), dtype))
        inverse = _update_inverse(search, gradient)
        step = -jnp.sum(inverse * gradient[:, None], axis=0)

        # Sizes are root mean squares of η, weighted by the pooled curvature.
        whitened = dot(root.T, coef(search))
        unit = _norm(whitened[1:]) + problem.likelihood.is_unitless * root[0, 0]
        error = _norm(step) / (accuracy * unit + 8 * jnp.finfo(dtype).eps * _norm(whitened) + 1e-30)
        # Curvature that collapses is the mark of separation.
        growth = jnp.sum(jnp.diagonal(inverse) - 1, axis=-1)
        sound = (growth < 1 / _LEAST_CURVATURE) & jnp.isfinite(error) & ~jnp.isnan(search.error)
        step, error = jnp.where(sound, step, 0), jnp.where(sound, error, jnp.nan)
        return _Search(search.position + step, step, gradient, inverse, error, search.passes + 1)

    def converge(search: _Search, dtype: type, accuracy: float) -> _Search:
        return lax.while_loop(
            lambda search: (search.error > 1).any() & (search.passes < _MAX_PASSES),
            lambda search: advance(search, dtype, accuracy),
            search,
        )

    if start.dtype == jnp.float64:
        # Single precision is twice as fast, and good enough to get close. No secant may span the
        # two precisions, and whatever overflowed in single precision gets a second chance.
        rough = converge(search, jnp.float32, 1e-5)
        search = converge(rough._replace(step=zeros, error=search.error), jnp.float64, 1e-9)
    else:
        search = converge(search, jnp.float32, 2e-6)
    return coef(search).T, search.error <= 1, jnp.int32(search.passes)


def _gradient(problem: Problem, pilot: Pilot, coef: Float[Array, "k r"], dtype: type) -> Array:
    scaling, narrow = pilot.solution.scaling, coef.astype(dtype)

    def summand(rows: Data) -> Array:
        z = scaling.columns(rows.x).astype(dtype)
        weight = rows.prior_weight.astype(dtype) * (1 if rows.count is None else rows.count)
        eta = dot(z, narrow) + (0 if rows.offset is None else rows.offset.astype(dtype))
        score = problem.likelihood.score(rows.y.astype(dtype), eta)
        return dot(z.T, jnp.where(weight > 0, weight * score, 0)).astype(coef.dtype)

    sums = problem.data.sum_blocks(summand, max(_CELLS_PER_BLOCK // coef.shape[1], 1024))
    return sums + scaling.penalties(problem.penalty)[:, None] * coef


def _update_inverse(search: _Search, gradient: Array) -> Array:
    """The BFGS update, skipped where the last step was lost in rounding or found no curvature."""
    step, change = search.step, gradient - search.gradient
    curvature = jnp.sum(step * change, axis=0)
    rho = jnp.where((curvature > 0) & (search.error > 1), 1 / curvature, 0)
    image = jnp.sum(search.inverse * change[:, None], axis=0)
    other = rho * ((1 + rho * jnp.sum(change * image, axis=0)) / 2 * step - image)
    other = finite_or_zero(other)
    return search.inverse + step[:, None] * other + other[:, None] * step


def _norm(vectors: Array) -> Array:
    return jnp.sqrt(jnp.sum(vectors**2, axis=0))


def _replace_where(pending: Array, solve: Callable[[Array], Solution], batch: Solution) -> Solution:
    """Solve the pending replicates one at a time, so that each pays only for itself."""

    def replace_next(state: tuple[Array, Solution]) -> tuple[Array, Solution]:
        pending, batch = state
        index = pending.argmax()
        batch = jax.tree.map(lambda leaves, leaf: leaves.at[index].set(leaf), batch, solve(index))
        return pending.at[index].set(False), batch

    return lax.while_loop(lambda state: state[0].any(), replace_next, (pending, batch))[1]
