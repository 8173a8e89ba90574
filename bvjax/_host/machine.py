"""The host's cores and memory."""

import ctypes
import os
import sys


def cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def release_freed_memory() -> None:
    """Hand freed pages back to the system, where the allocator is glibc's.

    Some versions of XLA allocate aligned scratch space for each matrix product, which glibc can
    fail to reuse: without this, a long run holds gigabytes that it has already freed.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
