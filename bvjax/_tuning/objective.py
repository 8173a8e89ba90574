"""The risk as a function of one angle for each tuned number.

A proportion is sin²θ, and a penalty is scale·tan²θ, whose credibility against that scale is cos²θ.
Any angle is then allowed, an optimum on a bound is an ordinary minimum, and the risk has no
plateau on which a gradient would vanish.
"""

import dataclasses

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import PROPORTION, REAL, Numbers, float_type
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve, with_leaves
from bvjax._engine.reducer import Plan
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace
from bvjax._verbs.risk import Risk, compile_slopes, mean_risk, value_and_slopes


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """One evaluation of the objective. Its `value` is infinite if a replicate failed there."""

    angles: np.ndarray
    value: float
    gradient: np.ndarray
    outcomes: np.ndarray


class Objective:
    """Each evaluation starts its fits from those of the last one that succeeded."""

    def __init__(self, reducer: Risk, spaces: dict[str, SearchSpace], plan: Plan) -> None:
        self.reducer, self._plan = reducer, plan
        marked = reducer.learner
        for name, search_space in spaces.items():
            structure: PyTree = jax.tree.structure(search_space.value)
            marked = marked.with_setting(name, structure.unflatten([name] * structure.num_leaves))
        # The learner's leaves come first among the reducer's.
        owners = {
            i: leaf for i, leaf in enumerate(jax.tree.leaves(marked)) if isinstance(leaf, str)
        }
        leaves = jax.tree.leaves(reducer.learner)
        self._shapes = {i: np.shape(leaves[i]) for i in owners}
        self.start = np.concatenate([np.ravel(leaves[i]) for i in owners]).astype(float)

        names = np.repeat(list(owners.values()), [np.size(leaves[i]) for i in owners])
        self.is_share, self.is_free = (
            np.isin(names, [name for name in spaces if spaces[name].allowed == allowed])
            for allowed in (PROPORTION, REAL)
        )
        self.scale = np.where(self.start != 0, np.abs(self.start), 1.0)
        # Numbers that move together while their scale is sought, and how broadly.
        self.groups: list[tuple[np.ndarray, int]] = []
        for name, search_space in spaces.items():
            if search_space.scale is not None:
                self.scale[names == name] = np.concatenate(
                    list(map(np.ravel, jax.tree.leaves(search_space.scale)))
                )
            if search_space.allowed != REAL:
                self.groups.append((names == name, search_space.breadth))

    def compile(self) -> None:
        reducer = self.reducer.specialized(self.learner(self.middle()))
        compile_slopes(reducer, tuple(self._shapes), self._plan)

    def middle(self) -> np.ndarray:
        """The angles of every scale itself, and of the start for numbers that have no bound."""
        return np.where(self.is_free, self.angles(self.start), np.pi / 4)

    def values(self, angles: Numbers) -> Array:
        sine, cosine, least = xp.sin(angles) ** 2, xp.cos(angles) ** 2, _least_ratio()
        positive = xp.where(self.is_share, sine, self.scale * (sine + least) / (cosine + least))
        return xp.where(self.is_free, self.scale * angles, positive)

    def angles(self, values: np.ndarray) -> np.ndarray:
        odds = np.where(self.is_share, np.abs(1 - values), self.scale)
        return np.where(
            self.is_free, values / self.scale, np.arctan2(np.abs(values) ** 0.5, odds**0.5)
        )

    def learner(self, angles: Numbers) -> Learner:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        parts = xp.split(self.values(angles).astype(float_type()), ends[:-1])
        own = {
            i: part.reshape(shape)
            for (i, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        return with_leaves(self.reducer.learner, own)

    def evaluate(self, angles: np.ndarray) -> Point:
        reducer = self.reducer.warm_started(self.learner(angles))
        (total, outcomes), slopes = jax.device_get(
            value_and_slopes(reducer, tuple(self._shapes), self._plan)
        )
        slope = np.concatenate([np.ravel(slopes[i]) for i in self._shapes]) * self._rates(angles)
        if outcomes[1:].any() or not np.isfinite(slope).all():
            return Point(angles, np.inf, np.zeros_like(angles), outcomes)
        self.reducer = evolve(self.reducer, warm_start=reducer.warm_start)
        count = self._plan.replicates
        return Point(angles, float(total) / count, slope / count, outcomes)

    def traced_value(self, angles: Array) -> Array:
        """For an optimizer that searches along lines by itself."""
        return mean_risk(evolve(self.reducer, learner=self.learner(angles)), self._plan)

    def _rates(self, angles: np.ndarray) -> np.ndarray:
        """The derivative of `values`."""
        least = _least_ratio()
        steepness = self.scale * (1 + 2 * least) / (np.cos(angles) ** 2 + least) ** 2
        positive = np.sin(2 * angles) * np.where(self.is_share, 1, steepness)
        return np.where(self.is_free, self.scale, positive)


def _least_ratio() -> float:
    """How near a penalty may come to 0 or infinity, as a share of its scale."""
    return 1e-12 if float_type() == np.float64 else 1e-8
