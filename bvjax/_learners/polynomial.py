"""Polynomial least squares in one variable."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import as_count, finite_or_zero
from bvjax._base.pytree import evolve, static
from bvjax._base.status import Status, unless_invalid
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._core.summary import Summary, goodness_of_fit
from bvjax._families.families import Gaussian
from bvjax._kernels.sums import dot, norm
from bvjax._learners.learner import Learner
from bvjax._learners.path import Fits, Path
from bvjax._solvers import polynomial
from bvjax._solvers.criteria import has_digits

_MOST_DEGREE = 500
_MOST_LEAN_DEGREE = 5  # above it, some replicate usually needs care


class PolynomialModel(Model):
    """intercept + coef₀·x + coef₁·x² + … + offset.

    Predictions come from orthogonal polynomials, and are more accurate than these coefficients.
    """

    _fit: polynomial.PolynomialFit

    @property
    def intercept(self) -> Array:
        return self._powers[..., 0]

    @property
    def coef(self) -> Array:
        """The coefficients of x, x², …"""
        return self._powers[..., 1:]

    @property
    def aliased(self) -> Array:
        """Which powers the distinct points cannot determine; they have coefficient 0."""
        return self._fit.recurrence.gain == 0

    @property
    def _powers(self) -> Array:
        return self.unless_failed(_powers(self))

    @property
    def parameters(self) -> Array:
        return self._fit.coef

    def with_parameters(self, parameters: Array) -> PolynomialModel:
        return evolve(self, _fit=evolve(self._fit, coef=parameters))

    def mean(self, x: Points, offset: Array | None) -> Array:
        return self.means(x, offset, [len(self._fit.coef) - 1])[0]

    def means(self, x: Points, offset: Array | None, degrees: Sequence[int]) -> Array:
        """The predictions of the fits of these `degrees`, none above this one."""
        sums = self._fit.recurrence.partial_sums(
            self._fit.coef, self._layout.variable(x, "Polynomial")
        )
        return jnp.stack([sums[k] if offset is None else sums[k] + offset for k in degrees])

    def leave_one_out(self, data: Data) -> Array:
        variable, fit = self._layout.variable(data.x, "Polynomial"), self._fit.recurrence
        rest = 1 - data.share * (1 + jnp.sum(fit.values(variable) ** 2, axis=0))
        residual = finite_or_zero(data.y - self.mean(data.x, data.offset))
        held_out = data.y - residual / jnp.where(has_digits(rest), rest, 1)
        return jnp.where(has_digits(rest), held_out, jnp.nan)

    def summarize(self, data: Data) -> Summary:
        kept = jnp.append(True, ~self.aliased)
        mu = self.unless_failed(self.mean(data.x, data.offset))
        fit = goodness_of_fit(self.family, data, mu, kept.sum())
        error = jax.vmap(norm)(_monomials(self).T) * jnp.sqrt(fit.dispersion / data.weight.sum())
        names = ("Intercept", "x", *(f"x^{k}" for k in range(2, len(kept))))[: len(kept)]
        error = jnp.where(kept, error, jnp.nan)
        return Summary(names, self._powers, error, *fit, self.family, "identity")


class Polynomial(Learner):
    """Least squares on 1, x, …, x to the `degree`."""

    degree: int = static()
    _is_careful: bool = static()

    def __init__(self, degree: int = 1) -> None:
        self._set(degree=as_count(degree, "degree", least=0, most=_MOST_DEGREE), _is_careful=True)

    @property
    def is_linear(self) -> bool:
        return True

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> PolynomialModel:
        layout, valid = Layout.of(data.x), data.is_valid(Gaussian())
        # Each array is made safe on its own, so that those which replicates share stay shared.
        y = data.y_less_offset
        x, weight = map(finite_or_zero, (layout.variable(data.x, "Polynomial"), data.weight))
        weight = jnp.where((weight > 0).any(), jnp.where(weight < 0, 0, weight), 1)
        fit = polynomial.solve(self.degree, self._is_careful, x, y, weight)
        return PolynomialModel(_status(valid, fit.resolved.all()), fit, _layout=layout)

    def lean(self) -> Polynomial:
        return evolve(self, _is_careful=self.degree > _MOST_LEAN_DEGREE)

    def for_one_fit(self, x: Points, is_reml: bool) -> Polynomial:
        if is_reml:
            raise ValueError("REML weighs penalties, and Polynomial has none. Use bv.LeaveOneOut.")
        return self

    @property
    def takes_padding(self) -> bool:
        return True

    def most_parameters(self, data: Data) -> float:
        return self.degree + 1

    def path_key(self) -> Hashable:
        return Polynomial

    def as_path(self, learners: Sequence[Polynomial]) -> Path:
        degrees = tuple(learner.degree for learner in learners)
        return _Degrees(Polynomial(max(degrees)), len(degrees), degrees)


class _Degrees(Path[Polynomial]):
    """The fit of the highest degree holds all the others."""

    degrees: tuple[int, ...] = static()

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        model, degrees = self.learner.solve(data, key), np.array(self.degrees)
        resolved = jnp.argmin(jnp.append(model._fit.resolved, False)) > degrees

        def mean(x: Points, offset: Array | None) -> Array:
            return model.means(x, offset, self.degrees)

        status = _status(model.status != Status.INVALID, resolved)
        return Fits(status, mean, model._fit.squared_error[degrees])


def _status(valid: Array, resolved: Array) -> Array:
    status = jnp.where(resolved, Status.OK, Status.ILL_CONDITIONED)
    return unless_invalid(valid, status)


def _monomials(model: PolynomialModel) -> Array:
    return model._fit.recurrence.monomials(model._layout.origin[0])


@jax.jit
def _powers(model: PolynomialModel) -> Array:
    if model.status.ndim:
        return jax.vmap(_powers)(model)
    return dot(model._fit.coef, _monomials(model))
