"""Joining results over different replicates."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from bvjax._base.arrays import to_host
from bvjax._base.pytree import evolve
from bvjax._core.moments import Moments, is_heavy_tailed
from bvjax._kernels.entry import entry_point
from bvjax._results import failures
from bvjax._results.decomposition import Origin, Result, pick, summarize
from bvjax._results.terms import Statistics


@entry_point
def merge[R: Result](results: Iterable[R]) -> R:
    """The result of one run over all the replicates of `results`.

    They must be of the same work and key, with different values of `first`.
    """
    parts = (
        list(results) if isinstance(results, Iterable) and not isinstance(results, Result) else []
    )
    if not parts or not all(isinstance(part, Result) for part in parts):
        raise ValueError("`results` must be a list of what decompose, sweep or compare gave.")
    origins = [_origin(part, place) for place, part in enumerate(parts)]
    for place, (part, origin) in enumerate(zip(parts, origins, strict=True)):
        if type(part) is not type(parts[0]) or origin.work.value != origins[0].work.value:
            raise ValueError(
                f"Result {place} is of other work than result 0. Their key, precision, loss, "
                "settings, data and functions must all be equal."
            )
    spans = sorted(span for origin in origins for span in origin.spans)
    for (_, stop), (first, _) in itertools.pairwise(spans):
        if first < stop:
            raise ValueError(
                f"Replicate {first:,} is in two of the results. Give each run a `first` beyond "
                "the replicates of the others."
            )
    order = sorted(range(len(parts)), key=lambda place: origins[place].spans[-1])
    statistics = joined([parts[place]._statistics for place in order])
    fullest = max(parts, key=lambda part: len(getattr(part, "_learners", ())))
    result = evolve(fullest, **vars(summarize(statistics)))
    failures.warn_of_failures(result)
    return result.made_by(Origin(origins[0].work, tuple(spans)))


def _origin(result: Result, place: int) -> Origin:
    if result.origin is None or result.origin.work.value is None:
        raise ValueError(
            f"Result {place} cannot be merged. It must come whole from a bare decompose, sweep or "
            "compare on a source other than folds, whose functions have not changed since."
        )
    return result.origin


def joined(parts: Sequence[Statistics]) -> Statistics:
    """Of concrete statistics. The last has the most fits to the real data, if there are any."""
    parts = to_host(parts)
    if parts[0].scoring.weight.ndim == 1:
        return pick(joined(jax.tree.map(lambda leaf: leaf[None], parts)), 0)
    loss, share = parts[0].scoring.loss, parts[0].scoring.output_share
    each = [own.estimates for own in parts]
    with np.errstate(all="ignore"):
        moments = jax.tree.map(lambda *leaves: np.stack(leaves), *map(Moments.from_estimates, each))
        found: Any = moments.merged(loss, share).estimates(loss, share)
        # Approximate the largest distance from the new centroid by the parts' own largest.
        largest: Any = np.fmax.reduce([own.largest for own in each])
        is_heavy = is_heavy_tailed(largest, found.count, found.variance.value, share)
    return evolve(parts[-1], estimates=evolve(found, largest=largest, heavy_tailed=is_heavy))
