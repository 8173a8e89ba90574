"""Learners that are made of others."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from jaxtyping import PyTree

from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace


class Composite(Learner):
    """The settings of its parts are its own too, as "learner.depth"; or "depth", if it has one."""

    parts: ClassVar[tuple[str, ...]] = ("learner",)

    def setting_names(self) -> list[str]:
        return [*self.parameter_names(), *self._inner_names()]

    def replace(self, **settings: Any) -> Self:
        inner = self._inner_names()
        own = {name: value for name, value in settings.items() if name not in inner}
        for part in self.parts:
            names = (name for name in settings if name in inner and inner[name][0] == part)
            if changes := {inner[name][1]: settings[name] for name in names}:
                own[part] = own.get(part, getattr(self, part)).replace(**changes)
        return super().replace(**own)

    def setting(self, name: str) -> PyTree:
        if (found := self._inner_names().get(name)) is None:
            return super().setting(name)
        return getattr(self, found[0]).setting(found[1])

    def with_setting(self, name: str, value: PyTree) -> Learner:
        if (found := self._inner_names().get(name)) is None:
            return super().with_setting(name, value)
        return evolve(self, **{found[0]: getattr(self, found[0]).with_setting(found[1], value)})

    def search_space(self, name: str, data: Data) -> SearchSpace:
        if (found := self._inner_names().get(name)) is None:
            return super().search_space(name, data)
        return getattr(self, found[0]).search_space(found[1], self.data_for(found[0], data))

    def data_for(self, part: str, data: Data) -> Data:
        """Rows like those that a part is fitted to."""
        return data

    def check_settings(self, x: Points) -> None:
        for part in self.parts:
            getattr(self, part).check_settings(x)

    def specialized(self, x: Points | None = None) -> Self:
        return self.with_each(lambda part: part.specialized(x))

    def for_classes(self, classes: int | None) -> Self:
        return self.with_each(lambda part: part.for_classes(classes))

    def with_each(self, change: Callable[[Learner], Learner]) -> Self:
        return evolve(self, **{part: change(getattr(self, part)) for part in self.parts})

    def _inner_names(self) -> dict[str, tuple[str, str]]:
        """For each, the part and its own name there."""
        pairs = [
            (part, name) for part in self.parts for name in getattr(self, part).setting_names()
        ]
        bare = {pair[1]: pair for pair in pairs if pair[1] not in self.parameter_names()}
        return (bare if len(self.parts) == 1 else {}) | {".".join(pair): pair for pair in pairs}
