"""What `tune` needs to know of a setting."""

import dataclasses

from jaxtyping import PyTree

from bvjax._base.arrays import POSITIVE, Interval, Numbers, to_host
from bvjax._base.namespace import xp


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """A setting's `value`, a tree of floats that each lie in `allowed`.

    Attributes:
        scale: a like tree of the values at which the setting starts to tell, if they are known.
        breadth: how many powers of ten to either side of `scale`, or else of `value`, to search.
        is_free: whether they may in fact take any value, on a linear scale.
    """

    value: PyTree
    allowed: Interval
    scale: PyTree = None
    breadth: Numbers = 0
    is_free: Numbers = False


def no_gradient(name: str) -> ValueError:
    return ValueError(
        f"`{name}` has no gradient, so it cannot be tuned. Try values with "
        f"bv.sweep(learner, source, over={{{name!r}: [...]}})."
    )


def typical(sizes: Numbers) -> Numbers:
    """The geometric mean of the positive `sizes`, or 1."""
    return 10 ** _logs(sizes)[0]


def breadth(sizes: Numbers) -> Numbers:
    return xp.minimum(xp.floor(xp.max(abs(_logs(sizes)[1]), initial=0)), 15)


def _logs(sizes: Numbers) -> tuple[Numbers, Numbers]:
    """The mean of the logarithms of those that are positive, and their differences from it."""
    is_usable = POSITIVE.holds(sizes := to_host(sizes))
    logs = xp.log10(xp.where(is_usable, sizes, 1))
    mean = logs.sum() / xp.maximum(is_usable.sum(), 1)
    return mean, (logs - mean) * is_usable
