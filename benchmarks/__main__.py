"""Time bvjax beside its peers, in float64, and print the ratios."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time

import jax
from threadpoolctl import threadpool_limits

from benchmarks.cases import ROWS


def seconds(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def median_seconds(function):
    """The median of at least three warm runs, and of three seconds' worth."""
    times = []
    while len(times) < 3 or sum(times) < 3:
        times.append(seconds(function))
    return statistics.median(times)


def duration(seconds):
    return f"{seconds * 1e3:,.1f} ms" if seconds > 5e-3 else f"{seconds * 1e6:,.2f} µs"


def measure(name):
    work, build, must, aim = ROWS[name]
    try:
        case = build()
    except LookupError as reason:
        print(f"{name}: skipped; {reason}")
        return
    first = seconds(case.ours)
    ours = median_seconds(case.ours) / case.replicates
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    print(f"{name}: {work}")
    print(f"  {'bvjax':22}{duration(ours):>12}   first call {first:.1f} s, peak {peak:.2f} GB")
    ratios = []
    for peer, (run, replicates) in case.peers().items():
        times = []
        for threads in sorted({1, os.cpu_count()}):
            with threadpool_limits(threads):
                times.append(median_seconds(run) / replicates)
        print(f"  {peer:22}{duration(min(times)):>12}   {min(times) / ours:.3g}×")
        ratios += [] if peer.startswith("(") else [min(times) / ours]
    verdict = (
        "aim reached"
        if min(ratios) >= aim
        else "floor reached"
        if min(ratios) >= must
        else "MISSED"
    )
    print(f"  {min(ratios):.3g}× the fastest peer; must {must:.2g}×, aim {aim}×: {verdict}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--here", action="store_true", help="run the rows in this process")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    if options.here:
        jax.config.update("jax_enable_x64", True)
        for name in options.rows:
            measure(name)
        return
    print(f"JAX {jax.__version__}, {jax.default_backend()}, {os.cpu_count()} cores.", end=" ")
    print("Times are for one replicate.", flush=True)
    # A process each gives true first calls and peaks. Pinned BLAS kernels would slow the peers.
    pinned = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in pinned}
    for name in options.rows or ROWS:
        command = [sys.executable, "-m", "benchmarks", "--here", name]
        subprocess.run(command, env=environment, check=True)


main()
