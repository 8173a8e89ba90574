"""Differentiating a solution through its optimality condition, not through the solver."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from bvjax._core.pytree import evolve, select
from bvjax._core.status import Status
from bvjax._solvers.problem import Penalty, Problem, Solution

Solver = Callable[[Problem, Any], Solution]
# (problem, solution, aid, change) to the change in the coefficients. `change(f)` is the change
# in f(problem), and the result must be linear in it.
Response = Callable[[Problem, Solution, Any, Callable[[Callable[[Problem], Array]], Array]], Array]


def with_implicit_gradient(solver: Solver, response: Response) -> Solver:
    """Give `solver(problem, aid)` derivatives of any order. Its `aid` must not move the optimum."""

    @jax.custom_jvp
    def solve(problem: Problem, aid: Any) -> Solution:
        return solver(problem, aid)

    @functools.partial(solve.defjvp, symbolic_zeros=True)
    def solve_jvp(primals: tuple[Problem, Any], tangents: Any) -> tuple[Solution, Solution]:
        problem, aid = primals
        solution = solve(problem, aid)  # differentiable itself, which higher orders need

        def change(function: Callable[[Problem], Array]) -> Array:
            return _change(lambda p: function(_harmless(p, solution)), problem, tangents[0])

        moved = response(_harmless(problem, solution), solution, aid, change)
        return solution, evolve(jax.tree.map(_zero_tangent, solution), coef=moved)

    return lambda problem, aid: solve(problem, jax.lax.stop_gradient(aid))


def _change(function: Callable[[Problem], Array], problem: Problem, tangent: Problem) -> Array:
    """A derivative in only the leaves that move: one in the penalty need not read the data."""
    leaves, structure = jax.tree.flatten(problem)
    tangents = enumerate(jax.tree.leaves(tangent))
    moving = {i: leaf for i, leaf in tangents if not isinstance(leaf, SymbolicZero)}

    def of_moving(moved: dict[int, Array]) -> Array:
        return function(jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _harmless(problem: Problem, solution: Solution) -> Problem:
    """Empty a failed problem, so that no NaN reaches what it shares with its neighbours."""
    ok, data, penalty = solution.status == Status.OK, problem.data, problem.penalty
    count = ok if data.count is None else ok * data.count
    weight = jnp.where(jnp.isfinite(data.prior_weight), data.prior_weight, 0)
    data = evolve(data, prior_weight=weight, count=jnp.broadcast_to(count, len(data)))
    ridge = Penalty(jnp.ones_like(penalty.l2), jnp.zeros_like(penalty.l1))
    return evolve(problem, data=data, penalty=select(ok, penalty, ridge))


def _zero_tangent(leaf: Array) -> Any:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.zeros_like(leaf)
    return np.zeros(leaf.shape, jax.dtypes.float0)
