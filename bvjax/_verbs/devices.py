"""A lane on each device, and what passes between hosts."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_AXIS = "replicates"


def as_devices(devices: Any) -> tuple[Any, ...] | None:
    """The caller's devices, host by host."""
    if devices is None:
        return None
    found = list(np.ravel(np.array(devices, object)))
    if not found or not all(isinstance(device, jax.Device) for device in found):
        raise ValueError(f"`devices` must be a list such as jax.devices(), not {devices!r}.")
    if len(set(found)) < len(found) or len({device.platform for device in found}) > 1:
        raise ValueError("`devices` must be distinct, and of one platform. Pass jax.devices().")
    by_host = collections.Counter(device.process_index for device in found)
    is_even = len(by_host) == jax.process_count() and len(set(by_host.values())) == 1
    if not is_even and list(by_host) != [jax.process_index()]:
        raise ValueError(
            "`devices` must be this process's own, or as many from each process. "
            "Pass jax.local_devices() or jax.devices()."
        )
    return tuple(sorted(found, key=lambda device: device.process_index))


def local(devices: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(device for device in devices if device.process_index == jax.process_index())


def spans_hosts(devices: tuple[Any, ...] | None) -> bool:
    return devices is not None and local(devices) != devices


def everywhere(devices: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(_mesh(devices), PartitionSpec())


def on_each(devices: tuple[Any, ...], function: Callable[..., Any], shared: Any, *own: Any) -> Any:
    """`function(shared, device number, *own)` on each device. `own` and the result are stacked."""

    def on_one(shared: Any, own: Any) -> Any:
        own = jax.tree.map(lambda leaf: leaf[0], own)
        found = function(shared, jax.lax.axis_index(_AXIS), *own)
        return jax.tree.map(lambda leaf: leaf[None], found)

    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    return jax.shard_map(
        on_one, mesh=_mesh(devices), in_specs=(whole, split), out_specs=split, check_vma=False
    )(shared, own)


def own_copy(tree: Any) -> Any:
    """With this host's copy of each array that all hosts hold, such as a gradient."""

    def copy(leaf: Any) -> Any:
        return leaf if getattr(leaf, "is_fully_addressable", True) else _on_host(leaf)

    return jax.tree.map(copy, tree)


def uncommitted(tree: Any) -> Any:
    """On the default device, and free to go with any other array."""
    return jax.tree.map(lambda leaf: _through_numpy(jax.device_put, leaf), tree)


def from_all_hosts(tree: Any) -> Any:
    """Each host's `tree`, stacked. All must call this, and none returns if one has died."""
    return jax.tree.map(lambda leaf: _through_numpy(multihost_utils.process_allgather, leaf), tree)


def require_same_on_all_hosts(tree: Any) -> None:
    """Hosts that were given different work would merge it into an answer to no question."""

    def mark(leaf: Any) -> float:
        values = np.abs(np.asarray(_numbers(leaf), float))
        return np.log1p(values.sum(where=values < np.inf))

    marks = from_all_hosts(np.array(list(map(mark, jax.tree.leaves(own_copy(tree))))))
    if np.ptp(marks, axis=0).max() > 1e-4:
        raise ValueError(
            "The processes differ in their key, data, learner or keywords. Make the same call in "
            "each: bvjax shares out the replicates, not the rows."
        )


def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))


def _on_host(leaf: Any) -> Any:
    return _through_numpy(lambda values: values, leaf)


def _through_numpy(function: Callable[[np.ndarray], Any], leaf: Any) -> Any:
    moved = function(np.asarray(numbers := _numbers(leaf)))
    if numbers is leaf:
        return moved
    return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(leaf))


def _numbers(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf
