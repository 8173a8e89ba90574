"""The GLM solver: one function that picks its method by what `jax.vmap` has batched."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from bvjax._core.blocks import dot, flags, map_batched, vmap_axes
from bvjax._core.pytree import evolve
from bvjax._solvers import shared
from bvjax._solvers.factor import factorize
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.newton import newton
from bvjax._solvers.problem import Problem, Solution, Standardized

_REPLICATES_PER_BLOCK = 128
_CELLS_PER_BLOCK = 2**18


# What fits to one design under one penalty can share.
HeadStart = tuple[Standardized, shared.Pilot]


def _solve_alone(problem: Problem) -> Solution:
    return newton(problem, problem.standardize())[0]


@custom_vmap
def _solve(problem: Problem, head_start: HeadStart | None) -> Solution:
    return _solve_alone(problem)


@_solve.def_vmap
def _solve_batch(
    size: int, batched: list[Any], problem: Problem, head_start: HeadStart | None
) -> tuple[Solution, Solution]:
    varies = batched[0]
    if varies.data.x or any(jax.tree.leaves((varies.penalty, batched[1]))):
        most = _CELLS_PER_BLOCK // (problem.data.y.shape[-1] * (problem.penalty.shape[-1] + 1))
        solve_each = jax.vmap(_solve_alone, [vmap_axes(varies)])
        solution = map_batched(solve_each, problem, varies, most)
        return solution, flags(solution, True)

    if head_start is None:
        pooled = shared.pool(problem, varies.data, size)
        head_start = (design := pooled.standardize()), shared.pilot(pooled, design)

    def solve_block(block: Problem) -> Solution:
        return shared.solve_batch(block, varies.data, *head_start)

    solution = map_batched(solve_block, problem, varies, _REPLICATES_PER_BLOCK)
    # One scaling for all keeps their predictions a single matrix product.
    scaling = head_start[0].scaling
    each = evolve(flags(solution, True), scaling=flags(scaling, False))
    return evolve(solution, scaling=scaling), each


def _response(problem: Problem, solution: Solution, _: Any, change: Callable[..., Array]) -> Array:
    """−H⁻¹·dg, with the observed Hessian: Fisher's is right only for canonical links."""
    scaling, coef, kept = solution.scaling, solution.coef, ~solution.aliased
    hessian = problem.hessian(scaling, coef)
    factor = factorize(lax.stop_gradient(hessian), kept)
    push = change(lambda problem: problem.gradient(scaling, coef))
    return -lax.custom_linear_solve(
        lambda vector: dot(hessian, vector),
        jnp.where(kept, push, 0),
        lambda _, vector: factor.solve(vector),
        symmetric=True,
    )


solve = with_implicit_gradient(_solve, _response)


def rehearse(problem: Problem, design: Standardized) -> tuple[Solution, shared.Pilot]:
    """Solve a problem, and keep what its replicates can borrow."""
    pilot = shared.pilot(*lax.stop_gradient((problem, design)))
    return _adopt(problem, pilot.solution), pilot


_adopt = with_implicit_gradient(lambda _, solution: solution, _response)
