"""The GLM solver: one function that picks its method by what `jax.vmap` has batched."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from bvjax._core.blocks import dot, map_batched, vmap_axes
from bvjax._core.pytree import evolve
from bvjax._solvers import shared
from bvjax._solvers.factor import factorize
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.newton import newton
from bvjax._solvers.problem import Problem, Solution

_REPLICATES_PER_BLOCK = 128
_CELLS_PER_BLOCK = 2**18


def _solve_alone(problem: Problem) -> Solution:
    return newton(problem, problem.scaling(problem.data.weight))[0]


@custom_vmap
def _solve(problem: Problem, pilot: shared.Pilot | None) -> Solution:
    return _solve_alone(problem)


@_solve.def_vmap
def _solve_batch(
    size: int, batched: list[Any], problem: Problem, pilot: shared.Pilot | None
) -> tuple[Solution, Solution]:
    varies = batched[0].data
    rows = problem.data.y.shape[-1]
    design_varies = varies.x or any(jax.tree.leaves((batched[0].penalty, batched[1])))
    if not any(jax.tree.leaves(batched[0])):
        solution = _solve_alone(problem)
        return solution, jax.tree.map(lambda _: False, solution)
    if design_varies:
        most = _CELLS_PER_BLOCK // (rows * (problem.penalty.shape[-1] + 1))
        solve_each = jax.vmap(_solve_alone, [vmap_axes(batched[0])])
        solution = map_batched(solve_each, problem, batched[0], most)
        return solution, jax.tree.map(lambda _: True, solution)

    if pilot is None:
        pilot = shared.pilot(shared.pool(problem, varies))

    def solve_block(block: Problem) -> Solution:
        return evolve(shared.solve_batch(block, varies, pilot), scaling=None)

    solution = map_batched(solve_block, problem, batched[0], _REPLICATES_PER_BLOCK)
    each = jax.tree.map(lambda _: True, solution)
    # One scaling for all keeps their predictions a single matrix product.
    scaling = pilot.solution.scaling
    unbatched = jax.tree.map(lambda _: False, scaling)
    return evolve(solution, scaling=scaling), evolve(each, scaling=unbatched)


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


# solve(problem, pilot): `pilot` is `None`, or comes from the same design and penalty.
solve = with_implicit_gradient(_solve, _response)


def rehearse(problem: Problem) -> tuple[Solution, shared.Pilot]:
    """Solve a problem, and keep what its replicates can borrow."""
    pilot = shared.pilot(lax.stop_gradient(problem))
    return _adopt(problem, pilot.solution), pilot


_adopt = with_implicit_gradient(lambda _, solution: solution, _response)
