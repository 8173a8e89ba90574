"""What `tune` needs to know of a setting."""

import dataclasses

import numpy as np
from jaxtyping import PyTree

from bvjax._base.arrays import Interval, Numbers


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """A setting's `value`, a tree of floats that each lie in `allowed`.

    Attributes:
        scale: a like tree of the values at which the setting starts to tell, if they are known.
        breadth: how many powers of ten to either side of `scale`, or else of `value`, to search.
    """

    value: PyTree
    allowed: Interval
    scale: PyTree = None
    breadth: int = 0


def no_gradient(name: str) -> ValueError:
    return ValueError(
        f"`{name}` has no gradient, so it cannot be tuned. Try values with "
        f"bv.sweep(learner, source, over={{{name!r}: [...]}})."
    )


def typical(sizes: Numbers) -> float:
    """The geometric mean of the positive `sizes`, or 1."""
    logs = _logs(sizes)
    return 10 ** logs.mean() if logs.size else 1.0


def breadth(sizes: Numbers) -> int:
    logs = _logs(sizes)
    return min(int(np.abs(logs - logs.mean()).max()), 15) if logs.size else 0


def _logs(sizes: Numbers) -> np.ndarray:
    sizes = np.asarray(sizes, float)
    return np.log10(sizes[(sizes > 0) & (sizes < np.inf)])
