"""One angle for each tuned number.

A proportion is sin²θ, and a penalty is scale·tan²θ, whose credibility against that scale is cos²θ.
Any angle is then allowed, an optimum on a bound is an ordinary minimum, and the risk has no
plateau on which a gradient would vanish.
"""

from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import PyTree

from bvjax._base.arrays import PROPORTION, Numbers, float_type, to_host
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree
from bvjax._learners.search_space import SearchSpace

POWERS = (-3, 1)  # of ten, around a scale, over which a search begins


class Angles(Pytree):
    """How each number is made from its angle. One that `is_free` is simply scale·θ."""

    scale: Numbers
    is_share: Numbers
    is_free: Numbers

    @classmethod
    def of(cls, spaces: Iterable[SearchSpace]) -> Angles:
        def of_space(space: SearchSpace) -> Angles:
            start = flattened(space.value)
            scale = xp.where(start != 0, abs(start), 1.0)
            flags = to_host((space.allowed == PROPORTION, space.is_free))
            return cls(
                scale if space.scale is None else flattened(space.scale),
                *(xp.broadcast_to(own, start.shape) for own in flags),
            )

        return jax.tree.map(lambda *parts: xp.concatenate(parts), *map(of_space, spaces))

    def values(self, angles: Numbers) -> Numbers:
        sine, cosine, least = xp.sin(angles) ** 2, xp.cos(angles) ** 2, _least_ratio()
        positive = xp.where(self.is_share, sine, self.scale * (sine + least) / (cosine + least))
        return xp.where(self.is_free, self.scale * angles, positive)

    def of_values(self, values: Numbers) -> Numbers:
        odds = xp.where(self.is_share, abs(1 - values), self.scale)
        bounded = xp.arctan2(abs(values) ** 0.5, odds**0.5)
        return xp.where(self.is_free, values / self.scale, bounded)

    def rates(self, angles: np.ndarray) -> np.ndarray:
        """The derivative of `values`."""
        least = _least_ratio()
        steepness = self.scale * (1 + 2 * least) / (np.cos(angles) ** 2 + least) ** 2
        positive = np.sin(2 * angles) * np.where(self.is_share, 1, steepness)
        return np.where(self.is_free, self.scale, positive)


def flattened(tree: PyTree) -> Numbers:
    return xp.concatenate([xp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(to_host(tree))])


def shaped_like(tree: PyTree, values: Numbers) -> PyTree:
    """The inverse of `flattened`."""
    leaves, structure = jax.tree.flatten(tree)
    parts = xp.split(
        values.astype(float_type()), np.cumsum(list(map(np.size, leaves)))[:-1].tolist()
    )
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(structure, [part.reshape(np.shape(leaf)) for part, leaf in pairs])


def _least_ratio() -> float:
    """How near a penalty may come to 0 or infinity, as a share of its scale."""
    return 1e-12 if float_type() == np.float64 else 1e-8
