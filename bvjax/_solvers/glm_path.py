"""GLM fits under a stack of penalties: along a warm path, or as one batch on a shared design."""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import PyTree

from bvjax._base.pytree import evolve
from bvjax._kernels.backend import block_size
from bvjax._kernels.batching import flags, map_items, vmap_axes
from bvjax._solvers import glm, shared
from bvjax._solvers.newton import newton
from bvjax._solvers.pooled import PooledFit
from bvjax._solvers.problem import Penalty, Problem, Solution
from bvjax._solvers.scaling import Standardized

_FITS_PER_PASS = 96


def init_warm_start(problem: Problem, penalties: Penalty) -> tuple[Solution, glm.WarmStart]:
    """The stacked solutions, and what their replicates can borrow."""
    design = lax.stop_gradient(problem).standardize()

    def fit(problem: Problem, guess: Solution | None) -> tuple[Solution, PooledFit]:
        return (found := PooledFit.of(problem, design, guess)).solution, found

    warm_start = design, _along_path(fit, problem, penalties)
    return _with_gradients(problem, penalties, warm_start[1].solution, warm_start), warm_start


def solve(problem: Problem, penalties: Penalty, warm_start: glm.WarmStart | None) -> Solution:
    if warm_start is not None:
        solutions = _solve(*lax.stop_gradient((problem, penalties, *warm_start)))
    elif problem.method.has_l1:  # whose active set is much of the work
        design = lax.stop_gradient(problem).standardize()

        def fit(problem: Problem, guess: Solution | None) -> tuple[Solution, Solution]:
            return (found := newton(problem, design, guess)[0]), found

        solutions = _along_path(fit, problem, penalties)
    else:
        return map_items(lambda own: glm.solve(evolve(problem, penalty=own), None), penalties)
    return _with_gradients(problem, penalties, solutions, warm_start)


def _along_path[T](
    fit: Callable[[Problem, Solution | None], tuple[Solution, T]],
    problem: Problem,
    penalties: Penalty,
) -> T:
    """What `fit` keeps of each penalty. Each starts from the last, unless their columns differ."""
    problem, penalties = lax.stop_gradient((problem, penalties))

    def advance(last: Solution, penalty: Penalty) -> tuple[Solution, T]:
        return fit(evolve(problem, penalty=penalty), last if penalty.left_out is None else None)

    return lax.scan(
        advance, glm.blank_pooled_fit(problem, problem.standardize()).solution, penalties
    )[1]


def _with_gradients(
    problem: Problem, penalties: Penalty, solutions: Solution, warm_start: glm.WarmStart | None
) -> Solution:
    design, pooled_fits = warm_start or (None, None)

    def adopt(each: tuple[Penalty, Solution, PooledFit | None]) -> Solution:
        penalty, solution, pooled_fit = each
        hint = solution, pooled_fit and (design, pooled_fit)
        return glm.adopt(evolve(problem, penalty=penalty), hint)

    return map_items(adopt, (penalties, solutions, pooled_fits))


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
    is_worthwhile = 4 * size <= block_size(_FITS_PER_PASS)
    is_shared = not any(jax.tree.leaves((varies.x, varies.penalty, batched[1:])))
    scaling = pooled_fits.solution.scaling
    if not is_worthwhile or not is_shared:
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
