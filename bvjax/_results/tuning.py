"""The result of tuning."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced
from bvjax._base.deferred import Deferred
from bvjax._base.pytree import Pytree, static
from bvjax._host.tables import Table, Tabular, number, plus_minus
from bvjax._learners.learner import Learner

_FLATTERS = "That is the figure that was minimized, so it flatters. bv.Tuned gives a fair one."


class Tuning[L: Learner](Tabular, Pytree):
    """What `tune` found.

    Attributes:
        learner: the learner with its tuned settings.
        risk: its risk. On a simulation it comes from fresh replicates.
        converged: whether the search ended at a minimum, which may lie on a bound.
        history: the risk on the search's own replicates, at its start and after each step.
    """

    learner: L
    risk: Array
    converged: bool = static()
    history: Array
    _names: tuple[str, ...] = static()
    _se: Deferred[Array | None] = static()  # which takes another program to compile
    _flatters: bool = static()

    @property
    def se(self) -> Array | None:
        """The standard error of `risk`; `None` for REML."""
        return self._se.value

    def table(self) -> Table | None:
        if is_traced(self) or np.ndim(self.risk):
            return None
        rows = [
            [name + jax.tree_util.keystr(path) + (str(list(i)) if i else ""), number(value)]
            for name in self._names
            for path, leaf in jax.tree.leaves_with_path(self.learner.setting(name))
            for i, value in _entries(leaf)
        ]
        steps = len(self.history) - 1
        verdict = "Converged" if self.converged else "Did not converge"
        risk = float(self.risk)
        if self.se is None:
            shown = f"The negative log marginal likelihood, over the weight, is {number(risk)}"
        else:
            shown = f"Risk {plus_minus(risk, float(self.se))}"
        notes = [f"{verdict} in {steps} step{'s' * (steps != 1)}. {shown}."]
        notes += [_FLATTERS] * self._flatters
        return Table(f"Tuned {type(self.learner).__name__}", ["setting", "value"], rows, notes)


def _entries(leaf: Array) -> Iterable[tuple[tuple[int, ...], float]]:
    """Of a matrix, only the largest is shown."""
    entries = list(np.ndenumerate(leaf))
    return [max(entries, key=lambda entry: entry[1])] if np.ndim(leaf) == 2 else entries
