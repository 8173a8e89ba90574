"""Values that are found only if they are read."""

from collections.abc import Callable
from typing import Any

import jax


class Deferred[T]:
    def __init__(self, find: Callable[[], T] | None, found: T | None = None) -> None:
        self._find, self._found, self._is_x64 = find, found, jax.enable_x64.value

    @property
    def value(self) -> T | None:
        if self._find is not None:
            with jax.core.eval_context(), jax.enable_x64(self._is_x64):
                self._found = self._find()
            self._find = None
        return self._found

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the value, and not the data behind it."""
        return Deferred, (None, self.value)
