"""The result of tuning."""

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced
from bvjax._base.pytree import Pytree, static
from bvjax._host.tables import Table, Tabular, number
from bvjax._learners.learner import Learner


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

    def table(self) -> Table | None:
        if is_traced(self) or np.ndim(self.risk):
            return None
        rows = [
            [name + jax.tree_util.keystr(path) + (str(list(i)) if i else ""), number(value)]
            for name in self._names
            for path, leaf in jax.tree.leaves_with_path(self.learner.setting(name))
            for i, value in np.ndenumerate(leaf)
        ]
        steps = len(self.history) - 1
        verdict = "Converged" if self.converged else "Did not converge"
        note = f"{verdict} in {steps} step{'s' * (steps != 1)}. Risk {number(float(self.risk))}."
        return Table(f"Tuned {type(self.learner).__name__}", ["setting", "value"], rows, [note])
