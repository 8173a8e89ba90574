"""The model that `GLM` and `Ridge` both make."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._base.arrays import Numbers, aligned, as_floats
from bvjax._base.pytree import evolve, identity, signature, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.design import Design, Points
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._core.summary import Summary, goodness_of_fit
from bvjax._families.family import Family
from bvjax._families.links import Likelihood
from bvjax._host.messages import listing
from bvjax._kernels.batching import in_any_replicate
from bvjax._kernels.entry import entry_point
from bvjax._kernels.linalg import diagonal
from bvjax._kernels.sums import dot, matvec
from bvjax._learners import tariff
from bvjax._learners.effects import (
    effect_variances,
    effective_weights,
    level_weights,
    rate_levels,
    recentred,
)
from bvjax._learners.features import Features, Setting
from bvjax._learners.learner import Learner
from bvjax._solvers import criteria, inference
from bvjax._solvers.hessian import Hessian, Inverse
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.problem import Method, Penalty, Problem, Solution
from bvjax._solvers.scaling import Standardized


def penalty_of(features: Features, l2: Setting, l1: Setting, k: Setting | None) -> Penalty:
    """A learner's settings, for each column and level."""
    spare = 0, features.size - len(features.names)
    every = jnp.pad(features.per_column(l2, "penalty"), spare) + features.strengths(k, l1)
    return Penalty(every, jnp.pad(features.per_column(l1, "l1"), spare))


def pose(
    data: Data,
    features: Features,
    penalty: Penalty,
    likelihood: Likelihood,
    intercept: bool,
    method: Method,
) -> Problem:
    rows = evolve(data.with_x(features.inputs(data.x)), groups=None)
    return Problem(rows, penalty, likelihood, intercept, method)


