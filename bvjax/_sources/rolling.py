"""Validation forward in time."""

import re

import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced, to_device, to_host
from bvjax._base.pytree import evolve, static
from bvjax._core.data import Data, as_data
from bvjax._families.family import Family
from bvjax._host.labels import Labels, encode_labels, in_declared_order
from bvjax._sources.kfold import Folds
from bvjax._sources.source import Sampler, Source


class Rolling(Source):
    """Each period but the first is scored by a fit to those before it.

    `periods` labels each row, by numbers, dates or a categorical. One without weight is skipped.
    """

    data: Data
    _periods: Array
    _count: int = static()

    def __init__(self, data: Data, periods: Labels) -> None:
        if is_traced(periods):
            raise ValueError("`periods` sets the number of fits, so it cannot be traced.")
        labels, codes = encode_labels(periods, "periods", len(as_data(data, "data")))
        in_order = in_declared_order(labels, periods)
        if in_order is labels and not _sort_by_time(labels):
            raise ValueError(
                f"`periods` is text such as {labels[0]!r}, which does not say its order. Pass "
                "numbers, dates, or a categorical that lists them in order."
            )
        places = {label: place for place, label in enumerate(in_order)}
        codes = np.array([places[label] for label in labels])[codes]
        present = np.unique(codes if is_traced(data.weight) else codes[np.asarray(data.weight) > 0])
        if len(present) < 2:
            raise ValueError("`periods` must have two or more with any weight. Label them finer.")
        numbers = np.searchsorted(present, codes).astype(np.int32)
        self._set(data=data, _periods=to_device(numbers), _count=len(present))

    @property
    def periods(self) -> Array:
        """Each row's, numbered from 0."""
        return self._periods

    def sampler(self, key: Array) -> Sampler:
        data, periods = self.data.scrubbed(), to_host(self._periods)
        test = evolve(data, prior_weight=to_device(to_host(data.prior_weight) * (periods > 0)))
        return _Periods(test, data, to_device(periods[None] - 1), self._count - 1, None)


def _sort_by_time(labels: list) -> bool:
    """Text does so if it begins with a year and differs only in digits, as 2024-03 and 2024-Q1."""
    texts = [label for label in labels if isinstance(label, str)]
    patterns = {re.sub(r"\d", "0", own) for own in texts}
    return len(patterns) < 2 and all(re.match(r"(19|20)\d\d", own) for own in texts)


class _Periods(Folds):
    """The first period is fold −1, which is never held out."""

    def draw(self, key: Array, index: Array) -> Data:
        return self.pooled.counted(self.fold[0] < index)

    def merged(self, loss: Family) -> tuple[Sampler, float]:
        return self, 0.0
