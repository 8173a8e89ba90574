"""The penalized deviance that linear learners minimize, and its gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from bvjax._base.arrays import NON_NEGATIVE, SAFE
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._families.links import Likelihood
from bvjax._kernels.sums import dot
from bvjax._solvers.columns import Columns
from bvjax._solvers.hessian import Hessian
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.scaling import Scaling, Standardized


class Penalty(Pytree):
    """½ Σ l2·β² + Σ l1·|β|, with an entry for each coefficient."""

    l2: Array
    l1: Array
    left_out: Array | None = None  # the coefficients that are held at 0, whose `l1` must be 0
    # What a matrix adds to the diagonal `l2`. It is 0, and there only for its derivative.
    coupling: Array | None = None

    def scaled(self, scaling: Scaling) -> Penalty:
        """In a solver's coordinates, where the free intercept comes first."""
        l2, l1 = scaling.per_unit(scaling.per_unit(self.l2)), scaling.per_unit(self.l1)
        coupling = jax.tree.map(
            lambda own: own / jnp.outer(scaling.spread, scaling.spread), self.coupling
        )
        scaled = Penalty(l2, l1, self.left_out, coupling)
        return jax.tree.map(lambda own: jnp.pad(own, (1, 0)), scaled)

    def allowed(self, columns: int) -> Array:
        """Which of the first coefficients may move."""
        return jnp.ones(columns, bool) if self.left_out is None else ~self.left_out[:columns]

    def value(self, coef: Array) -> Array:
        return jnp.sum(coef * self._times(coef) / 2 + self.l1 * jnp.abs(coef))

    def gradient(self, coef: Array) -> Array:
        return self._times(coef) + self.l1 * jnp.sign(lax.stop_gradient(coef))

    def _times(self, coef: Array) -> Array:
        return self.l2 * coef + (0 if self.coupling is None else dot(self.coupling, coef))

    def is_smooth_at(self, coef: Array) -> Array:
        """The active set: coefficients that `l1` does not hold at 0."""
        return (self.l1 == 0) | (coef != 0)


class Solution(Pytree):
    """Coefficients of `scaling.columns`. They are 0 where the fit failed."""

    coef: Float[Array, " k+levels"]
    scaling: Scaling
    aliased: Bool[Array, " k"]
    blamed: Bool[Array, " k"]
    iterations: Int[Array, ""]
    status: Int[Array, ""]
    null: Float[Array, " k"]  # a row whose product with it exceeds 1 cannot be estimated

    def abandoned(self, where: Array) -> Solution:
        """A stack of fits, of which some are marked as unfinished."""
        return evolve(self, status=jnp.where(where, jnp.int32(Status.NOT_CONVERGED), self.status))


class Method(NamedTuple):
    """What a solver must be ready for. Anything else is left out of its program."""

    has_l1: bool = True
    is_careful: bool = True  # if not, a fit that needs a safeguard ends as NOT_CONVERGED
    is_rough: bool = False  # if so, Newton stops as soon as other fits could start from there
    is_one_fit: bool = False  # if so, no replicates follow, but criteria that invert its Hessian


class Problem[X = Inputs](Pytree):
    """Minimize ½ Σ w·d(y, μ) plus the penalty."""

    data: Data[X]
    penalty: Penalty
    likelihood: Likelihood = static()
    intercept: bool = static()
    method: Method = static(default=Method())

    @property
    def x(self) -> X:
        return self.data.x

    def is_valid(self: Problem) -> Array:
        allowed = NON_NEGATIVE.holds(self.penalty.l2) & NON_NEGATIVE.holds(self.penalty.l1)
        return self.data.is_valid(self.likelihood.family) & allowed.all()

    def standardize(self: Problem) -> Standardized:
        return Standardized.of(self.x, Scaling.of(self.x, self.data.weight, self.intercept))

    def gradient(self: Problem, scaling: Scaling, coef: Array) -> Array:
        whole = scaling.columns(self.x)  # of which only the table is computed
        expanded = whole.expand(coef)

        def summand(rows: Data[Inputs]) -> Array:
            columns = scaling.columns(rows.x).by_cell
            y, weight, eta = self.at(rows, columns.times(expanded), absent=True)
            return columns.sums(weight * self.likelihood.score(y, eta))

        sums = self.data.sum_blocks(summand, whole.rows_per_block)
        return whole.collect(sums) + self.penalty.scaled(scaling).gradient(coef)

    def hessian(
        self, scaling: Scaling, columns: Columns, coef: Array, *, expected: bool = False
    ) -> Hessian:
        y, weight, eta = self.at(self.data, columns.times(coef), absent=True)
        if expected:
            curvature = self.likelihood.expected_curvature(eta)
        else:
            curvature = self.likelihood.observed_curvature(y, eta)
        penalty = self.penalty.scaled(scaling)
        return Hessian(columns, weight * curvature, penalty.l2, penalty.coupling)

    def at(self, rows: Data[X], product: Array, absent: bool = False) -> tuple[Array, Array, Array]:
        """The outcomes, weights and η of some rows, made harmless where the weight is 0.

        With `absent`, those that are harmless anyway stay, for the derivative in their weights.
        """
        live, eta = rows.weight > 0, product if rows.offset is None else product + rows.offset
        if absent:
            family, mu = self.likelihood.family, self.likelihood.mean(lax.stop_gradient(eta))
            is_mild = family.outcomes.holds_without_overflow(
                rows.y
            ) & family.means.holds_without_overflow(mu)
            live |= (rows.prior_weight == 0) & is_mild
        harmless = self.likelihood.start(jnp.asarray(SAFE, eta.dtype))
        weight = jnp.where(live, rows.weight, 0)
        return jnp.where(live, rows.y, SAFE), weight, jnp.where(live, eta, harmless)
