"""Any scikit-learn regressor or classifier as a learner."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import finite_or_zero
from bvjax._base.pytree import evolve, static
from bvjax._base.status import Status, unless_invalid
from bvjax._core.data import Data, refuse_offset
from bvjax._core.design import Points, matrix_of, refuse_factors
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._families.classes import ANY_CLASSES, as_rows
from bvjax._families.families import Gamma, Gaussian, InverseGaussian, Poisson, Tweedie
from bvjax._families.family import Family
from bvjax._host import extras
from bvjax._host.messages import warn
from bvjax._kernels.tangents import without_derivative
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace, no_gradient

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from bvjax._host.estimators import FitCache

_DIGEST_WORDS = 12


class SklearnModel(Model):
    """It keeps its training rows, from which its fit can always be made again."""

    _rows: tuple[Array, ...]
    _digest: Array
    _cache: FitCache = static()

    @property
    def estimator(self) -> BaseEstimator:
        """The fitted clone."""
        rows = _host().Rows(*map(np.asarray, self._rows))
        (fit,) = self._cache.fits([np.asarray(self._digest).tobytes()], [rows])
        if isinstance(fit, _host().Changed):
            raise fit
        return fit

    def mean(self, x: Points, offset: Array | None) -> Array:
        refuse_offset(offset, "Sklearn")
        outputs = self._rows[1].shape[1:]

        def predict(batch: list[list[np.ndarray]]) -> list[np.ndarray]:
            rows = [_host().Rows(*each[2:]) for each in batch]
            fits = self._cache.fits([each[1].tobytes() for each in batch], rows)
            return [
                _host().predict(fit, own[0], outputs) for fit, own in zip(fits, batch, strict=True)
            ]

        return _on_host(
            predict,
            (len(x), *outputs),
            np.dtype(self._rows[1].dtype),
            matrix_of(x),
            self._digest,
            *self._rows,
        )

    def explanation(self) -> str:
        fit = self.estimator
        return f" {_host().complaint(fit)}" if self.status == Status.NOT_CONVERGED else ""


class Sklearn(Learner):
    """A scikit-learn regressor or classifier, cloned and fitted on the host to the drawn rows.

    Its parameters are settings too. Any `random_state` that is `None` comes from the fit's key.
    `n_jobs` is joblib's number of processes. There are no gradients.
    """

    _cache: FitCache = static()
    _classes: int | None = static()

    def __init__(self, estimator: "BaseEstimator", *, n_jobs: int | None = None) -> None:
        self._set(_cache=_host().FitCache(estimator, n_jobs), _classes=None)

    @property
    def estimator(self) -> BaseEstimator:
        return self._cache.estimator

    @property
    def n_jobs(self) -> int | None:
        return self._cache.n_jobs

    @property
    def batch_size(self) -> int:
        return self._cache.batch_size

    @property
    def is_random(self) -> bool:
        return bool(_host().unseeded(self.estimator))

    @property
    def takes_vectors(self) -> bool:
        return True

    @property
    def loss(self) -> Family | None:
        if self._cache.is_classifier:
            return ANY_CLASSES.with_classes(self._classes)
        power = _host().declared_power(self.estimator)
        named = {1: Poisson(), 2: Gamma(), 3: InverseGaussian()}
        return Tweedie(power) if power and 1 < power < 2 else named.get(power)

    def for_classes(self, classes: int | None) -> Sklearn:
        return evolve(self, _classes=classes)

    def check(self, data: Data) -> None:
        if self._cache.is_classifier and self._classes != 2:
            ANY_CLASSES.with_classes(self._classes).require_outcomes(data.y, "y", data.prior_weight)

    def setting_names(self) -> list[str]:
        return [*self.parameter_names(), *self.estimator.get_params()]

    def replace(self, **settings: Any) -> Self:
        self.require_settings(settings)
        own = {name: settings.pop(name) for name in self.parameter_names() if name in settings}
        estimator = _host().with_parameters(own.get("estimator", self.estimator), settings)
        return super().replace(**own | {"estimator": estimator})

    def search_space(self, name: str, data: Data) -> SearchSpace:
        self.require_settings([name])
        raise no_gradient(name)

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> SklearnModel:
        refuse_factors(data.x, "Sklearn")
        refuse_offset(data.offset, "Sklearn")
        valid = data.is_valid(Gaussian())
        seed = jnp.uint32(0) if key is None else jax.random.bits(key, (), jnp.uint32)
        y = data.y
        if self._cache.is_classifier:
            if self._classes is None:
                raise ValueError(
                    "Under jit, labels do not show how many classes there are. Pass "
                    "loss=bv.Categorical(classes), or `y` as rows of probabilities."
                )
            valid &= evolve(data, y=(y := as_rows(y, self._classes))).is_valid(ANY_CLASSES)
        floats = map(finite_or_zero, (matrix_of(data.x), y, data.prior_weight))
        rows = (*floats, data.copies.astype(jnp.int32), seed)

        def fit(batch: list[list[np.ndarray]]) -> list[np.ndarray]:
            sets = [_host().Rows(*each) for each in batch]
            digests, fits = zip(*self._cache.train(sets), strict=True)
            errors = [isinstance(each, Exception) for each in fits]
            if any(errors) and sets[errors.index(True)].copies.any():
                warn(_host().complaint(fits[errors.index(True)]))
            return [
                np.append(np.frombuffer(d, np.uint32), e)
                for d, e in zip(digests, errors, strict=True)
            ]

        found = _on_host(fit, (_DIGEST_WORDS + 1,), np.dtype(np.uint32), *rows)
        status = unless_invalid(valid, jnp.where(found[-1], Status.NOT_CONVERGED, Status.OK))
        return SklearnModel(status, rows, found[:-1], self._cache, _layout=Layout.of(data.x))

    def __repr__(self) -> str:
        return f"Sklearn({self.estimator!r}, n_jobs={self.n_jobs})"


def _on_host(
    function: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype, *arrays: Array
) -> Array:
    """Call `function` with a list of the argument lists that `vmap` has batched.

    Arrays cross as 32-bit words, since XLA's threads do not see the caller's x64 setting.
    """
    layouts = [(array.shape, array.dtype) for array in arrays]

    def callback(*words: Any) -> np.ndarray:
        own = [np.asarray(each) for each in words]
        batch = np.broadcast_shapes(*(each.shape[:-1] for each in own))
        own = [np.broadcast_to(each, (*batch, each.shape[-1])) for each in own]
        calls = [
            [
                np.ascontiguousarray(each[i]).view(kind).reshape(form)
                for each, (form, kind) in zip(own, layouts, strict=True)
            ]
            for i in np.ndindex(batch)
        ]
        return np.array(function(calls), dtype).reshape(*batch, -1).view(np.uint32)

    def call(*arrays: Array) -> Array:
        words = [lax.bitcast_convert_type(array, jnp.uint32).ravel() for array in arrays]
        found = jax.ShapeDtypeStruct((math.prod(shape) * dtype.itemsize // 4,), jnp.uint32)
        found = jax.pure_callback(callback, found, *words, vmap_method="expand_dims")
        return lax.bitcast_convert_type(
            found.reshape(*shape, -1) if dtype.itemsize > 4 else found.reshape(shape), dtype
        )

    message = "Sklearn fits on the host, so it has no gradient. Use bv.sweep, or bv.Custom."
    return without_derivative(call, message)(*arrays)


def _host() -> Any:
    return extras.load(".estimators", "sklearn")
