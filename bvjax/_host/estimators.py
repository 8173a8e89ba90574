"""Fitting scikit-learn estimators, and remembering the fits.

A JAX model can hold only arrays. So it holds its training rows, and its fit is looked up here by
their digest, or made again from them. The digest ends with a checksum of the fit's predictions,
which shows if the user's own code in the estimator has since come to compute something else.
"""

import collections
import dataclasses
import hashlib
import inspect
import io
import pickle
import re
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import joblib
import numpy as np
import sklearn
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bvjax._host import machine
from bvjax._host.messages import warn

_FITS_PER_WORKER = 4
_BATCHES_KEPT = machine.workers() + 1  # one for each shard, and one more

type Fit = BaseEstimator | Exception


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    copies: np.ndarray
    seed: np.ndarray


class Changed(ValueError):
    def __str__(self) -> str:
        return (
            "The estimator no longer predicts as it did when this model was fitted: it reads a "
            "variable that has changed, or draws without a `random_state`. Fit it again, or bind "
            "the value with functools.partial."
        )


@dataclasses.dataclass(eq=False)
class FitCache:
    """One estimator's fits. Each is a fitted clone, or the error that it raised."""

    estimator: BaseEstimator
    n_jobs: int | None

    def __post_init__(self) -> None:
        if not all(hasattr(self.estimator, name) for name in ("fit", "predict", "get_params")):
            raise ValueError(
                f"`estimator` must be a scikit-learn estimator, not {self.estimator!r}."
            )
        self.estimator = clone(self.estimator)
        self.is_classifier = is_classifier(self.estimator)
        self.batch_size = _FITS_PER_WORKER * joblib.effective_n_jobs(self.n_jobs)
        self._fits: collections.OrderedDict[bytes, Fit] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._routes_metadata = sklearn.get_config()["enable_metadata_routing"]
        settings = self.estimator, self.n_jobs, self._routes_metadata
        self._fingerprint, self._may_change = _fingerprint(settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FitCache) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def contents(self) -> BaseEstimator:
        return self.estimator

    def __reduce__(self) -> tuple[Any, ...]:
        return FitCache, (self.estimator, self.n_jobs)

    def train(self, batch: list[Rows]) -> list[tuple[bytes, Fit]]:
        """New fits, with their digests."""
        fits = self._fit_each(batch)
        digests = [
            hashlib.sha256(b"".join(map(np.ndarray.tobytes, rows))).digest()
            + self._checksum(fit, rows).tobytes()
            for fit, rows in zip(fits, batch, strict=True)
        ]
        self._keep(dict(trained := list(zip(digests, fits, strict=True))))
        return trained

    def fits(self, digests: list[bytes], batch: list[Rows]) -> list[Fit]:
        """Those that `train` gave, or an error for each that no longer predicts as it did."""
        rows = dict(zip(digests, batch, strict=True))
        with self._lock:
            found = {own: self._fits[own] for own in rows if own in self._fits}
        missing = [own for own in rows if own not in found]
        found |= zip(missing, self._fit_each([rows[own] for own in missing]), strict=True)
        self._keep(found)
        for digest, fit in found.items():
            now, (then, size) = self._checksum(fit, rows[digest])[0], np.frombuffer(digest[32:])
            if abs(now - then) > np.finfo(rows[digest].y.dtype).eps ** 0.6 * size:
                found[digest] = Changed()
        return [found[digest] for digest in digests]

    def _fit_each(self, batch: list[Rows]) -> list[Fit]:
        work = [joblib.delayed(_fit)(self.estimator, rows, self._routes_metadata) for rows in batch]
        return joblib.Parallel(self.n_jobs if len(work) > 1 else 1)(work) if work else []

    def _keep(self, fits: dict[bytes, Fit]) -> None:
        with self._lock:
            for digest, fit in fits.items():
                self._fits[digest] = fit
                self._fits.move_to_end(digest)
            while len(self._fits) > max(_BATCHES_KEPT * self.batch_size, len(fits)):
                self._fits.popitem(last=False)

    def _checksum(self, fit: Fit, rows: Rows) -> np.ndarray:
        """A mix of its predictions at some usual and some extreme rows, and their size."""
        if not self._may_change or not (x := rows.x[rows.copies > 0]).size:
            return np.zeros(2)
        places = np.r_[np.linspace(0, len(x) - 1, 32, dtype=int), x.argmin(0), x.argmax(0)]
        means = np.nan_to_num(
            predict(fit, x[np.unique(places)], rows.y.shape[1:]).astype(float)
        ).ravel()
        return np.array([means @ np.cos(np.arange(len(means))), np.abs(means).sum()])


def _fingerprint(value: object) -> tuple[Hashable, bool]:
    """Its contents, and whether they hold foreign code, which may read any variable.

    A function or class counts by identity: a name can be redefined.
    """
    packages = set()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if not inspect.isfunction(part) and not inspect.isclass(part):
                return None
            packages.add(str(part.__module__).partition(".")[0])
            return id(part)

    try:
        Pickler(contents := io.BytesIO()).dump(value)
    except pickle.PicklingError, TypeError:  # then it equals only itself
        return object(), True
    is_foreign = not packages <= {"sklearn", "numpy", "scipy", "builtins"}
    return hashlib.sha256(contents.getvalue()).digest(), is_foreign


