"""Solving with a linear model's Hessian, as accurately as a QR factorization would.

A Gram matrix squares the condition number. Where that shows in a pivot, the data is read again
along the directions found so far, in which it is well conditioned. The usual fit never pays.

The levels of the largest factor have a diagonal Hessian and are eliminated exactly. Those of other
coded factors are left to conjugate gradients.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from bvjax._base.pytree import Pytree, evolve
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, total
from bvjax._solvers.columns import Columns, CrossProducts, gram
from bvjax._solvers.factor import factorize
from bvjax._solvers.trust import flatness

_MOST_READINGS = 4
_MOST_CONJUGATE_STEPS = 5000


class Quadratic(Pytree):
    """The objective near a point, along one direction for each dense column.

    The largest factor's levels move with each direction, so as to stay at their best.
    """

    directions: Float[Array, "k+levels k"] | None  # by default the columns themselves
    matrix: Float[Array, "k k"]
    gradient: Float[Array, " k"]
    diagonal: Float[Array, " k+levels"]  # before those levels moved
    level_gradient: Float[Array, " levels"]

    def along(self, amounts: Array) -> Array:
        return amounts if self.directions is None else dot(self.directions, amounts)

    def step(self, amounts: Array) -> Array:
        """A move along the directions, beside each level's own Newton step."""
        return self.along(amounts) - _level_steps(self.level_gradient, self.diagonal)


class Inverse(Pytree):
    """H⁻¹ over the `kept` columns and the levels: exact, unless several factors are coded."""

    whitening: Float[Array, "k+levels k"]
    root: Float[Array, "k k"]  # of the Hessian, if no factor is coded
    diagonal: Float[Array, " k+levels"]  # of the Hessian
    kept: Bool[Array, " k"]  # neither left out nor dependent on earlier columns
    doubtful: Bool[Array, " k"]  # kept, though no reading made its pivot clear
    gradient: Float[Array, " k"]  # along `whitening`

    def times(self, vector: Array) -> Array:
        levels = _level_steps(vector[len(self.kept) :], self.diagonal)
        return dot(self.whitening, dot(vector, self.whitening)) + levels

    def cancellation(self) -> Float[Array, " k"]:
        """For each column, the squared size of the terms that cancel in its direction."""
        return dot(jnp.abs(self.diagonal), self.whitening**2)


