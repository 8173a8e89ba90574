"""What differs between a CPU and an accelerator: how much to do at once, and the room for it."""

from typing import Any

import jax

from bvjax._host import machine

_ACCELERATOR_BLOCKS = 256  # as many cache-sized blocks as keep an accelerator busy


def platform() -> str:
    return jax.default_backend()


def is_cpu() -> bool:
    return platform() == "cpu"


def block_size(in_cache: int) -> int:
    """The size of a block of work, given the one that suits a CPU's cache."""
    return in_cache if is_cpu() else in_cache * _ACCELERATOR_BLOCKS


def memory(device: Any = None) -> int:
    """The bytes that a device, by default the first, can hold. CPU devices share theirs."""
    stats = (device or jax.local_devices()[0]).memory_stats() or {}
    return stats.get("bytes_limit") or machine.memory()
