"""Every public call drops old programs, picks the device, and turns off `jax_debug_nans`."""

import functools
import gc
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.backend import get_backend
from jaxtyping import PyTree

from bvjax._base.arrays import float_type
from bvjax._base.pytree import signature
from bvjax._host import machine
from bvjax._kernels import backend
from bvjax._kernels.compiling import is_under_jit

# On a CPU each kernel holds memory maps, and XLA crashes when Linux's 65,530 run out. A study takes
# about 750 of them and 40 MB for each shape of data.
_MOST_MAPS = 25_000


def load() -> int:
    """The memory maps in use, or what the programs would take where those are not counted."""
    programs, maps = len(get_backend().live_executables()), machine.memory_maps()
    return max(maps, 10 * programs) if maps else 100 * programs


class _Programs:
    """JAX keeps every program that it compiles, so they are dropped once there are too many."""

    def __init__(self) -> None:
        self.clearings = 0
        self._counted, self._least = -1, math.inf

    def drop_if_many(self) -> None:
        if (programs := len(get_backend().live_executables())) == self._counted:
            return
        self._counted, self._least = programs, min(self._least, now := load())
        if now - self._least > _MOST_MAPS:
            jax.clear_caches()
            gc.collect()
            machine.release_freed_memory()
            self.clearings, self._least = self.clearings + 1, load()


PROGRAMS = _Programs()


def program_memo(arguments: PyTree, *statics: Hashable) -> dict[str, Any]:
    """What has been learned of the program for arguments like these, while it is kept."""
    return _notes(signature(arguments), statics, float_type(), PROGRAMS.clearings)


@functools.lru_cache(maxsize=1024)
def _notes(*kind: Hashable) -> dict[str, Any]:
    return {}


def entry_point[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """NaN marks failed fits and points without weight, so `jax_debug_nans` is off inside."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not is_under_jit():
            PROGRAMS.drop_if_many()
        is_built = function.__name__ != "__init__"
        given = keywords.get("devices"), arguments if is_built and not backend.is_cpu() else ()
        with jax.debug_nans(False), jax.debug_infs(False), backend.on_device_of(given):
            return function(*arguments, **keywords)

    return call
