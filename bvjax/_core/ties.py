"""Merging rows that have the same predictors."""

import jax
import numpy as np

from bvjax._base.arrays import SAFE, to_device
from bvjax._base.pytree import evolve
from bvjax._core.data import Data


def merge_ties(data: Data) -> tuple[Data, np.ndarray]:
    """One row for each distinct `x` and offset, of the total weight and mean; and each row's."""
    first, cell = _number_ties(jax.tree.leaves((data.x, data.offset)))
    weight = np.asarray(data.weight, float)
    whole, y = weight_and_mean(*(np.bincount(cell, own) for own in (weight, weighted(data))))
    return evolve(data.take(first), y=y, prior_weight=whole, count=None, groups=None), cell


def weighted(data: Data) -> np.ndarray:
    weight = np.asarray(data.weight, float)
    return weight * np.where(weight > 0, data.y, 0)


def weight_and_mean(weight: np.ndarray, total: np.ndarray) -> tuple[jax.Array, jax.Array]:
    mean = np.divide(total, weight, np.full_like(total, SAFE), where=weight > 0)
    return to_device(weight), to_device(mean)


def _number_ties(arrays: list[jax.Array]) -> tuple[np.ndarray, np.ndarray]:
    """One row of each distinct kind, and each row's kind. The arrays are the rows' parts."""
    table = np.column_stack([np.asarray(part).reshape(len(part), -1) for part in arrays])
    # Sorting by one number is ten times quicker than by whole rows. A collision only splits a kind.
    multipliers = np.random.default_rng(0).integers(2**63, size=table.shape[1], dtype=np.uint64)
    bits = table.astype(float).view(np.uint64)
    order = np.argsort((bits ^ (bits >> 32)) @ (2 * multipliers + 1))
    ordered = bits[order]
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    kind = np.empty(len(order), int)
    kind[order] = np.cumsum(is_new) - 1
    return order[is_new], kind
