"""Differentiating a solution through its optimality condition, not through the solver."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.pytree import evolve, select
from bvjax._base.status import Status
from bvjax._kernels import tangents
from bvjax._solvers.problem import Problem, Solution

Solver = Callable[[Problem, PyTree], Solution]
# (problem, solution, hint, change) to the change in the coefficients. `change(f)` is the change
# in f(problem), and the result must be linear in it.
Response = Callable[[Problem, Solution, Any, Callable[[Callable[[Problem], Array]], Array]], Array]


def with_implicit_gradient(solver: Solver, response: Response) -> Solver:
    """Give `solver(problem, hint)` derivatives of any order. A `hint` affects only its speed."""

    @jax.custom_jvp
    def solve(problem: Problem, hint: PyTree) -> Solution:
        return solver(problem, hint)

    @functools.partial(solve.defjvp, symbolic_zeros=True)
    def solve_jvp(primals: tuple[Problem, PyTree], changes: PyTree) -> tuple[Solution, Solution]:
        problem, hint = primals
        solution = solve(problem, hint)  # differentiable itself, which higher orders need

        def change(function: Callable[[Problem], Array]) -> Array:
            moving = tangents.moving(changes[0])
            return tangents.change_in(lambda p: function(_harmless(p, solution)), problem, moving)

        moved = response(_harmless(problem, solution), solution, hint, change)
        return solution, evolve(jax.tree.map(tangents.zero_tangent, solution), coef=moved)

    return lambda problem, hint: solve(problem, jax.lax.stop_gradient(hint))


def _harmless(problem: Problem, solution: Solution) -> Problem:
    """Empty a failed problem, so that no NaN reaches what it shares with its neighbours."""
    ok, data, penalty = solution.status == Status.OK, problem.data, problem.penalty
    count = ok if data.count is None else ok * data.count
    weight = jnp.where(jnp.isfinite(data.prior_weight), data.prior_weight, 0)
    data = evolve(data, prior_weight=weight, count=jnp.broadcast_to(count, len(data)))
    ridge = evolve(penalty, l2=jnp.ones_like(penalty.l2), l1=jnp.zeros_like(penalty.l1))
    return evolve(problem, data=data, penalty=select(ok, penalty, ridge))
