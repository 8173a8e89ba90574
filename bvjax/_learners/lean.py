"""Compiling a solver's safeguards only when some fit needs them.

They are most of a program, and most data never reaches them. A lean learner takes the same steps
as a careful one, and reports a failure where that one would turn to a safeguard.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bvjax._base.pytree import signature
from bvjax._kernels.compiling import is_transformed
from bvjax._kernels.entry import program_memo


def lean_first[Work, T](run: Callable[[Work], T], work: Work, failures: Callable[[T], Any]) -> T:
    """`run(work)`, tried first with the learner that `work` begins with made lean.

    `failures` picks from a result an array that is all 0 if every fit succeeded. A traced call
    cannot look at it, and so is always careful.
    """
    if is_transformed(work) or (lean := first_tried(work)) is work:
        return run(work)
    result = run(lean)
    if not np.asarray(failures(result)).any():
        return result
    program_memo(work)["needs care"] = True  # once compiled, that is just as fast
    return run(work)


def first_tried[Work](work: Work) -> Work:
    """`work` made lean, unless it has no such form or work of its shapes has needed care."""
    (learner, *rest), structure = jax.tree.flatten(work, lambda node: hasattr(node, "lean"))
    lean = jax.tree.unflatten(structure, [learner.lean(), *rest])
    return (
        work if signature(work) == signature(lean) or "needs care" in program_memo(work) else lean
    )
