"""Compiling a solver's safeguards only when some fit needs them.

They are most of a program, and most data never reaches them. A lean learner takes the same steps
as a careful one, and reports a failure where that one would turn to a safeguard.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from bvjax._base.pytree import signature
from bvjax._kernels.compiling import is_transformed


def lean_first[Work, T](run: Callable[[Work], T], work: Work, failures: Callable[[T], Any]) -> T:
    """`run(work)`, tried first with the learner that `work` begins with made lean.

    `failures` picks from a result an array that is all 0 if every fit succeeded. A traced call
    cannot look at it, and so is always careful.
    """
    if is_transformed(work):
        return run(work)
    (learner, *rest), structure = jax.tree.flatten(work, lambda node: hasattr(node, "lean"))
    lean = jax.tree.unflatten(structure, [learner.lean(), *rest])
    if (kind := signature(work)) == signature(lean):
        return run(work)
    memory = _memory(kind)
    if not memory.needs_care:
        result = run(lean)
        if not np.asarray(failures(result)).any():
            return result
        memory.needs_care = True  # once compiled, the careful program is just as fast
    return run(work)


class _Memory:
    needs_care = False


@functools.lru_cache(maxsize=256)
def _memory(kind: Hashable) -> _Memory:
    return _Memory()