def declared_power(estimator: BaseEstimator) -> float | None:
    """That of the Poisson, Gamma or Tweedie loss that it says it fits, if any."""
    while (inner := _inner(estimator)) is not None:
        estimator = inner[1]
    settings = estimator.get_params(deep=False)
    names = [settings.get(own) for own in ("loss", "objective", "criterion", "family")]
    said = " ".join(
        own for own in (type(estimator).__name__, *names) if isinstance(own, str)
    ).lower()
    if "tweedie" in said:
        power = settings.get("power", settings.get("tweedie_variance_power") or 1.5)
        given = re.search(r"tweedie ?\(([\d.]+)\)", said)
        return power if given is None else float(given[1])
    return 1 if "poisson" in said else 2 if re.search(r"gamma(regressor|\b)", said) else None


def _inner(estimator: BaseEstimator) -> tuple[str, BaseEstimator] | None:
    """The estimator that this one passes its rows on to, and the prefix of its parameters."""
    if isinstance(estimator, Pipeline):
        return f"{estimator.steps[-1][0]}__", estimator.steps[-1][1]
    inner = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
    return None if inner is None else ("", inner)


def unseeded(estimator: BaseEstimator) -> list[str]:
    parameters = estimator.get_params().items()
    return [name for name, value in parameters if value is None and name.endswith("random_state")]


def predict(fit: Fit, x: np.ndarray, outputs: tuple[int, ...]) -> np.ndarray:
    """NaN if fitting or predicting raised. A classifier's outputs are probabilities."""
    if isinstance(fit, Changed):
        warn(str(fit))
    elif not isinstance(fit, Exception):
        try:
            if is_classifier(fit):
                return _probabilities(fit, x, *outputs)
            return np.reshape(fit.predict(x), (len(x), *outputs))
        except Exception as error:
            warn(complaint(error))
    return np.full((len(x), *outputs), np.nan)


def _probabilities(fit: BaseEstimator, x: np.ndarray, classes: int) -> np.ndarray:
    """A class that the training rows lacked gets 0."""
    if not hasattr(fit, "predict_proba"):
        return 1.0 * (fit.predict(x)[:, None] == np.arange(classes))
    found = np.zeros((len(x), classes))
    found[:, fit.classes_] = fit.predict_proba(x)
    return found


def complaint(error: Exception) -> str:
    """On one line. A search's error holds a traceback, which ends with the cause."""
    text = str(error).strip()
    cause = re.findall(r"(?m)^[\w.]*(?:Error|Exception): .*", text) if "Traceback" in text else []
    said = cause[-1] if cause else f"{type(error).__name__}: {' '.join(text.split())}"
    return f"The estimator raised {said.rstrip('.')}."


def _fit(estimator: BaseEstimator, rows: Rows, routes_metadata: bool) -> Fit:
    estimator, drawn = clone(estimator), np.repeat(np.arange(len(rows.y)), rows.copies)
    estimator.set_params(**dict.fromkeys(unseeded(estimator), int(rows.seed)))
    y, weight = rows.y[drawn], rows.weight[drawn]
    if is_classifier(estimator):  # a row stands once for each class that has a share of it
        places, labels = np.nonzero(y)
        drawn, y, weight = drawn[places], labels, weight[places] * y[places, labels]
    try:
        # The setting is the caller's, which does not reach this thread or process by itself.
        with sklearn.config_context(enable_metadata_routing=routes_metadata):
            weighting = _weighting(estimator, weight, routes_metadata)
            return estimator.fit(rows.x[drawn], y, **weighting)
    except Exception as error:  # any error is one failed replicate, as for the other learners
        return error


def _weighting(
    estimator: BaseEstimator, weight: np.ndarray, is_routed: bool
) -> dict[str, np.ndarray]:
    """Without routing, a search or a target's transformer passes on what a pipeline must prefix."""
    prefix = ""
    while not is_routed and not has_fit_parameter(estimator, "sample_weight"):
        if (inner := _inner(estimator)) is None:
            break
        prefix, estimator = prefix + inner[0], inner[1]
    passes_on = inspect.getfullargspec(inspect.unwrap(estimator.fit)).varkw is not None
    if (weight != 1).any() and (passes_on or has_fit_parameter(estimator, "sample_weight")):
        return {f"{prefix}sample_weight": weight}
    if (weight != weight[:1]).any():
        raise ValueError(
            f"{type(estimator).__name__} takes no weights, which the data or Boosting gave it. "
            "Choose one that does."
        )
    return {}


def with_parameters(estimator: BaseEstimator, parameters: dict[str, Any]) -> BaseEstimator:
    return clone(estimator).set_params(**parameters)
