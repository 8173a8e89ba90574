"""The result of a sweep or a comparison."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.arrays import is_traced
from bvjax._core.pytree import brief, static
from bvjax._core.status import FitError
from bvjax._host import extras
from bvjax._host.tables import Table
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition, Result
from bvjax._results.terms import Evidence


@dataclasses.dataclass(frozen=True, eq=False)
class _Grid:
    """Settings can be anything, arrays too, so they are compared by identity."""

    settings: Sequence[dict[str, Any]]


class Sweep(Result):
    """A `Decomposition` for each setting, along a leading axis."""

    _learners: tuple[Any, ...]
    _grid: _Grid = static()

    @classmethod
    def of(
        cls, stacked: Decomposition, learners: Sequence[Any], settings: Sequence[dict[str, Any]]
    ) -> "Sweep":
        return cls(**vars(stacked), _learners=tuple(learners), _grid=_Grid(settings))

    @property
    def settings(self) -> list[dict[str, Any]]:
        return [dict(setting) for setting in self._grid.settings]

    @property
    def best(self) -> Any:
        """The index of the least error among settings with no failure; `None` if all have one."""
        best = self._best()
        return best if is_traced(best) else None if best < 0 else int(best)

    @property
    def best_learner(self) -> Any:
        if self.best is None:
            raise FitError("Every setting has failed replicates. Print the sweep for the remedy.")
        return self._learners[self.best]

    @property
    def se_vs_best(self) -> Array:
        """The standard error of each setting's error less the best's, paired by training set."""
        best = self._best()
        unknown = (best < 0) | jnp.isnan(self._error)
        return jnp.where(unknown, jnp.nan, _paired_errors(self._evidence, best))

    def __len__(self) -> int:
        return len(self._grid.settings)

    def __iter__(self) -> Iterator[Decomposition]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Decomposition:
        names = [field.name for field in dataclasses.fields(Decomposition)]
        stacked = Decomposition(**{name: getattr(self, name) for name in names})
        return _pick(stacked, index if is_traced(index) else range(len(self))[index])

    def labels(self) -> list[str]:
        """Each setting in a few words."""
        return [
            ", ".join(value if isinstance(value, str) else brief(value) for value in row.values())
            for row in self._grid.settings
        ]

    def to_frame(self) -> Any:
        """A pandas table with a row for each setting."""
        table = {name: [row[name] for row in self.settings] for name in self.settings[0]}
        for name in describe.known_terms(self):
            table |= {name: getattr(self, name), f"{name}_se": getattr(self.se, name)}
        table |= {name: getattr(self, name) for name in ["se_vs_best", "failed", "heavy_tailed"]}
        host = {name: np.asarray(v) if isinstance(v, Array) else v for name, v in table.items()}
        return extras.load("pandas").DataFrame(host)

    def table(self) -> Table | None:
        if not self._is_printable or self.failed.ndim != 1:
            return None
        shown = self.drop_failed() if self.failed.any() else self
        return describe.sweep(shown, ", ".join(self.settings[0]), self.labels(), self.best)

    @property
    def _error(self) -> Array:
        error = self.explainable if self.total is None else self.total
        assert error is not None
        return error

    def _best(self) -> Array:
        return _least(self._error, self.failed)


@jax.jit
def _least(error: Array, failed: Array) -> Array:
    eligible = (failed == 0) & ~jnp.isnan(error)
    return jnp.where(eligible.any(), jnp.where(eligible, error, jnp.inf).argmin(), -1)


@jax.jit
def _pick(stacked: Decomposition, index: Array) -> Decomposition:
    return jax.tree.map(lambda leaf: leaf[index], stacked)


@jax.jit
def _paired_errors(evidence: Evidence, best: Array) -> Array:
    def error(one: Evidence) -> Any:
        terms = one.terms()
        return terms.get("total") or terms["explainable"]

    errors = jax.vmap(error)(evidence)
    least = jax.tree.map(lambda leaf: leaf[best], errors)
    return jax.vmap(lambda one, term: one.scoring.standard_error(term - least))(evidence, errors)
