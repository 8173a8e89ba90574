"""What differs between a CPU and an accelerator: how much to do at once, and the room for it."""

import contextlib
import itertools

import jax
from jaxtyping import PyTree

from bvjax._host import machine

# On an accelerator, a block is the CPU's size × (device memory / this).
_MEMORY_PER_CACHE = 2**26


def platform() -> str:
    """That of the default device, which `jax.default_device` can change."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def on_device_of(tree: PyTree) -> contextlib.AbstractContextManager[object]:
    """Switch to the platform of the first device in `tree`, or else of its committed arrays."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.core.Tracer)]
    named = (leaf for leaf in leaves if isinstance(leaf, jax.Device))
    held = (next(iter(leaf.devices())) for leaf in leaves if getattr(leaf, "committed", False))
    device = next(itertools.chain(named, held), None)
    if device is None or device.platform == platform():
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend=device.platform)[0])


def is_cpu() -> bool:
    return platform() == "cpu"


def block_size(in_cache: int) -> int:
    """The size of a block of work, given the one that suits a CPU's cache."""
    return in_cache if is_cpu() else in_cache * max(memory() // _MEMORY_PER_CACHE, 1)


def batch_size(on_cpu: int) -> int | None:
    """How many large fits to run at once: so many on a CPU, and otherwise all."""
    return on_cpu if is_cpu() else None


def columns_per_code() -> int:
    """How many dense columns cost as much as a sum by code, which on a GPU needs atomic adds."""
    return 2 if is_cpu() else 48


def whole_vectors(length: int) -> int:
    """What to pad a last axis to. A CPU takes a ragged end an entry at a time."""
    return max(-(-length // 16) * 16, 32) if is_cpu() and length > 8 else length


def unrolling(turns: int) -> int:
    """How many turns of a loop of small steps to write out. Each costs an accelerator launches."""
    return 1 if is_cpu() else min(turns, 12)


def memory(device: jax.Device | None = None) -> int:
    """The bytes that a device, by default the first, can hold. CPU devices share theirs."""
    if device is None and is_cpu():
        return machine.memory()
    stats = (device or jax.local_devices()[0]).memory_stats() or {}
    return stats.get("bytes_limit") or machine.memory()
