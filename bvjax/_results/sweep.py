"""The result of a sweep or a comparison."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced, to_device
from bvjax._base.deferred import Deferred
from bvjax._base.namespace import xp
from bvjax._base.pytree import brief, signature, static
from bvjax._base.status import FitError
from bvjax._host import extras
from bvjax._host.messages import listing
from bvjax._host.tables import Table
from bvjax._kernels.compiling import numpy_if_small
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition, Result, pick
from bvjax._results.errors import paired_error
from bvjax._results.terms import Statistics

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Settings can be anything, arrays too, so they are compared by identity."""

    settings: Sequence[dict[str, Any]]
    sources: np.ndarray  # a number for each, shared by those on one source


class Sweep(Result):
    """A `Decomposition` for each setting, along a leading axis."""

    _learners: tuple[Learner, ...]
    _grid: Grid = static()

    @classmethod
    def of(
        cls,
        stacked: Decomposition,
        pairs: Sequence[tuple[Learner, object]],
        settings: Sequence[dict[str, Any]],
    ) -> Sweep:
        """From the (learner, source) `pairs` that the `settings` made."""
        sources = np.unique([id(source) for _, source in pairs], return_inverse=True)[1]
        learners = tuple(learner for learner, _ in pairs)
        return cls(**vars(stacked), _learners=learners, _grid=Grid(settings, sources))

    @property
    def settings(self) -> list[dict[str, Any]]:
        return [dict(setting) for setting in self._grid.settings]

    @property
    def best(self) -> Any:
        """The index of the least error among settings with no failure; `None` if all have one."""
        best = self._best()
        return best if is_traced(best) else None if int(best) < 0 else int(best)

    @property
    def best_learner(self) -> Learner:
        if (best := self.best) is None:
            raise FitError("Every setting has failed replicates. Print the sweep for the remedy.")
        if not self._learners:
            raise ValueError(
                "A file holds no learners. Use `settings[best]`, or the original sweep."
            )
        if not is_traced(best):
            return self._learners[best]
        if len(set(map(signature, self._learners))) > 1:
            raise ValueError(
                "Under jit, `best_learner` needs learners that differ only in continuous settings. "
                "Return the sweep, and ask it outside."
            )
        # Where every setting has failures, its settings are NaN, which makes a fit INVALID.
        return jax.tree.map(
            lambda *leaves: jnp.take(jnp.stack(leaves), jnp.where(best < 0, len(leaves), best), 0),
            *self._learners,
        )

    @property
    @entry_point
    def best_within(self) -> Array:
        """For each setting, the best among those on the same source; −1 if all have failures."""
        error = self.total if self.explainable is None else self.explainable
        return to_device(_least(error, self.failed, self._grid.sources))

    @property
    def vs_best(self) -> Array:
        """Each setting's error less that of its `best_within`."""
        return self._against_best()[0]

    @property
    def se_vs_best(self) -> Array:
        """The standard error of that difference, paired by training set and scored point."""
        return self._against_best()[1]

    @entry_point
    def _against_best(self) -> tuple[Array, Array]:
        return to_device(_paired(self._statistics, self.best_within, self._error))

    def __len__(self) -> int:
        return len(self._grid.settings)

    def __iter__(self) -> Iterator[Decomposition]:
        return (self[i] for i in range(len(self)))

    @entry_point
    def __getitem__(self, index: int) -> Decomposition:
        names = [field.name for field in dataclasses.fields(Decomposition)]
        stacked = Decomposition(**{name: getattr(self, name) for name in names})
        if is_traced(index):
            return pick(stacked, index)
        place, origin = range(len(self))[index], self.origin
        if origin is not None:
            origin = origin._replace(work=Deferred(functools.partial(_work_at, origin.work, place)))
        return to_device(pick(stacked, place)).made_by(origin)

    def labels(self) -> list[str]:
        """Each setting in a few words."""
        return [
            ", ".join(value if isinstance(value, str) else brief(value) for value in row.values())
            for row in self._grid.settings
        ]

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each setting."""
        table = {name: [row[name] for row in self.settings] for name in self.settings[0]}
        for name in describe.known_terms(self):
            table |= {name: getattr(self, name), f"{name}_se": getattr(self.se, name)}
        others = ["vs_best", "se_vs_best", "failed", "heavy_tailed"]
        table |= {name: getattr(self, name) for name in others}
        host = {name: np.asarray(v) if isinstance(v, Array) else v for name, v in table.items()}
        return extras.load("pandas").DataFrame(host)

    @entry_point
    def table(self) -> Table | None:
        if not self._is_printable or self.failed.ndim != 1:
            return None
        return describe.sweep(self, self._without_failures())

    def _name_settings(self, chosen: np.ndarray) -> str:
        names, labels = ", ".join(self.settings[0]), np.array(self.labels())
        return f" (for {names} = {listing(labels[chosen], 5)})"

    @property
    def _error(self) -> Array:
        error = self.explainable if self.total is None else self.total
        assert error is not None
        return error

    def _best(self) -> Array:
        if not self._grid.sources.any():
            # One source: compare without the shared noise, which would cost float32 digits.
            return pick(self.best_within, 0)
        return pick(_least(self._error, self.failed, 0 * self._grid.sources), 0)


def _work_at(work: Deferred[list[str] | None], place: int) -> list[str] | None:
    return work.value and [work.value[place]]


@numpy_if_small
def _least(error: Array, failed: Array, sources: Array) -> Array:
    """For each entry, the first with the least error among those of its source, or −1."""
    is_void = (failed > 0) | xp.isnan(error)
    order = xp.lexsort((error, is_void, sources))
    best = order[xp.searchsorted(sources[order], sources)]
    return xp.where(is_void[best], -1, best)


@numpy_if_small
def _paired(statistics: Statistics, best: Array, errors: Array) -> tuple[Array, Array]:
    terms = statistics.terms()
    error = terms.get("explainable") or terms["total"]
    difference = error - jax.tree.map(lambda leaf: leaf[best], error)
    # The best was chosen from rounded means, among which a tie may hide a lesser difference.
    excess = xp.maximum(statistics.scoring.mean(difference), 0)
    is_void = (best < 0) | xp.isnan(errors)
    found = excess, paired_error(statistics, difference)
    return jax.tree.map(lambda own: xp.where(is_void, np.nan, own), found)
