"""The GLM solver: one function that picks its method by what `jax.vmap` has batched."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import PyTree

from bvjax._base.pytree import evolve
from bvjax._base.status import Status
from bvjax._kernels.backend import block_size
from bvjax._kernels.batching import flags, map_batched, vmap_axes
from bvjax._solvers import quick, shared
from bvjax._solvers.columns import Columns
from bvjax._solvers.hessian import Hessian, conjugate_gradients
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.newton import newton
from bvjax._solvers.pooled import PooledFit, pool
from bvjax._solvers.problem import Problem, Solution
from bvjax._solvers.scaling import Scaling, Standardized

_REPLICATES_PER_BLOCK = 128
_FLOATS_PER_BLOCK = 2**18
_MOST_COLUMNS_TO_TABULATE = 96  # in each replicate's own Hessian, for a gradient


# What fits to one design under one penalty can share.
WarmStart = tuple[Standardized, PooledFit]


def _solve_alone(problem: Problem, warm_start: WarmStart | None) -> Solution:
    if warm_start is None:
        return newton(problem, problem.standardize())[0]
    return newton(problem, warm_start[0], warm_start[1].solution)[0]


_solve = custom_vmap(_solve_alone)


@_solve.def_vmap
def _solve_batch(
    size: int, batched: list[PyTree], problem: Problem, warm_start: WarmStart | None
) -> tuple[Solution, Solution]:
    varies = batched[0]
    if any(jax.tree.leaves((varies.x, varies.penalty, batched[1]))):
        most = block_size(_FLOATS_PER_BLOCK) // (problem.data.y.shape[-1] * (problem.x.width + 1))
        solve_each = functools.partial(_solve_each, vmap_axes(batched))
        solution = map_batched(solve_each, [problem, warm_start], batched, most)
        return solution, flags(solution, True)

    if warm_start is None:
        pooled = pool(problem, varies.data, size)
        warm_start = (design := pooled.standardize()), PooledFit.of(pooled, design)

    def solve_block(block: Problem) -> Solution:
        return shared.solve_batch(block, varies.data, *warm_start)

    solution = map_batched(solve_block, problem, varies, block_size(_REPLICATES_PER_BLOCK))
    return with_one_scaling(solution, warm_start[0].scaling)


def with_one_scaling(batch: Solution, scaling: Scaling) -> tuple[Solution, Solution]:
    """The answer of a `custom_vmap` rule. One scaling keeps the predictions a single product."""
    return evolve(batch, scaling=scaling), evolve(flags(batch, True), scaling=flags(scaling, False))


def _solve_each(axes: list[PyTree], block: list[PyTree]) -> Solution:
    """Fits that share no design. If any is not plainly sound, all get the careful method."""
    (problem, warm_start) = block
    carefully = functools.partial(jax.vmap(_solve_alone, axes), *block)
    if (
        warm_start is not None
        or problem.x.levels
        or problem.x.crossing
        or problem.likelihood.has_edge
    ):
        return carefully()
    solution, is_sound = jax.vmap(quick.attempt, axes[:1])(problem)
    if not problem.method.is_careful:
        return solution.abandoned(~is_sound)
    return lax.cond(is_sound.all(), lambda: solution, carefully)


def _response(
    problem: Problem, solution: Solution, warm_start: WarmStart | None, change: Callable[..., Array]
) -> Array:
    """−H⁻¹·dg on the active set. H is observed: Fisher's is right only for canonical links."""
    scaling, coef, size = solution.scaling, solution.coef, len(solution.aliased)
    active = problem.penalty.scaled(scaling).is_smooth_at(coef) & (solution.status == Status.OK)
    active = active.at[:size].min(~solution.aliased)
    design = lax.stop_gradient(warm_start[0] if warm_start else Standardized.of(problem.x, scaling))

    def hessian_on(columns: Columns) -> Hessian:
        return lax.stop_gradient(problem.hessian(scaling, columns, coef))

    def by_own_hessian(vector: Array) -> Array:
        hessian = hessian_on(design.columns)
        return hessian.solve(hessian.invert(active[:size]), vector)

    def solve(_: Any, vector: Array) -> Array:
        vector = jnp.where(active, vector, 0)
        is_cheap = design.columns.tabled and size <= _MOST_COLUMNS_TO_TABULATE
        preconditioner = None if warm_start is None else warm_start[1].preconditioner
        if preconditioner is None or design.columns.levels or is_cheap:
            return by_own_hessian(vector)

        # As in the fit, the pooled Hessian spares each replicate its own.
        def by_pooled_hessian(vector: Array) -> Array:
            return conjugate_gradients(
                hessian_on(design.columns).times,
                lambda v: active * preconditioner.factor.solve(active * v),
                vector,
            )

        return lax.cond(preconditioner.is_clear, by_pooled_hessian, by_own_hessian, vector)

    def times_hessian(vector: Array) -> Array:
        return problem.hessian(scaling, scaling.columns(problem.x), coef).times(vector)

    push = change(lambda problem: problem.gradient(scaling, coef))
    return -lax.custom_linear_solve(times_hessian, push, solve, symmetric=True)


solve = with_implicit_gradient(_solve, _response)


def init_warm_start(
    problem: Problem, design: Standardized, earlier: PooledFit | None
) -> tuple[Solution, PooledFit]:
    """Solve a problem, and keep what its replicates can borrow. `earlier` is a warm start."""
    guess = None if earlier is None else earlier.solution
    pooled_fit = PooledFit.of(*lax.stop_gradient((problem, design, guess)))
    return adopt(problem, (pooled_fit.solution, (design, pooled_fit))), pooled_fit


def blank_pooled_fit(problem: Problem, design: Standardized) -> PooledFit:
    """One that counts as failed, so that a fit from it starts cold."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(PooledFit.of, problem, design))
    return evolve(blank, solution=evolve(blank.solution, status=jnp.int32(Status.INVALID)))


# Gives a solution that was found elsewhere its derivatives. The hint is it and its warm start.
adopt = with_implicit_gradient(
    lambda _, hint: hint[0],
    lambda problem, solution, hint, change: _response(problem, solution, hint[1], change),
)
