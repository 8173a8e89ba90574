"""Fitting scikit-learn estimators, and remembering the fits.

A JAX model can hold only arrays. So it holds its training rows, and its fit is looked up here by
their digest, or made again from them.
"""

import collections
import dataclasses
import hashlib
import inspect
import io
import pickle
import re
import threading
from typing import Any, NamedTuple

import joblib
import numpy as np
import sklearn
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bvjax._host import machine
from bvjax._host.messages import warn

_FITS_PER_WORKER = 4
_BATCHES_KEPT = machine.workers() + 1  # one for each shard, and one more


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
        self._routes_metadata = sklearn.get_config()["enable_metadata_routing"]
        self._fingerprint = _fingerprint((self.estimator, self.n_jobs, self._routes_metadata))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workshop) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workshop, (self.estimator, self.n_jobs)

    def fits(self, digests: list[bytes], batch: list[Rows], anew: bool = False) -> list[Any]:
        """Training fits `anew`, since a function in the estimator may read what has changed."""
        with self._lock:
            found = {own: self._fits[own] for own in digests if own in self._fits and not anew}
        missing = {
            digest: rows for digest, rows in zip(digests, batch, strict=True) if digest not in found
        }
        if missing:
            work = (
                joblib.delayed(_fit)(self.estimator, rows, self._routes_metadata)
                for rows in missing.values()
            )
            parallel = joblib.Parallel(self.n_jobs if len(missing) > 1 else 1)
            found |= zip(missing, parallel(work), strict=True)
        with self._lock:
            for digest, fit in found.items():
                self._fits[digest] = fit
                self._fits.move_to_end(digest)
            while len(self._fits) > max(_BATCHES_KEPT * self.batch_size, len(found)):
                self._fits.popitem(last=False)
        return [found[digest] for digest in digests]


def _fingerprint(value: Any) -> Any:
    """Its contents, in which a function or class counts by identity: a name can be redefined."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return id(part) if inspect.isfunction(part) or inspect.isclass(part) else None

    try:
        Pickler(contents := io.BytesIO()).dump(value)
    except pickle.PicklingError, TypeError:  # then it equals only itself
        return object()
    return hashlib.sha256(contents.getvalue()).digest()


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
            warn(complaint(error))
    return np.full(len(x), np.nan)


def complaint(error: Exception) -> str:
    """On one line. A search's error holds a traceback, which ends with the cause."""
    text = str(error).strip()
    cause = re.findall(r"(?m)^[\w.]*(?:Error|Exception): .*", text) if "Traceback" in text else []
    said = cause[-1] if cause else f"{type(error).__name__}: {' '.join(text.split())}"
    return f"The estimator raised {said.rstrip('.')}."


def _fit(estimator: Any, rows: Rows, routes_metadata: bool) -> Any:
    estimator, drawn = clone(estimator), np.repeat(np.arange(len(rows.y)), rows.copies)
    estimator.set_params(**dict.fromkeys(unseeded(estimator), int(rows.seed)))
    try:
        # The setting is the caller's, which does not reach this thread or process by itself.
        with sklearn.config_context(enable_metadata_routing=routes_metadata):
            weighting = _weighting(estimator, rows.weight[drawn], routes_metadata)
            return estimator.fit(rows.x[drawn], rows.y[drawn], **weighting)
    except Exception as error:  # any error is one failed replicate, as for the other learners
        return error


def _weighting(estimator: Any, weight: np.ndarray, is_routed: bool) -> dict[str, np.ndarray]:
    """Without routing, a search or a target's transformer passes on what a pipeline must prefix."""
    prefix = ""
    while not is_routed and not has_fit_parameter(estimator, "sample_weight"):
        inner = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
        if isinstance(estimator, Pipeline):
            name, inner = estimator.steps[-1]
            prefix += f"{name}__"
        if inner is None:
            break
        estimator = inner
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
