"""Clocks and gauges."""

import resource
import statistics
import sys
import time

import jax


def seconds(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def median_seconds(function, budget=2.0, least=3):
    """The median of at `least` so many warm runs, and of `budget` seconds' worth."""
    times = []
    while len(times) < least or sum(times) < budget:
        times.append(seconds(function))
    return statistics.median(times)


def peak_gigabytes():
    """Of the accelerator, or else of this process."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def duration(seconds):
    unit, size = next(
        each
        for each in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9), ("ps", 1e-12))
        if seconds >= each[1]
    )
    return f"{seconds / size:.4g} {unit}"
