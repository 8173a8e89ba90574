"""Ridge regression by a singular value decomposition that does not depend on the penalty.

So under `jax.vmap` one decomposition serves every penalty, and on a fixed design every outcome.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from bvjax._core.arrays import finite_or_zero
from bvjax._core.blocks import dot
from bvjax._core.pytree import Pytree, evolve
from bvjax._core.status import Status
from bvjax._solvers.factor import NOISE_ULPS, exceeds_rounding, factorize, hides_curvature
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.problem import Problem, Scaling, Solution

# Larger designs go through XᵀWX, which replicates with their own weights can compute together.
_MOST_CELLS_TO_DECOMPOSE = 2**16
_REFINEMENTS = 3


class _Spectrum(Pytree):
    """The weighted columns, less their means, as U·diag(values)·Vᵀ."""

    scaling: Scaling
    total_weight: Float[Array, ""]
    mean: Float[Array, " p"]
    diagonal: Float[Array, " p+1"]  # of XᵀWX
    u: Float[Array, "n r"] | None
    values: Float[Array, " r"]
    vt: Float[Array, "r p"]
    noise: Float[Array, " r"]  # the rounding error in each squared value
    hides_curvature: Array  # whether a value that is lost in the noise is not truly 0

    def gains(self, penalty: Array) -> Array:
        curvature = self.values**2 + penalty
        return jnp.where(curvature > self.noise, 1 / curvature, 0)

    def solve(self, penalty: Array, vector: Array, beyond: Array | float = 0) -> Array:
        """H⁻¹·vector, with a gain of `beyond` in the directions that V leaves out."""
        reduced = vector[1:] - self.mean * vector[0]
        slopes = dot((self.gains(penalty) - beyond) * dot(self.vt, reduced), self.vt)
        return self.with_level(vector[0], slopes + beyond * reduced)

    def with_level(self, total: Array, slopes: Array) -> Array:
        level = total / self.total_weight - dot(self.mean, slopes)
        return jnp.concatenate([level[None] * self.scaling.intercept, slopes])


def solve(problem: Problem) -> Solution:
    """Solve a least-squares problem whose penalties are all equal."""
    return _solve(problem, _decompose(lax.stop_gradient(problem)))


def _decompose(problem: Problem) -> _Spectrum:
    data, (rows, columns) = problem.data, problem.data.x.shape
    scaling = problem.scaling(data.prior_weight, rescale=False)
    weight = jnp.maximum(finite_or_zero(data.weight), 0)
    total, eps = jnp.where(weight.any(), weight.sum(), 1), jnp.finfo(weight.dtype).eps
    plain = evolve(_without_outcomes(problem), penalty=jnp.zeros(columns))
    if rows * columns <= _MOST_CELLS_TO_DECOMPOSE or rows <= 4 * columns:
        z = scaling.columns(data.x).T
        mean = dot(weight, z[:, 1:]) / total * problem.intercept
        root = jnp.sqrt(weight)[:, None]
        diagonal = jnp.sum((root * z) ** 2, axis=0)
        u, values, vt = _svd(root * (z[:, 1:] - mean))
        u, noise = u * root, jnp.zeros_like(values)
    else:
        gram = finite_or_zero(plain.hessian(scaling, jnp.zeros(columns + 1)))
        mean, diagonal, u = gram[0, 1:] / total, jnp.diagonal(gram), None
        # Unlike eigenvectors of the Gram matrix, this stands columns of very different sizes.
        _, values, vt = _svd(factorize(gram).root[1:, 1:].T)
        noise = NOISE_ULPS * eps * dot(vt**2, diagonal[1:])
    noise += 16 * max(rows, columns) ** 0.5 * eps**2 * diagonal[1:].sum()
    spectrum = _Spectrum(scaling, total, mean, diagonal, u, values, vt, noise, jnp.array(False))
    hidden = hides_curvature(
        functools.partial(plain.gradient, scaling),
        functools.partial(spectrum.solve, jnp.zeros(())),
        diagonal,
        ask=(values**2 <= noise).any(),
    )
    return evolve(spectrum, hides_curvature=hidden)


def _svd(matrix: Array) -> tuple[Array, Array, Array]:
    def svd(matrix: Array) -> tuple[Array, Array, Array]:
        u, values, vt = jnp.linalg.svd(matrix, full_matrices=False)
        return u, values, vt

    # One at a time on a CPU, where batched LAPACK calls that overlap can deadlock.
    return (sequential_vmap(svd) if jax.default_backend() == "cpu" else svd)(matrix)


def _solver(problem: Problem, spectrum: _Spectrum) -> Solution:
    scaling, penalty = spectrum.scaling, _penalty(problem)
    zeros = jnp.zeros_like(spectrum.diagonal)
    y, weight, offset = problem.at(problem.data, jnp.zeros(len(problem.data)))
    target = jnp.where(weight > 0, y - offset, 0)
    total = dot(weight, target)
    level = total / spectrum.total_weight * problem.intercept
    if spectrum.u is None:

        def refine(_: Array, coef: Array) -> Array:
            return coef - spectrum.solve(penalty, problem.gradient(scaling, coef))

        coef = lax.fori_loop(0, _REFINEMENTS, refine, zeros.at[0].set(level))
    else:
        along = spectrum.gains(penalty) * spectrum.values * dot(target - level, spectrum.u)
        coef = spectrum.with_level(total, dot(along, spectrum.vt))

    size = jnp.sqrt(dot(weight, target**2) + dot(coef**2, spectrum.diagonal))
    curvature = spectrum.diagonal + penalty
    blamed = exceeds_rounding(problem.gradient(scaling, coef), curvature, size)
    hidden = spectrum.hides_curvature & (spectrum.gains(penalty) == 0).any()
    status = jnp.where(blamed.any() | hidden, Status.ILL_CONDITIONED, Status.OK)
    status = jnp.where(problem.is_valid(), status, Status.INVALID).astype(jnp.int32)
    coef = jnp.where(status == Status.OK, coef, 0)
    return Solution(coef, scaling, jnp.zeros_like(blamed), blamed, jnp.int32(1), status)


def _response(
    problem: Problem, solution: Solution, spectrum: _Spectrum, change: Callable[..., Array]
) -> Array:
    scaling, coef = solution.scaling, solution.coef
    penalty = lax.stop_gradient(_penalty(problem))
    is_limit = penalty <= jnp.finfo(coef.dtype).eps * spectrum.noise.max(initial=0) ** 0.5
    is_wide = len(spectrum.values) < len(problem.penalty)
    beyond = jnp.where(is_limit, 0, 1 / penalty) if is_wide else 0

    def curvature(problem: Problem, vector: Array) -> Array:
        return _without_outcomes(problem).gradient(scaling, vector)

    moved = -lax.custom_linear_solve(
        lambda vector: curvature(problem, vector),
        change(lambda problem: problem.gradient(scaling, coef)),
        lambda _, vector: spectrum.solve(penalty, vector, beyond),
        symmetric=True,
    )
    # The minimum-norm solution stays in the row space, so it turns as that space does.
    source = spectrum.solve(penalty, coef.at[0].set(0))
    turn = change(lambda problem: curvature(evolve(problem, penalty=0 * coef[1:]), source))
    turn = turn[1:] - spectrum.mean * turn[0]
    turn -= dot((spectrum.gains(penalty) > 0) * dot(spectrum.vt, turn), spectrum.vt)
    return moved + spectrum.with_level(jnp.zeros(()), jnp.where(is_limit, turn, 0))


def _without_outcomes(problem: Problem) -> Problem:
    """The quadratic part of a problem, whose gradient at a vector is H·vector."""
    return evolve(problem, data=evolve(problem.data, y=jnp.zeros(len(problem.data)), offset=None))


def _penalty(problem: Problem) -> Array:
    return problem.penalty.max(initial=0)


_solve = with_implicit_gradient(_solver, _response)
