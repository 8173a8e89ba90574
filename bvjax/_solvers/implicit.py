"""Differentiating a solution through its optimality condition, not through the solver."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.pytree import evolve
from bvjax._core.status import Status
from bvjax._solvers.problem import Problem, Solution

Solver = Callable[[Problem, Any], Solution]
# (problem, solution, aid, change) to the change in the coefficients. `change(f)` is the change
# in f(problem), and the result must be linear in it.
Response = Callable[[Problem, Solution, Any, Callable[[Callable[[Problem], Array]], Array]], Array]


def with_implicit_gradient(solver: Solver, response: Response) -> Solver:
    """Give `solver(problem, aid)` derivatives of any order. Its `aid` must not move the optimum."""

    @jax.custom_jvp
    def solve(problem: Problem, aid: Any) -> Solution:
        return solver(problem, aid)

    @solve.defjvp
    def solve_jvp(primals: tuple[Problem, Any], tangents: Any) -> tuple[Solution, Solution]:
        problem, aid = primals
        solution = solve(problem, aid)  # differentiable itself, which higher orders need

        def change(function: Callable[[Problem], Array]) -> Array:
            return jax.jvp(lambda p: function(_harmless(p, solution)), (problem,), tangents[:1])[1]

        moved = response(_harmless(problem, solution), solution, aid, change)
        return solution, evolve(jax.tree.map(_zero_tangent, solution), coef=moved)

    return lambda problem, aid: solve(problem, jax.lax.stop_gradient(aid))


def _harmless(problem: Problem, solution: Solution) -> Problem:
    """Empty a failed problem, so that no NaN reaches what it shares with its neighbours."""
    ok, data = solution.status == Status.OK, problem.data
    count = ok if data.count is None else ok * data.count
    weight = jnp.where(jnp.isfinite(data.prior_weight), data.prior_weight, 0)
    data = evolve(data, prior_weight=weight, count=jnp.broadcast_to(count, len(data)))
    return evolve(problem, data=data, penalty=jnp.where(ok, problem.penalty, 1))


def _zero_tangent(leaf: Array) -> Any:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.zeros_like(leaf)
    return np.zeros(leaf.shape, jax.dtypes.float0)
