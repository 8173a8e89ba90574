"""A criterion as a function of the angles."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import Numbers
from bvjax._base.pytree import evolve
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace
from bvjax._tuning.angles import Angles, flattened, shaped_like
from bvjax._tuning.criteria import Criterion
from bvjax._tuning.lbfgs import Point


class Objective:
    def __init__(
        self, criterion: Criterion, learner: Learner, spaces: dict[str, SearchSpace]
    ) -> None:
        self.criterion, self._learner, self._names = criterion, learner, list(spaces)
        self._values = [space.value for space in spaces.values()]
        self.angles, self.start = Angles.of(spaces.values()), flattened(self._values)

        # Each tuned leaf is marked by its place here, to find its number among the learner's.
        leaves, structure = jax.tree.flatten(self._values)
        marks = [str(place) for place in range(len(leaves))]
        marked = jax.tree.leaves(
            with_settings(learner, self._names, jax.tree.unflatten(structure, marks))
        )
        numbers = {leaf: number for number, leaf in enumerate(marked) if isinstance(leaf, str)}
        self._leaves = tuple(numbers[mark] for mark in marks)

        names = np.repeat(self._names, [len(flattened(own)) for own in self._values])
        # Numbers that move together while their scale is sought, and how broadly.
        self.groups = [
            (names == name, int(space.breadth))
            for name, space in spaces.items()
            if not space.is_free
        ]

    def compile(self) -> None:
        self.criterion.compile(self.learner(self.middle()), self._leaves)

    def rescale(self, where: np.ndarray, scale: np.ndarray) -> None:
        self.angles = evolve(self.angles, scale=np.where(where, scale, self.angles.scale))

    def middle(self) -> np.ndarray:
        """The angles of every scale itself, and of the start for numbers that have no bound."""
        return np.where(self.angles.is_free, self.angles.of_values(self.start), np.pi / 4)

    def learner(self, angles: Numbers) -> Learner:
        values = shaped_like(self._values, self.angles.values(angles))
        return with_settings(self._learner, self._names, values)

    def evaluate(self, angles: np.ndarray) -> Point:
        value, gradient, status_counts = self.criterion.gradient(self.learner(angles), self._leaves)
        slope = flattened([gradient[leaf] for leaf in self._leaves]) * self.angles.rates(angles)
        if status_counts[1:].any() or not np.isfinite(slope).all():
            return Point(angles, np.float64(np.inf), np.zeros_like(angles), status_counts)
        return Point(angles, np.float64(value), slope, status_counts)

    def traced_value(self, angles: Array) -> Array:
        """For an optimizer that searches along lines by itself."""
        return self.criterion.traced_value(self.learner(angles))


def as_names(over: str | Sequence[str]) -> tuple[str, ...]:
    if not (names := (over,) if isinstance(over, str) else tuple(over)):
        raise ValueError('`over` must name a setting, such as "penalty".')
    return names


def with_settings(learner: Learner, names: Iterable[str], values: Iterable[PyTree]) -> Learner:
    for name, value in zip(names, values, strict=True):
        learner = learner.with_setting(name, value)
    return learner
