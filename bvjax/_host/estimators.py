"""Fitting scikit-learn estimators, and remembering the fits.

A JAX model can hold only arrays. So it holds its training rows, and its fit is looked up here by
their digest, or made again from them.
"""

import collections
import dataclasses
import hashlib
import inspect
import pickle
import threading
import warnings
from typing import Any, NamedTuple

import joblib
import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bvjax._host import machine

_FITS_PER_WORKER = 4
_BATCHES_KEPT = machine.workers() + 1  # one for each lane, and one more


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    copies: np.ndarray
    seed: np.ndarray


@dataclasses.dataclass(eq=False)
class Workshop:
    """One estimator's fits. Each is a fitted clone, or the error that it raised."""

    estimator: Any
    n_jobs: int | None

    def __post_init__(self) -> None:
        if not all(hasattr(self.estimator, name) for name in ("fit", "predict", "get_params")):
            raise ValueError(
                f"`estimator` must be a scikit-learn regressor, not {self.estimator!r}."
            )
        self.estimator = clone(self.estimator)
        if is_classifier(self.estimator):
            raise ValueError(
                "`estimator` is a classifier, whose labels are not means. Pass a regressor."
            )
        self.batch_size = _FITS_PER_WORKER * joblib.effective_n_jobs(self.n_jobs)
        self._fits: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        try:
            self._fingerprint: Any = joblib.hash((self.estimator, self.n_jobs))
        except pickle.PicklingError:  # it holds a lambda, so it equals only itself
            self._fingerprint = object()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workshop) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workshop, (self.estimator, self.n_jobs)

    def fits(self, digests: list[bytes], batch: list[Rows]) -> list[Any]:
        with self._lock:
            found = {digest: self._fits[digest] for digest in digests if digest in self._fits}
        missing = {
            digest: rows for digest, rows in zip(digests, batch, strict=True) if digest not in found
        }
        if missing:
            work = (joblib.delayed(_fit)(self.estimator, rows) for rows in missing.values())
            parallel = joblib.Parallel(self.n_jobs if len(missing) > 1 else 1)
            found |= zip(missing, parallel(work), strict=True)
        with self._lock:
            for digest, fit in found.items():
                self._fits[digest] = fit
                self._fits.move_to_end(digest)
            while len(self._fits) > max(_BATCHES_KEPT * self.batch_size, len(found)):
                self._fits.popitem(last=False)
        return [found[digest] for digest in digests]


def digest(rows: Rows) -> bytes:
    found = hashlib.sha256()
    for part in rows:
        found.update(part.tobytes())
    return found.digest()


def unseeded(estimator: Any) -> list[str]:
    parameters = estimator.get_params().items()
    return [name for name, value in parameters if value is None and name.endswith("random_state")]


def predict(fit: Any, x: np.ndarray) -> np.ndarray:
    """NaN if fitting or predicting raised."""
    if not isinstance(fit, Exception):
        try:
            return np.reshape(fit.predict(x), len(x))
        except Exception as error:
            warnings.warn(complaint(error), RuntimeWarning, stacklevel=1)
    return np.full(len(x), np.nan)


def complaint(error: Exception) -> str:
    return f"The estimator raised {type(error).__name__}: {str(error).rstrip('.')}."


def _fit(estimator: Any, rows: Rows) -> Any:
    estimator, drawn = clone(estimator), np.repeat(np.arange(len(rows.y)), rows.copies)
    estimator.set_params(**dict.fromkeys(unseeded(estimator), int(rows.seed)))
    try:
        return estimator.fit(
            rows.x[drawn], rows.y[drawn], **_weighting(estimator, rows.weight[drawn])
        )
    except Exception as error:  # any error is one failed replicate, as for the other learners
        return error


def _weighting(estimator: Any, weight: np.ndarray) -> dict[str, np.ndarray]:
    prefix = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    passes_on = inspect.getfullargspec(inspect.unwrap(estimator.fit)).varkw is not None
    if (weight != 1).any() and (passes_on or has_fit_parameter(estimator, "sample_weight")):
        return {f"{prefix}sample_weight": weight}
    if (weight != weight[:1]).any():
        raise ValueError(
            f"{type(estimator).__name__} takes no weights, which the data or Boosting gave it. "
            "Choose one that does."
        )
    return {}


def with_parameters(estimator: Any, parameters: dict[str, Any]) -> Any:
    return clone(estimator).set_params(**parameters)
