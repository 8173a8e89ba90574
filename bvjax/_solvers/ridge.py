"""Ridge regression by a singular value decomposition that does not depend on the penalty.

So under `jax.vmap` one decomposition serves every penalty, and on a fixed design every outcome.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import Pytree, evolve
from bvjax._base.status import Status, unless_invalid
from bvjax._kernels import linalg
from bvjax._kernels.sums import dot, weighted_mean
from bvjax._solvers import estimable
from bvjax._solvers.centred import CentredRows
from bvjax._solvers.hessian import Hessian
from bvjax._solvers.implicit import with_implicit_gradient
from bvjax._solvers.problem import Penalty, Problem, Solution
from bvjax._solvers.scaling import Scaling
from bvjax._solvers.trust import flatness, is_cancelling, is_lost_in_rounding

# Larger designs go through XᵀWX, which replicates with their own weights can compute together.
_MOST_FLOATS_TO_DECOMPOSE = 2**14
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
    noise: Float[Array, " r"]  # a squared value below this is 0

    def gains(self, penalty: Array) -> Array:
        curvature = self.values**2 + penalty
        return jnp.where(curvature > self.noise, 1 / curvature, 0)

    def is_limit(self, penalty: Array) -> Array:
        """Whether the penalty is as good as 0."""
        return penalty <= jnp.finfo(penalty.dtype).eps * self.noise.max(initial=0) ** 0.5

    @property
    def is_wide(self) -> bool:
        return len(self.values) < len(self.mean)

    def solve(self, penalty: Array, vector: Array) -> Array:
        """H⁻¹·vector, within the directions of V."""
        reduced = vector[1:] - self.mean * vector[0]
        slopes = dot(self.gains(penalty) * dot(self.vt, reduced), self.vt)
        return self.with_level(vector[0] / self.total_weight, slopes)

    def with_level(self, at_mean: Array, slopes: Array) -> Array:
        level = at_mean - dot(self.mean, slopes)
        return jnp.concatenate([level[None] * self.scaling.intercept, slopes])


def solve(problem: Problem) -> Solution:
    """Solve a least-squares problem whose penalties are all equal."""
    return _solve(problem, _decompose(lax.stop_gradient(problem)))


def scaling_of(problem: Problem) -> Scaling:
    """Columns keep their units, in which the penalty is the same for all."""
    return Scaling.of(problem.x, problem.data.prior_weight, problem.intercept, rescale=False)


def target_of(problem: Problem) -> tuple[Array, Array]:
    """The outcomes less any offset, and the weights. Both are 0 in a row that does not count."""
    y, weight, offset = problem.at(problem.data, jnp.zeros(len(problem.data)))
    return jnp.where(weight > 0, y - offset, 0), weight


def _decompose(problem: Problem) -> _Spectrum:
    data, (rows, width) = problem.data, (len(problem.data), problem.x.width)
    scaling = scaling_of(problem)
    weight, columns = jnp.maximum(finite_or_zero(data.weight), 0), scaling.columns(problem.x)
    total = jnp.where(weight.any(), weight.sum(), 1)
    if rows * width <= _MOST_FLOATS_TO_DECOMPOSE or rows <= 4 * width:
        z, root = columns.z.T, jnp.sqrt(weight)[:, None]
        mean = dot(weight, z[:, 1:]) / total * problem.intercept
        diagonal = jnp.sum((root * z) ** 2, axis=0)
        u, values, vt, noise = svd(root * (z[:, 1:] - mean[None]), diagonal[1:])
    else:
        inverse = Hessian(columns, weight, jnp.zeros(width + 1)).invert(jnp.ones(width + 1, bool))
        mean, diagonal, u = inverse.root[1:, 0] / jnp.sqrt(total), inverse.diagonal, None
        _, values, vt, noise = svd(inverse.root[1:, 1:].T, diagonal[1:])
    return _Spectrum(scaling, total, mean, diagonal, u, values, vt, noise)


def svd(matrix: Array, sizes: Array) -> tuple[Array, Array, Array, Array]:
    """U, the values, Vᵀ and the noise in each squared value.

    With the largest columns first, it stays accurate however their squared `sizes` differ.
    """
    order = jnp.argsort(-sizes)
    is_even = sizes.max(initial=0) < 1e3 * jnp.where(sizes > 0, sizes, jnp.inf).min(initial=jnp.inf)
    u, values, vt = linalg.svd(matrix[:, order], is_even)
    vt, eps = vt[:, jnp.argsort(order)], jnp.finfo(sizes.dtype).eps
    own = dot(vt**2, sizes)
    noise = flatness() ** 2 * own + 16 * eps**2 * jnp.where(is_even, sizes.sum(), len(sizes) * own)
    return u, jnp.where(values**2 > noise, values, 0), vt, noise


def _solver(problem: Problem, spectrum: _Spectrum) -> Solution:
    scaling, penalty = spectrum.scaling, _penalty(problem)
    zeros = jnp.zeros_like(spectrum.diagonal)
    target, weight = target_of(problem)
    level = weighted_mean(target, weight / spectrum.total_weight) * problem.intercept
    if spectrum.u is None:

        def refine(_: Array, coef: Array) -> Array:
            return coef - spectrum.solve(penalty, problem.gradient(scaling, coef))

        coef = lax.fori_loop(0, _REFINEMENTS, refine, zeros.at[0].set(level))
    else:
        along = (
            spectrum.gains(penalty)
            * spectrum.values
            * dot(jnp.sqrt(weight) * (target - level), spectrum.u)
        )
        coef = spectrum.with_level(level, dot(along, spectrum.vt))

    gradient = problem.gradient(scaling, coef)
    blamed = _untrusted(problem, spectrum, coef, gradient, dot(weight, (target - level) ** 2))
    status = jnp.where(blamed.any(), Status.ILL_CONDITIONED, Status.OK)
    status = unless_invalid(problem.is_valid(), status)
    coef = jnp.where(status == Status.OK, coef, 0)
    null = _null(lax.stop_gradient(problem), spectrum) if problem.x.has_dummies else zeros
    return Solution(coef, scaling, jnp.zeros_like(blamed), blamed, jnp.int32(1), status, null)


def _null(problem: Problem, spectrum: _Spectrum) -> Array:
    """Among dummies, the solution of least norm would depend on which level is the base."""
    mix, penalty = estimable.generic_vector(spectrum.mean), _penalty(problem)
    is_spanned = spectrum.values > 0
    slopes = mix - dot(is_spanned * dot(spectrum.vt, mix), spectrum.vt)
    is_free = (penalty == 0) & (is_spanned.sum() < len(mix))
    null = jnp.where(is_free, spectrum.with_level(jnp.zeros(()), slopes), 0)
    products = spectrum.scaling.columns(problem.x).times(null)
    return estimable.in_tolerances(null, jnp.where(problem.data.weight > 0, products, 0))


def _untrusted(
    problem: Problem, spectrum: _Spectrum, coef: Array, gradient: Array, variation: Array
) -> Array:
    """The columns that are off their optimum, or that rounding decides."""
    scaling, penalty, eps = spectrum.scaling, _penalty(problem), jnp.finfo(coef.dtype).eps
    terms = coef**2 * spectrum.diagonal
    rounding = eps**0.7 * jnp.sqrt((variation + terms.sum()) * (spectrum.diagonal + penalty))
    off = ~(jnp.abs(gradient) <= rounding)
    gains = spectrum.gains(penalty)
    if len(problem.data) > len(coef):  # a direction that seems flat may be lost in rounding
        gains = jnp.where((gains == 0) & (spectrum.noise > 0), 1e-3 / spectrum.noise, gains)
    variances = dot(gains, spectrum.vt**2)
    lost_in_rounding = is_lost_in_rounding(scaling.rounding**2 * variances, spectrum.total_weight)
    return off | jnp.append(False, lost_in_rounding | is_cancelling(terms[1:], variation))


def response(
    problem: Problem,
    solution: Solution,
    solve: Callable[[Array], Array],
    change: Callable[..., Array],
) -> Array:
    """−H⁻¹·dg, given a function that applies H⁻¹."""
    return -lax.custom_linear_solve(
        functools.partial(_times_hessian, problem, solution.scaling),
        change(lambda problem: problem.gradient(solution.scaling, solution.coef)),
        lambda _, vector: solve(vector),
        symmetric=True,
    )


def _response(
    problem: Problem, solution: Solution, spectrum: _Spectrum, change: Callable[..., Array]
) -> Array:
    scaling, coef = solution.scaling, solution.coef
    penalty = lax.stop_gradient(_penalty(problem))
    if spectrum.is_wide:
        return change(lambda own: _by_rows(spectrum, own) + _effect_of_absent(spectrum, coef, own))

    moved = response(problem, solution, functools.partial(spectrum.solve, penalty), change)
    # The minimum-norm solution stays in the row space, so it turns as that space does.
    source = spectrum.solve(penalty, coef.at[0].set(0))
    unpenalized = Penalty(0 * coef[1:], 0 * coef[1:])
    turn = change(
        lambda problem: _times_hessian(evolve(problem, penalty=unpenalized), scaling, source)
    )
    turn = turn[1:] - spectrum.mean * turn[0]
    turn -= dot((spectrum.gains(penalty) > 0) * dot(spectrum.vt, turn), spectrum.vt)
    return moved + spectrum.with_level(
        jnp.zeros(()), jnp.where(spectrum.is_limit(penalty), turn, 0)
    )


def _by_rows(spectrum: _Spectrum, problem: Problem) -> Array:
    """The solution as a combination of the rows, which has right derivatives of every order."""
    u, penalty, scaling = spectrum.u, _penalty(problem), spectrum.scaling
    assert u is not None
    own = CentredRows.of(scaling.columns(problem.x).z, *target_of(problem))
    gains = spectrum.gains(lax.stop_gradient(penalty))
    shares = lax.custom_linear_solve(
        lambda vector: dot(own.rows, dot(vector, own.rows)) + penalty * vector,
        own.target,
        lambda _, vector: dot(u, gains * dot(vector, u)),
        symmetric=True,
    )
    slopes = dot(shares, own.rows)
    return jnp.append(own.level - dot(own.mean, slopes), slopes)


def _effect_of_absent(spectrum: _Spectrum, coef: Array, problem: Problem) -> Array:
    """0, with the derivative in the weights that are 0, which `_by_rows` cannot see."""
    weight, penalty = problem.data.prior_weight, lax.stop_gradient(_penalty(problem))
    absent = evolve(problem.data, prior_weight=jnp.where(weight == 0, weight, 0))
    unpenalized = evolve(problem, data=absent, penalty=Penalty(0 * coef[1:], 0 * coef[1:]))
    gradient = unpenalized.gradient(spectrum.scaling, coef)
    # Outside the row space, the Hessian is penalty·I.
    outside = gradient[1:] - spectrum.mean * gradient[0]
    outside -= dot(dot(spectrum.vt, outside), spectrum.vt)
    give = jnp.where(spectrum.is_limit(penalty), 0, 1 / penalty)
    return -spectrum.solve(penalty, gradient) - spectrum.with_level(jnp.zeros(()), give * outside)


def _times_hessian(problem: Problem, scaling: Scaling, vector: Array) -> Array:
    data = evolve(problem.data, y=jnp.zeros(len(problem.data)), offset=None)
    return evolve(problem, data=data).gradient(scaling, vector)


def _penalty(problem: Problem) -> Array:
    return problem.penalty.l2.max(initial=0)


_solve = with_implicit_gradient(_solver, _response)
