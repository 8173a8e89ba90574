"""Rows that share a label, and so count as one unit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import (
    aligned,
    as_column,
    is_traced,
    to_device,
)
from bvjax._base.namespace import is_numpy
from bvjax._host.labels import Labels, encode_labels


def renumbered(labels: Array) -> Array:
    """Labels as integers below their count, which those of a part of some data are not."""
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=len(labels))[1]
    return np.unique(labels, return_inverse=True)[1]  # type: ignore[return-value]


def by_unit(groups: Array | None, values: Array) -> Array:
    """The sum over each group of rows, padded with zeros; without groups, the rows' own values."""
    if groups is None:
        return values
    module, room = (np, "minlength") if is_numpy((groups, values)) else (jnp, "length")

    def sums(groups: Array, values: Array) -> Array:
        return module.bincount(renumbered(groups), values, **{room: len(values)})

    return module.vectorize(sums, signature="(n),(n)->(n)")(*aligned(groups, values))


@jax.jit
def numbered_units(weight: Array, groups: Array | None) -> Array:
    group = jnp.arange(len(weight)) if groups is None else renumbered(groups)
    live = jnp.zeros(len(weight), bool).at[group].max(weight != 0)
    return jnp.where(live, jnp.cumsum(live) - 1, -1)[group]


def group_codes(groups: Labels, rows: int) -> Array:
    """Labels as integers below `rows`."""
    if is_traced(groups):
        return renumbered(as_column(groups, "groups", rows))
    return to_device(encode_labels(groups, "groups", rows)[1].astype(np.int32))