class LinearModel(Model):
    """link(mean) = intercept + columns·coef + the effects of the row's levels + offset."""

    _features: Features
    _solution: Solution
    _penalty: Penalty
    _likelihood: Likelihood = static()
    _is_careful: bool = static()  # if not, it fails unless it can estimate every row

    @classmethod
    def of(cls, x: Points, features: Features, problem: Problem, fit: Solution) -> LinearModel:
        is_float32 = fit.coef.dtype == jnp.float32
        if isinstance(x, Design) and features.factors and problem.intercept and is_float32:
            fit = recentred(features, x, problem.data.weight, fit)
        statics = problem.likelihood, problem.method.is_careful
        return cls(fit.status, features, fit, problem.penalty, *statics, _layout=Layout.of(x))

    def trained_on(self, data: Data) -> Model:
        """One structure for every model that users get, so that they can stack them."""
        return evolve(super().trained_on(data), _is_careful=True)

    @property
    def family(self) -> Family:
        return self._likelihood.family

    @property
    def coef(self) -> Array:
        """One coefficient for each column, in the column's own units."""
        slopes = self._slopes[..., : len(self._features.names)]
        if (rotation := self._features.rotation) is not None:
            slopes = matvec(rotation.matrix, slopes)
        return self.unless_failed(slopes)

    @property
    def effects(self) -> dict[str, Array]:
        """For each `cred` or `ordered` factor, what each level adds on the link scale."""
        every = self.unless_failed(jnp.concatenate([self._slopes, self._coded], axis=-1))
        return self._features.by_factor(every) | {
            curve.name: jnp.cumulative_sum(steps, axis=-1, include_initial=True)
            for curve, steps in self._features.by_curve(every).items()
            if curve.levels
        }

    @property
    def levels(self) -> dict[str, tuple[Hashable, ...]]:
        """For each of those factors, its levels in the order of `effects`."""
        ordered = {own.name: own.levels for own in self._features.curves if own.levels}
        return {factor.name: factor.levels for factor in self._features.factors} | ordered

    @property
    def intercept(self) -> Array:
        shift = jnp.sum(self._slopes * self._centre, axis=-1)
        return self.unless_failed(self._solution.coef[..., 0] - shift)

    @property
    def link(self) -> str:
        return self._likelihood.link_name

    @property
    def base_level(self) -> Array:
        """The linear predictor at the base of every table in `ratings`, with no `cred` effect."""
        if (base := tariff.base_row(self)) is None or self._features.basis is not None:
            raise ValueError(
                "A base needs a bare `fit` to data from Data.from_frame, whose terms can be made "
                "from a new frame. Use `intercept`."
            )
        slopes, centre = (
            np.asarray(own, float) for own in (self._slopes, self._solution.scaling.centre)
        )
        columns = np.pad(
            base[1][self._features.positions], (0, len(slopes) - len(self._features.names))
        )
        level = float(self._solution.coef[0]) + slopes @ (
            columns - self._features.dense_origin() - centre
        )
        return as_floats(level, "base")

    @property
    def base_rate(self) -> Array:
        """The mean there. Under a log link, a row's is this times its relativities."""
        return self._likelihood.link.inverse(self.base_level)

    @property
    def aliased(self) -> Array:
        """Which columns depend on earlier ones, and so have coefficient 0."""
        aliased = self._solution.aliased[..., 1 : len(self._names)]
        rotation = self._features.rotation
        return aliased if rotation is None else rotation.columns_without(aliased)

    @property
    def iterations(self) -> Array:
        return self._solution.iterations

    @property
    def _slopes(self) -> Array:
        spread = self._solution.scaling.spread
        return jnp.divide(*aligned(self._solution.coef[..., 1 : 1 + spread.shape[-1]], spread))

    @property
    def _coded(self) -> Array:
        return self._solution.coef[..., self._solution.aliased.shape[-1] :]

    @property
    def _centre(self) -> Array:
        return jnp.add(*aligned(self._solution.scaling.centre, self._features.dense_origin()))

    @property
    def _names(self) -> tuple[str, ...]:
        return ("Intercept", *self._features.names)

    @property
    def parameters(self) -> Array:
        return self._solution.coef

    def with_parameters(self, parameters: Array) -> LinearModel:
        return evolve(self, _solution=evolve(self._solution, coef=parameters))

    def mean(self, x: Points, offset: Array | None) -> Array:
        inputs = self._features.inputs(x)
        eta = self._solution.scaling.predictor(inputs, self._solution.coef)
        eta = eta if offset is None else jnp.add(*aligned(eta, offset))
        mu = self._likelihood.link.inverse(jnp.where(self.status[..., None] == Status.OK, eta, 1))
        if not self._is_careful:
            return mu
        return jnp.where(self._is_undetermined(inputs, mu.shape), jnp.nan, mu)

    def _is_undetermined(self, x: Inputs, shape: tuple[int, ...]) -> Array:
        """Which rows the training rows leave without an estimate."""
        x = evolve(x, codes=x.codes[: len(x.dummies)], levels=())
        x, scaling, null = lax.stop_gradient((x, self._solution.scaling, self._solution.null))
        return lax.cond(
            in_any_replicate(null != 0),
            lambda: jnp.abs(scaling.predictor(x, null)) > 1,
            lambda: jnp.zeros(shape, bool),
        )

    def explanation(self) -> str:
        if (names := self._culprits()) == ["Intercept"] and self.status == Status.SEPARATED:
            return " Every outcome is alike and on the edge of the range, which no penalty mends."
        return f" Columns: {listing(names)}." if names else ""

    def _culprits(self) -> list[str]:
        features, (intercept, *blamed) = self._features, self._solution.blamed.tolist()
        if features.rotation is not None:
            blamed = (~features.rotation.columns_without(~self._solution.blamed[1:])).tolist()
        terms = [*features.terms, *(f.term for f in features.expanded for _ in f.levels)]
        found = dict(zip([*features.names, *terms[len(features.names) :]], blamed, strict=True))
        if intercept and self.status == Status.SEPARATED and features.schema:
            # A base level has no column. It runs away as the intercept against all the others.
            for term, base in features.schema.bases.items():
                own = [name for name, of in zip(features.names, terms, strict=False) if of == term]
                if own and all(map(found.get, own)):
                    found |= dict.fromkeys(own, False) | {f"{base} (the base level)": True}
        return [name for name in found if found[name]] or ["Intercept"] * intercept

    def leave_one_out(self, data: Data) -> Array:
        return criteria.leave_one_out(self._problem(data), self._solution)

    def reml(self, data: Data) -> Array:
        return criteria.reml(self._problem(data), self._solution)

    def _problem(self, data: Data) -> Problem:
        statics = (
            self._likelihood,
            self._solution.scaling.intercept,
            Method(is_careful=self._is_careful),
        )
        return pose(data, self._features, self._penalty, *statics)

    def summarize(self, data: Data) -> Summary:
        scaling, coef, count = self._solution.scaling, self._solution.coef, len(self._names)
        problem, features = self._problem(data), self._features
        columns = Standardized.of(problem.x, scaling).columns
        hessian = problem.hessian(scaling, columns, coef, expected=True)
        active = self._penalty.scaled(scaling).is_smooth_at(coef)[: columns.width]
        inverse = hessian.invert(active & ~self._solution.aliased)
        mu = self.unless_failed(self.mean(data.x, data.offset))
        fit = goodness_of_fit(self.family, data, mu, inference.effective_rank(hessian, inverse))

        slopes = jnp.pad(jnp.diag(1 / scaling.spread), ((0, 0), (1, 0)))
        level, is_placed = (-dot(self._centre, slopes)).at[0].set(1), inverse.kept[:count]
        if features.rotation is not None:
            slopes = dot(features.rotation.matrix, slopes)
            is_placed = is_placed.at[1:].set(~self.aliased)
        contrasts = jnp.vstack([level, slopes])[:count]
        size = lax.stop_gradient(jnp.abs(contrasts).max(axis=1))  # whose square may overflow
        covariance = inference.covariance(hessian, inverse, contrasts / size[:, None])
        variances = diagonal(covariance)
        root = lax.rsqrt(jnp.where(variances > 0, variances, 1))
        error = size * jnp.sqrt(fit.dispersion) * jnp.sqrt(variances)
        error = self.unless_failed(jnp.where(is_placed, error, jnp.nan))
        spent = self.unless_failed(inference.degrees_spent(hessian, inverse))
        shown = slice(not scaling.intercept, None)
        return Summary(
            self._names[shown],
            jnp.append(self.intercept, self.coef)[shown],
            error[shown],
            *fit,
            self.family,
            self._likelihood.link_name,
            **self._credibilities(data.x, hessian, inverse, fit.dispersion),
            _correlation=lax.stop_gradient(covariance * jnp.outer(root, root))[shown, shown],
            df={own.term: each.sum() for own, each in features.by_curve(spent[1:]).items()},
        )

    @entry_point
    def ratings(self, data: Data, *, tabled: Data | None = None) -> dict[str, Rating]:
        """A table for each term of a formula, from the training `data`.

        The values that get a row, and their weights, are those in `tabled`; by default in `data`.
        """
        if self._features.schema is None:
            return {}
        summary, unit = self.summary(data), "relativity" if self.link == "log" else "effect"
        plain = tariff.plain_tables(self, self._features, summary, tabled or data, unit)
        credible = self.credibility_tables(data, summary)
        if tabled is not None:
            credible = {
                name: dataclasses.replace(own, weight=level_weights(self._features, name, tabled))
                for name, own in credible.items()
            }
        return tariff.combined(plain, credible)

    def credibility_tables(self, data: Data, summary: Summary) -> dict[str, Rating]:
        if not self._features.factors:
            return {}
        data = data.take(np.flatnonzero(np.asarray(data.weight)))
        effects = {factor: self.effects[factor.name] for factor in self._features.factors}
        return rate_levels(
            effects, summary, self._likelihood, data, self.predict(data.x, data.offset)
        )

    def _credibilities(
        self, x: Numbers, hessian: Hessian, inverse: Inverse, dispersion: Array
    ) -> dict[str, Any]:
        """Each factor's Z, its effects' errors against their mean, and its levels' weights."""
        if not (features := self._features).factors:
            return {}
        k = features.by_factor(self._penalty.l2)
        weights = effective_weights(features, x, hessian.weight, k)
        z = {name: weights[name] / (weights[name] + k[name]) for name in k}
        variances = effect_variances(features, self._solution.scaling, hessian, inverse)
        errors = {name: jnp.sqrt(dispersion * own) for name, own in variances.items()}
        found = {"z": z, "effect_error": errors, "level_weight": weights}
        return jax.tree.map(self.unless_failed, found)


class LinearLearner(Learner):
    """What `GLM` and `Ridge` share."""

    if TYPE_CHECKING:  # each declares them itself, to keep the order of its fields
        intercept: bool
        basis: Callable[[Array], Array] | None
        _method: Method

    def features(self, x: Points) -> Features:
        raise NotImplementedError

    def pose(self, data: Data) -> tuple[Features, Problem]:
        raise NotImplementedError

    def lean(self) -> Self:
        return evolve(self, _method=self._method._replace(is_careful=False))

    @property
    def merges_ties(self) -> bool:
        return True

    @property
    def takes_padding(self) -> bool:
        return self.basis is None  # which may read all the rows at once

    def most_parameters(self, data: Data) -> float:
        return self.features(data.x).size + self.intercept

    def path_key(self) -> Hashable:
        """Equal for learners that differ only in their penalties."""
        return signature(self), identity(self.basis)