class Hessian(Pytree):
    """Zᵀ·diag(weight)·Z + diag(l2)."""

    columns: Columns
    weight: Float[Array, " n"]
    l2: Float[Array, " k+levels"]
    coupling: Float[Array, "k k"] | None = None  # see `Penalty`

    @property
    def inverts_exactly(self) -> bool:
        return len(self.columns.levels) < 2

    def times(self, vector: Array) -> Array:
        expanded = self.columns.expand(vector)

        def summand(columns: Columns, weight: Array) -> Array:
            return columns.sums(weight * columns.times(expanded))

        sums = self.columns.by_cell.sum_blocks(summand, self.weight)
        coupled = 0 if self.coupling is None else dot(self.coupling, vector)
        return self.columns.collect(sums) + self.l2 * vector + coupled

    def solve(self, inverse: Inverse, vector: Array) -> Array:
        if self.inverts_exactly:
            return inverse.times(vector)
        return conjugate_gradients(self.times, inverse.times, vector)

    def invert(self, allowed: Array) -> Inverse:
        zeros = jnp.zeros_like(self.weight), jnp.zeros_like(self.l2)
        return self.resolve(self.quadratic(*zeros), allowed, *zeros)

    def quadratic(
        self, score: Array, of_penalty: Array, directions: Array | None = None
    ) -> Quadratic:
        """The model whose gradient is Zᵀ·score + of_penalty, from one reading of the data."""
        size, levels = self.columns.width, self.columns.levels

        if directions is None:
            sums = self.columns.cross_products(self.weight, score)
            matrix, gradient = jnp.diag(self.l2[:size]), of_penalty[:size]
        else:

            def summand(block: Columns, *rows: Array) -> CrossProducts:
                return block.with_z(block.times_exactly(directions.T)).cross_products(*rows)

            sums = self.columns.sum_blocks(summand, self.weight, score)
            matrix, gradient = gram(directions.T, self.l2), dot(of_penalty, directions)
        matrix, gradient = matrix + sums.matrix, gradient + sums.gradient
        curvature = jnp.concatenate([diagonal(matrix), sums.level_weight + self.l2[size:]])
        quadratic = Quadratic(
            directions, matrix, gradient, curvature, sums.level_gradient + of_penalty[size:]
        )
        return self._with_levels_following(quadratic, sums.coupling) if levels else quadratic

    def _with_levels_following(self, quadratic: Quadratic, coupling: Array) -> Quadratic:
        count, size = coupling.shape
        own, directions = slice(size, size + count), quadratic.directions
        if directions is None:
            directions = jnp.eye(len(self.l2), size)
        coupling += self.l2[own, None] * directions[own]
        following = coupling / quadratic.diagonal[own, None]
        return evolve(
            quadratic,
            directions=directions.at[own].add(-following),
            matrix=quadratic.matrix - dot(following.T, coupling),
            gradient=quadratic.gradient - dot(quadratic.level_gradient[:count], following),
        )

    def resolve(
        self,
        first: Quadratic,
        allowed: Array,
        score: Array,
        of_penalty: Array,
        may_reread: bool = True,
    ) -> Inverse:
        """Invert over the `allowed` columns, given the first reading of the data."""
        size, eps = len(allowed), jnp.finfo(score.dtype).eps

        def factor(quadratic: Quadratic, allowed: Array, flat: Array | float) -> Inverse:
            gross = quadratic.diagonal[:size]
            kept = allowed & (gross > flat)
            # A clear pivot keeps half its digits, and stands well apart from the flat ones.
            found = factorize(quadratic.matrix, kept, jnp.sqrt(eps) * gross + 64 * flat)
            doubtful = kept & ~found.clear
            gradient = dot(quadratic.gradient, found.whitening)
            whitening = quadratic.along(found.whitening)
            return Inverse(whitening, found.root, first.diagonal, kept, doubtful, gradient)

        def read_again(state: tuple[Array, Inverse]) -> tuple[Array, Inverse]:
            readings, last = state
            quadratic = self.quadratic(score, of_penalty, last.whitening)
            inverse = factor(quadratic, last.kept, flatness() ** 2 * last.cancellation())
            return readings + 1, evolve(inverse, root=dot(last.root, inverse.root))

        inverse = factor(first, allowed, 0)
        if not may_reread:
            return inverse
        return lax.while_loop(
            lambda state: state[1].doubtful.any() & (state[0] <= _MOST_READINGS),
            read_again,
            (jnp.int32(1), inverse),
        )[1]


def conjugate_gradients(
    times: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    vector: Array,
    most_steps: int = _MOST_CONJUGATE_STEPS,
) -> Array:
    """Solve times(x) = vector, or give NaN."""
    share = max(1e-16, 1e3 * float(jnp.finfo(vector.dtype).eps) ** 2)
    solution, is_solved = approach_solution(times, precondition, vector, most_steps, share)
    return jnp.where(is_solved[None], solution, jnp.nan)


def approach_solution(
    times: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    vector: Array,
    most_steps: Array | int,
    share: Array | float,
) -> tuple[Array, Array]:
    """Conjugate gradients, and whether they left only a `share` of the squared residual.

    Any further axis of the `vector` holds separate systems.
    """

    def advance(state: PyTree) -> PyTree:
        steps, size, solution, residual, direction = state
        image, is_open = times(direction), size > goal
        length = jnp.where(is_open, size / total(direction * image), 0)[None]
        residual -= length * image
        eased = precondition(residual)
        left = total(residual * eased)
        onward = eased + jnp.where(is_open, left / size, 0)[None] * direction
        return steps + 1, left, solution + length * direction, residual, onward

    direction = precondition(vector)
    size = total(vector * direction)
    goal = share * size
    _, left, solution, *_ = lax.while_loop(
        lambda state: (state[1] > goal).any() & (state[0] < most_steps),
        advance,
        (jnp.int32(0), size, jnp.zeros_like(vector), vector, direction),
    )
    return solution, left <= goal


def _level_steps(gradient: Array, diagonal: Array) -> Array:
    size = len(diagonal) - len(gradient)
    return jnp.pad(gradient / diagonal[size:], (size, 0))
