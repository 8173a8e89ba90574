"""GLM fits under a stack of penalties: a warm path on pooled data, and one batch for replicates."""

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import PyTree

from bvjax._base.pytree import evolve
from bvjax._kernels.backend import block_size
from bvjax._kernels.blocks import flags, map_items, vmap_axes
from bvjax._solvers import glm, shared
from bvjax._solvers.pooled import PooledFit
from bvjax._solvers.problem import Penalty, Problem, Solution
from bvjax._solvers.scaling import Standardized

_FITS_PER_PASS = 48


def init_warm_start(problem: Problem, penalties: Penalty) -> tuple[Solution, glm.WarmStart]:
    """The stacked solutions, and what their replicates can borrow. Each starts from the last."""
    still, stack = lax.stop_gradient((problem, penalties))
    design = still.standardize()

    def fit(last: Solution, penalty: Penalty) -> tuple[Solution, PooledFit]:
        guess = last if penalty.left_out is None else None
        found = PooledFit.of(evolve(still, penalty=penalty), design, guess)
        return found.solution, found

    warm_start = design, lax.scan(fit, glm.blank_pooled_fit(still, design).solution, stack)[1]
    return _with_gradients(problem, penalties, warm_start[1].solution, warm_start), warm_start


def solve(problem: Problem, penalties: Penalty, warm_start: glm.WarmStart | None) -> Solution:
    if warm_start is None:
        return map_items(lambda own: glm.solve(evolve(problem, penalty=own), None), penalties)
    solutions = _solve(*lax.stop_gradient((problem, penalties, *warm_start)))
    return _with_gradients(problem, penalties, solutions, warm_start)


def _with_gradients(
    problem: Problem, penalties: Penalty, solutions: Solution, warm_start: glm.WarmStart
) -> Solution:
    def adopt(each: tuple[Penalty, Solution, PooledFit]) -> Solution:
        penalty, solution, pooled_fit = each
        return glm.adopt(evolve(problem, penalty=penalty), (solution, (warm_start[0], pooled_fit)))

    return map_items(adopt, (penalties, solutions, warm_start[1]))


def _in_turn(
    problem: Problem, penalties: Penalty, design: Standardized, pooled_fits: PooledFit
) -> Solution:
    def solve_one(each: tuple[Penalty, PooledFit]) -> Solution:
        return glm.solve(evolve(problem, penalty=each[0]), (design, each[1]))

    return map_items(solve_one, (penalties, pooled_fits))


_solve = custom_vmap(_in_turn)


@_solve.def_vmap
def _solve_batch(size: int, batched: list[PyTree], *arguments: PyTree) -> tuple[Solution, Solution]:
    """Where the replicates are too few to fill a pass over the design, penalties share it."""
    (problem, penalties, design, pooled_fits), varies = arguments, batched[0]
    at_once = min(block_size(_FITS_PER_PASS) // size, len(penalties.l2))
    is_shared = not any(jax.tree.leaves((varies.x, varies.penalty, batched[1:])))
    scaling = pooled_fits.solution.scaling
    if at_once < 2 or not is_shared:
        found = jax.vmap(_in_turn, vmap_axes(batched))(*arguments)
        return glm.with_one_scaling(found, scaling) if is_shared else (found, flags(found, True))

    def attempt(each: tuple[Penalty, PooledFit]) -> tuple[Solution, Array]:
        return shared.attempt(evolve(problem, penalty=each[0]), varies.data, design, each[1])

    def finish(each: tuple[Penalty, PooledFit, tuple[Solution, Array]]) -> Solution:
        penalty, pooled_fit, attempted = each
        own = evolve(problem, penalty=penalty)
        return shared.finish(own, varies.data, design, pooled_fit, *attempted)

    attempts = map_items(attempt, (penalties, pooled_fits), at_once)
    found = map_items(finish, (penalties, pooled_fits, attempts))
    return glm.with_one_scaling(jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found), scaling)
