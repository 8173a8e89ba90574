"""A shard on each device, and what passes between hosts."""

import collections
import re
import zlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from bvjax._base.arrays import numbers_of

_AXIS = "replicates"

Devices = tuple[jax.Device, ...]


def as_devices(devices: Sequence[jax.Device] | None) -> Devices | None:
    """The caller's devices, host by host."""
    if devices is None:
        return None
    found = list(np.ravel(np.array(devices, object)))
    if not found or not all(isinstance(device, jax.Device) for device in found):
        raise ValueError(f"`devices` must be a list such as jax.devices(), not {devices!r}.")
    if len(set(found)) < len(found) or len({device.platform for device in found}) > 1:
        raise ValueError("`devices` must be distinct, and of one platform. Pass jax.devices().")
    if not jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            "`devices` makes a mesh of its own. Call it outside set_mesh and shard_map."
        )
    by_host = collections.Counter(device.process_index for device in found)
    is_even = len(by_host) == jax.process_count() and len(set(by_host.values())) == 1
    if not is_even and list(by_host) != [jax.process_index()]:
        raise ValueError(
            "`devices` must be this process's own, or as many from each process. "
            "Pass jax.local_devices() or jax.devices()."
        )
    return tuple(sorted(found, key=lambda device: device.process_index))


def local(devices: Devices) -> Devices:
    return tuple(device for device in devices if device.process_index == jax.process_index())


def count(devices: Devices | None) -> int:
    return 1 if devices is None else len(devices)


def spans_hosts(devices: Devices | None) -> bool:
    return devices is not None and local(devices) != devices


def everywhere(devices: Devices) -> NamedSharding:
    return NamedSharding(_mesh(devices), PartitionSpec())


def on_each(
    devices: Devices, function: Callable[..., PyTree], shared: PyTree, *own: PyTree
) -> PyTree:
    """`function(shared, device number, *own)` on each device. `own` and the result are stacked."""

    def on_one(shared: PyTree, own: PyTree) -> PyTree:
        own = jax.tree.map(lambda leaf: leaf[0], own)
        found = function(shared, jax.lax.axis_index(_AXIS), *own)
        return jax.tree.map(lambda leaf: leaf[None], found)

    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    return jax.shard_map(
        on_one, mesh=_mesh(devices), in_specs=(whole, split), out_specs=split, check_vma=False
    )(shared, own)


def own_copy(tree: PyTree) -> PyTree:
    """With this host's copy of each array that all hosts hold, such as a gradient."""

    def copy(leaf: Array) -> Array:
        return leaf if getattr(leaf, "is_fully_addressable", True) else _on_host(leaf)

    return jax.tree.map(copy, tree)


def uncommitted(tree: PyTree) -> PyTree:
    """On the default device, and free to go with any other array."""
    return jax.tree.map(lambda leaf: _through_numpy(jax.device_put, leaf), tree)


def from_all_hosts(tree: PyTree) -> PyTree:
    """Each host's `tree`, stacked. All must call this, and none returns if one has died."""
    return jax.tree.map(lambda leaf: _through_numpy(multihost_utils.process_allgather, leaf), tree)


def require_same_on_all_hosts(tree: PyTree, description: str) -> None:
    """Hosts that were given different work would merge their results without any error."""

    def marks(leaf: Array) -> list[float]:
        values = np.nan_to_num(np.asarray(numbers_of(leaf), float).ravel(), posinf=0, neginf=0)
        size = np.abs(values).sum()
        return [np.log1p(size), values @ np.cos(np.arange(len(values))) / (size or 1)]

    leaves = jax.tree.leaves(own_copy(tree))
    outline = re.sub("0x[0-9a-f]+", "", f"{description} {list(map(np.shape, leaves))}")
    for summary in ([zlib.crc32(outline.encode()) >> 8], list(map(marks, leaves))):
        if np.ptp(from_all_hosts(np.array(summary, np.float32)), axis=0).max() > 2e-5:
            raise ValueError(
                "The processes differ in their key, data, learner or keywords. Make the same call "
                "in each: bvjax shares out the replicates, not the rows."
            )


def _mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))


def _on_host(leaf: Array) -> Array:
    return _through_numpy(lambda values: values, leaf)


def _through_numpy(function: Callable[[np.ndarray], PyTree], leaf: Array) -> Array:
    moved = function(np.asarray(numbers := numbers_of(leaf)))
    if numbers is leaf:
        return moved
    return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(leaf))
