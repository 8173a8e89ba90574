"""Generalized linear models."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, PyTree

from bvjax._base.arrays import (
    NON_NEGATIVE,
    POSITIVE,
    Interval,
    Numbers,
    as_floats,
    as_scalar,
    as_setting,
    is_traced,
    to_device,
    to_host,
)
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve, stack, static
from bvjax._core.data import Data, refuse_offset
from bvjax._core.design import Points, schema_of
from bvjax._core.functions import watched
from bvjax._core.model import Model
from bvjax._families.classes import Categorical, classes_of
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_family
from bvjax._families.links import LINKS, Likelihood
from bvjax._host.messages import suggestion
from bvjax._learners.features import Features, Setting, spelled
from bvjax._learners.learner import Learner
from bvjax._learners.linear import LinearLearner, LinearModel, penalty_of, pose
from bvjax._learners.path import Fits, Path
from bvjax._learners.penalties import null_sizes, penalty_space
from bvjax._learners.penalty_matrix import as_penalty_matrix, diagonalize, is_matrix
from bvjax._learners.search_space import SearchSpace
from bvjax._learners.softmax import SoftmaxModel, spelled_out
from bvjax._solvers import glm, glm_path, softmax
from bvjax._solvers.problem import Method, Penalty, Problem, Solution

_MOST_COLUMNS, _MOST_SOFTMAX_COLUMNS = 20_000, 5000


class GLM(LinearLearner):
    """Minimizes ½ Σ w·d(y, μ) + ½ Σ penalty·β² + Σ l1·|β| + ½ Σ k·u².

    β are the ordinary columns, unscaled, and u the levels of `cred` terms, the steps of `ordered`
    ones and the second differences of `smooth` ones. The intercept is free.

    Args:
        family: the family whose deviance d is minimized. `Categorical` gives softmax regression.
        link: "identity", "log", "inverse", "logit", "probit" or "cloglog". By default identity
            for Gaussian, logit for Binomial and log for the rest.
        penalty: a scalar, one value for each column, a dict by term, or a matrix S for ½ βᵀSβ.
        l1: a scalar, an array or a dict, for the lasso. A dict may name an `ordered` column.
        k: a positive scalar, or a dict by factor, such as `{"Region": 50.0, "a:b": 9.0}`.
        intercept: whether to fit one.
        basis: a function from `x` to the matrix of columns.
        terms: the terms of the formula to use; by default all.
    """

    family: Family = static()
    link: str | None = static()
    penalty: Setting
    l1: Setting
    k: Setting | None
    intercept: bool = static()
    basis: Callable[[Array], Array] | None
    terms: tuple[str, ...] | None = static()
    _method: Method = static()
    _multiple: Array | None  # of a matrix, while it is tuned

    def __init__(
        self,
        family: Family,
        *,
        link: str | None = None,
        penalty: Numbers | Mapping[str, Numbers] = 0.0,
        l1: Numbers | Mapping[str, Numbers] = 0.0,
        k: Numbers | Mapping[str, Numbers] | None = None,
        intercept: bool = True,
        basis: Callable[[Array], Array] | None = None,
        terms: Sequence[str] | None = None,
    ) -> None:
        if isinstance(family, Categorical):
            _require_softmax(link, penalty, l1)
        elif link is not None and link not in LINKS:
            raise ValueError(f"There is no `link` {link!r}. {suggestion(link, LINKS)}")
        lasso = _by_name(l1, "l1", NON_NEGATIVE, as_setting)
        if is_matrix(penalty) and _is_known_lasso(l1):
            raise ValueError("A `penalty` that is a matrix cannot go with `l1`. Leave one out.")
        self._set(
            family=as_family(family, "family", takes_classes=True),
            link=link,
            penalty=as_penalty_matrix(penalty)
            if is_matrix(penalty)
            else _by_name(penalty, "penalty", NON_NEGATIVE, as_setting),
            l1=lasso,
            k=None if k is None else _by_name(k, "k", POSITIVE, as_scalar),
            intercept=bool(intercept),
            basis=None if basis is None else watched(basis, "basis"),
            terms=None if terms is None else (terms,) if isinstance(terms, str) else tuple(terms),
            _method=Method(),
            _multiple=None,
        )

    @property
    def loss(self) -> Family:
        return self.family

    @property
    def is_linear(self) -> bool | Array:
        leaves = jax.tree.leaves(to_host(self.l1))
        return self.likelihood.is_least_squares and sum(map(xp.sum, leaves)) == 0

    @property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.family, self.link or self.family.default_link)

    def lean(self) -> GLM:
        return self if self.takes_vectors else super().lean()

    def check(self, data: Data) -> None:
        self.family.require_outcomes(data.y, "y", data.prior_weight)

    def check_settings(self, x: Points) -> None:
        if self.terms is not None:
            self.features(x)  # which checks them
        schema = schema_of(x)
        marked = [own.term for own in schema.with_strength] if schema else []
        picked = marked if self.terms is None else [spelled(own, marked) for own in self.terms]
        if not (has_strengths := bool(set(marked) & set(picked))) and jax.tree.leaves(self.k):
            raise ValueError(
                "`k` belongs to cred() terms, ordered() and smooth(), and the model has none. "
                "Mark a term, or leave `k` out."
            )
        plain = [own for own in (self.penalty, self.l1) if not isinstance(own, Mapping)]
        is_idle = has_strengths and x.shape[1] == sum(map(len, schema.curves if schema else ()))
        if is_idle and not is_traced(plain) and any(np.asarray(own).any() for own in plain):
            raise ValueError(
                "`penalty` and `l1` touch only plain columns, and the formula has none. "
                "A cred(), ordered() or smooth() term is shrunk by `k`."
            )

    @property
    def takes_vectors(self) -> bool:
        return isinstance(self.family, Categorical)

    @property
    def takes_padding(self) -> bool:
        return super().takes_padding and not self.takes_vectors

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> Model:
        features, problem = self.pose(data)
        if self.takes_vectors:
            fit = softmax.solve(problem, warm_start)
            return SoftmaxModel(fit.status, features, fit, self.family)
        return LinearModel.of(data.x, features, problem, glm.solve(problem, warm_start))

    def init_warm_start(
        self, data: Data, key: Array | None, earlier: PyTree = None
    ) -> tuple[Model, PyTree]:
        features, problem = self.pose(data)
        if self.takes_vectors:
            fit = softmax.solve(problem, None)
            model = SoftmaxModel(fit.status, features, fit, self.family)
            return model, softmax.warm_start_from(problem, fit)
        design, guess = earlier or (problem.standardize(), None)
        solution, pooled_fit = glm.init_warm_start(problem, design, guess)
        return LinearModel.of(data.x, features, problem, solution), (design, pooled_fit)

    def blank_start(self, data: Data) -> glm.WarmStart:
        problem = self.pose(data)[1]
        return (design := problem.standardize()), glm.blank_pooled_fit(problem, design)

    def specialized(self, x: Points | None = None) -> GLM:
        return self._for_lasso([self.l1])

    def rough(self) -> GLM:
        return evolve(self, _method=self._method._replace(is_rough=True))

    def _for_lasso(self, l1: list[Setting]) -> GLM:
        has_l1 = is_traced(l1) or _is_known_lasso(l1)
        return evolve(self, _method=self._method._replace(has_l1=has_l1))

    def for_one_fit(self, x: Points, is_reml: bool) -> GLM:
        if self.takes_vectors:
            raise ValueError("One fit cannot score classes. Use bv.KFold, or a number of folds.")
        if _is_known_lasso(self.l1):
            raise ValueError(
                "Leaving one out and REML need quadratic penalties, so `l1` must be 0. "
                "Use bv.KFold, or in bv.Tuned a number of folds."
            )
        alone = evolve(self, _method=self._method._replace(has_l1=False, is_one_fit=True))
        alone.features(x)  # which checks their size
        return alone

    def setting(self, name: str) -> PyTree:
        value = super().setting(name)
        return value * self._multiple if name == "penalty" and self._multiple is not None else value

    def with_setting(self, name: str, value: PyTree) -> Learner:
        """A number in place of a matrix is a multiple of it."""
        if name == "penalty" and is_matrix(self.penalty) and not is_matrix(value):
            return evolve(self, _multiple=value)
        return super().with_setting(name, value)

    def search_space(self, name: str, data: Data) -> SearchSpace:
        if name not in ("penalty", "l1", "k"):
            return super().search_space(name, data)
        if name == "l1" and (is_matrix(self.penalty) or self.takes_vectors):
            raise ValueError("`l1` goes with neither a matrix nor Categorical. Tune `penalty`.")
        features = self.features(data.x)
        if self.takes_vectors:  # whose curvature is about that of least squares, over the classes
            weight = data.prior_weight / (classes_of(self.family) or 1)
            data = evolve(data, y=jnp.zeros(len(data)), prior_weight=weight)
            self = evolve(self, family=Gaussian(), link=None)
        sizes = null_sizes(evolve(self, k=jnp.ones(())), data)
        return penalty_space(name, self.setting(name), features, sizes)

    def features(self, x: Points) -> Features:
        return Features.of(x, self.basis, self.terms, self.intercept, self._method.is_one_fit)

    def pose(self, data: Data) -> tuple[Features, Problem]:
        features = self.features(data.x)
        if self.takes_vectors and features.size > _MOST_SOFTMAX_COLUMNS:
            raise ValueError(
                f"Softmax regression takes at most {_MOST_SOFTMAX_COLUMNS:,} columns and levels, "
                f"not {features.size:,}. Use Custom."
            )
        if len(features.names) > _MOST_COLUMNS:
            raise ValueError(
                f"GLM takes at most {_MOST_COLUMNS:,} columns, not {len(features.names):,}. "
                "Use Ridge, or cred() for a factor of many levels."
            )
        has_matrix, method = is_matrix(self.penalty), self._method
        if has_matrix:
            features, penalty = self._rotated(features, data)
            method = method._replace(has_l1=False)
        else:
            l1 = self.l1 if method.has_l1 else jax.tree.map(jnp.zeros_like, self.l1)
            penalty = penalty_of(features, self.penalty, l1, self.k)
        if has_matrix or method.is_one_fit or self.takes_vectors:  # a traced `l1` cannot be refused
            has_l1 = sum(map(jnp.sum, jax.tree.leaves(self.l1))) != 0
            penalty = evolve(penalty, l2=jnp.where(has_l1, jnp.nan, penalty.l2))
        problem = pose(data, features, penalty, self.likelihood, self.intercept, method)
        if self.takes_vectors:
            refuse_offset(data.offset, "Softmax regression")
            problem = evolve(problem, data=problem.data.with_x(spelled_out(problem.x)))
        return features, problem

    def _rotated(self, features: Features, data: Data) -> tuple[Features, Penalty]:
        if features.schema is not None and (self.basis is None or features.factors):
            raise ValueError(
                "A `penalty` that is a matrix is for raw arrays. In a formula use smooth() or "
                "ordered(), or else fit bv.Data(np.asarray(data.x), ...)."
            )
        matrix, multiple = as_floats(self.penalty, "penalty"), self._multiple
        rows = features.inputs(data.x), data.prior_weight, self.intercept
        rotation, penalty = diagonalize(matrix, 1 if multiple is None else multiple, *rows)
        return evolve(features, rotation=rotation), penalty

    @property
    def merges_ties(self) -> bool:
        return not is_matrix(self.penalty)  # whose rotation must not differ between folds

    def path_key(self) -> Hashable:
        """A model of some plain terms is that of them all, with the others held at 0."""
        if is_matrix(self.penalty):
            return id(self)
        is_by_column = any(map(np.ndim, jax.tree.leaves((self.penalty, self.l1))))
        if self.terms is None or self.basis is not None or is_by_column:
            return super().path_key()
        factors = tuple(
            sorted(term for term in self.terms if re.match(r"(cred|ordered|smooth) ?\(", term))
        )
        return LinearLearner.path_key(evolve(self, terms=factors))

    def as_path(self, learners: Sequence[GLM]) -> Path:
        if len(learners) == 1:
            return super().as_path(learners)
        settings = stack([(own.penalty, own.l1, own.k) for own in learners])
        whole, terms = self._for_lasso([settings[1]]), None
        if any(own.terms != self.terms for own in learners):
            every = tuple(dict.fromkeys(term for own in learners for term in own.terms or ()))
            whole = evolve(whole, terms=every)
            terms = np.array([[term in (own.terms or ()) for term in every] for own in learners])
        return _Penalties(whole, len(learners), settings, to_device(terms))


class _Penalties(Path[GLM]):
    """They share the draws and the standardized design."""

    settings: tuple[Setting, Setting, Setting | None]
    has_term: Bool[Array, "learners terms"] | None

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        features, problem = self.learner.pose(data)
        solutions = glm_path.solve(problem, self._penalties(features), warm_start)
        return _fits(data.x, features, problem, solutions)

    def init_warm_start(self, data: Data, key: Array) -> tuple[Fits, PyTree]:
        features, problem = self.learner.pose(data)
        solutions, warm_start = glm_path.init_warm_start(problem, self._penalties(features))
        return _fits(data.x, features, problem, solutions), warm_start

    def _penalties(self, features: Features) -> Penalty:
        penalties = jax.vmap(lambda settings: penalty_of(features, *settings))(self.settings)
        if self.has_term is None:
            return penalties
        terms = [spelled(own, features.terms) for own in self.learner.terms or ()]
        is_of_term = np.equal.outer(np.array(terms, object), features.terms)
        is_kept = (self.has_term[:, :, None] & is_of_term[None]).any(axis=1)
        left_out = jnp.pad(~is_kept, [(0, 0), (0, features.size - len(features.terms))])
        return Penalty(penalties.l2, jnp.where(left_out, 0, penalties.l1), left_out)


def _fits(x: Points, features: Features, problem: Problem, solutions: Solution) -> Fits:
    """The fits of one problem under several penalties. They share a scaling, and so a product."""
    scaling = jax.tree.map(lambda leaf: leaf[0], solutions.scaling)
    models = LinearModel.of(x, features, problem, evolve(solutions, scaling=scaling))
    return Fits(models.status, models.mean)


def _is_known_lasso(l1: Any) -> bool:
    return not is_traced(l1) and any(np.asarray(own).any() for own in jax.tree.leaves(l1))


def _require_softmax(link: str | None, penalty: Any, l1: Any) -> None:
    if link not in (None, "softmax") or is_matrix(penalty) or _is_known_lasso(l1):
        raise ValueError(
            "Under Categorical, a GLM takes no other `link`, no `l1`, and no `penalty` that is a "
            "matrix. Leave it out."
        )


def _by_name(value: Any, name: str, allowed: Interval, convert: Callable[..., Array]) -> Setting:
    if isinstance(value, Mapping):
        return {term: as_scalar(each, name, allowed) for term, each in value.items()}
    return convert(value, name, allowed)
