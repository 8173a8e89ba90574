"""What differs between a CPU and an accelerator: how much to do at once, and the room for it."""

from typing import Any

import jax

from bvjax._host import machine

# On an accelerator, a block is as many times larger as its memory has of these.
_MEMORY_PER_CACHE = 2**26


def platform() -> str:
    """That of the default device, which `jax.default_device` can change."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def is_cpu() -> bool:
    return platform() == "cpu"


def block_size(in_cache: int) -> int:
    """The size of a block of work, given the one that suits a CPU's cache."""
    return in_cache if is_cpu() else in_cache * max(memory() // _MEMORY_PER_CACHE, 1)


def batch_size(on_cpu: int) -> int | None:
    """How many large fits to run at once: so many on a CPU, and otherwise all."""
    return on_cpu if is_cpu() else None


def unrolling(turns: int) -> int:
    """How many turns of a loop of small steps to write out. Each costs an accelerator launches."""
    return 1 if is_cpu() else min(turns, 12)


def memory(device: Any = None) -> int:
    """The bytes that a device, by default the first, can hold. CPU devices share theirs."""
    stats = (device or jax.local_devices()[0]).memory_stats() or {}
    return stats.get("bytes_limit") or machine.memory()
