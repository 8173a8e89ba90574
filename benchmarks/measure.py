"""Time one row in this process."""

import os

import jax
import jax.numpy as jnp
from threadpoolctl import threadpool_limits

from benchmarks import datasets
from benchmarks.rows import ROWS
from benchmarks.timing import duration, median_seconds, peak_gigabytes, seconds


def measure(name, scale):
    """Print the row, and give its fastest peer, the ratio and our times, if a peer is installed."""
    row = ROWS[name]
    try:
        case = row.build(max(round(row.replicates * scale), 2)) if row.replicates else row.build()
    except ModuleNotFoundError as error:
        print(f"{name}: skipped, since {error.name} is not installed")
        return None
    first = seconds(case.ours)
    ours = median_seconds(case.ours) / case.replicates
    print(f"{name}: {row.work}, {case.replicates:,} replicates")
    costs = f"first call {first:.1f} s, peak {peak_gigabytes():.2f} GB"
    print(f"  {'bvjax':22}{duration(ours):>10}   {costs}")
    ratios = {}
    for peer, prepare in case.peers.items():
        try:
            theirs = _best_time(*prepare())
        except ModuleNotFoundError as error:
            print(f"  {peer:22}skipped, since {error.name} is not installed")
            continue
        # A shared machine's speed drifts, so a ratio uses our times just before and after.
        before, ours = ours, median_seconds(case.ours, budget=1.0, least=1) / case.replicates
        ratio = theirs / (beside := (before + ours) / 2)
        print(f"  {peer:22}{duration(theirs):>10}   {ratio:.3g}× our {duration(beside)}")
        ratios |= {} if peer.startswith("(") else {peer: ratio}
    if not ratios:
        return None
    ratio = ratios[peer := min(ratios, key=ratios.get)]
    verdict = (
        "MISSED" if ratio < row.must else "floor reached" if ratio < row.aim else "aim reached"
    )
    print(f"  {ratio:.3g}× {peer}; must {row.must:.2g}×, aim {row.aim}×: {verdict}")
    return peer, ratio, ours * case.replicates, first


def print_table(found):
    """What `measure` gave for each row, as a Markdown table."""
    print(
        "\n| Row | A warm call | First call | Fastest peer | Ratio | Floor |\n" + "|---" * 6 + "|"
    )
    for name, figures in found.items():
        if figures:
            peer, ratio, warm, first = figures
            cells = (
                name,
                duration(warm),
                duration(first),
                peer,
                f"{ratio:.3g}×",
                f"{ROWS[name].must:.2g}×",
            )
            print(f"| {' | '.join(cells)} |")


def _best_time(run, replicates):
    if not callable(run):  # a peer in another language has timed itself
        return run / replicates
    times = []
    for threads in sorted({1, os.cpu_count()}):
        with threadpool_limits(threads):
            times.append(median_seconds(run, budget=1.0) / replicates)
    return min(times)


def describe_machine():
    device, types = jax.devices()[0], ["float64"] * jax.config.jax_enable_x64 + ["float32"]
    rates = " and ".join(f"{_product_rate(dtype):,.0f} in {dtype}" for dtype in types)
    print(f"JAX {jax.__version__} on {device.device_kind}, {os.cpu_count()} cores, in {types[0]}.")
    print(f"GFLOP/s of a large matrix product: {rates}.")
    print(
        f"Portfolios are {'real' if datasets.folder() else 'generated'}. Times are per replicate."
    )


def _product_rate(dtype, size=2048):
    matrix = jnp.ones((size, size), dtype)
    product = jax.jit(lambda a: jnp.inner(a, a + 1, precision="highest"))
    return 2e-9 * size**3 / median_seconds(lambda: product(matrix), budget=1.0)
