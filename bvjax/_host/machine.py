"""The host's cores and memory."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import psutil

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # of cgroups 2 and 1


def cores() -> int:
    """The cores that this process may use."""
    return os.process_cpu_count() or 1


def workers() -> int:
    """How many threads are worth running side by side."""
    return min(cores(), 8)


@functools.cache
def memory() -> int:
    """The bytes of memory that this process may use, within any limit of its container or job."""
    limits = [psutil.virtual_memory().total]
    if (membership := Path("/proc/self/cgroup")).exists():
        for line in membership.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if name := _LIMIT_FILES.get(controller):
                folders = (Path(group), *Path(group).parents)
                files = (Path(f"/sys/fs/cgroup/{controller}{own}", name) for own in folders)
                texts = (file.read_text().strip() for file in files if file.exists())
                limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def memory_maps() -> int:
    """How many this process has, on a system that limits them."""
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


def release_freed_memory() -> None:
    """Hand freed pages back to the system, where the allocator is glibc's.

    Some versions of XLA allocate aligned scratch space for each matrix product, which glibc can
    fail to reuse: without this, a long run holds gigabytes that it has already freed.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
