"""Time whole processes, from start to exit: `python -m benchmarks.first_answer`."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import bvjax as bv
from benchmarks import datasets

ROOT = Path(__file__).parent.parent
FORMULA = (
    "ClaimNb ~ Area + VehPower + VehAge + DrivAge + BonusMalus + VehBrand + VehGas"
    " + np.log(Density)"
)
CRED = "numclaims ~ veh_value + cred(veh_body) + cred(area) + cred(agecat)"
UNUSUAL = "OPENBLAS", "PYTHONDONTWRITEBYTECODE"  # settings that would slow either side
SIZES = """
import jax, jax.numpy as jnp
import bvjax as bv

draw = lambda key, n: jax.random.uniform(key, (n,), minval=-1)
world = bv.Simulation(lambda x: jnp.sin(3 * x), draw, n=30, test=jnp.linspace(-1, 1, 100))
over = {"n": [20, 30, 50, 100, 200, 500, 1000]}
print(bv.sweep(bv.Polynomial(3), world, over, key=jax.random.key(0)))
"""


def wait(folder, arguments, checkout=ROOT, cache=None, threads=None):
    """The seconds that Python takes with these arguments, and what it prints."""
    env = os.environ | {"PYTHONPATH": str(checkout), "MPLBACKEND": "agg"}
    env |= {"BVJAX_CACHE": cache or tempfile.mkdtemp(dir=folder)}
    env = {name: value for name, value in env.items() if not name.startswith(UNUSUAL)}
    env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, check=True
    )
    return time.perf_counter() - began, done.stdout


def report(name, ours, theirs, peer, must):
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    verdict = "MISSED" if theirs / ours < must else "floor reached"
    times = f"{ours:.1f} s, {peer} {theirs:.1f} s: {theirs / ours:.2f}×"
    print(f"{name}: {times}; must {must}×: {verdict}", flush=True)


def against_scikit_learn(folder, rounds):
    frame = pd.DataFrame(bv.motor_portfolio(100_000))
    frame.to_csv(folder / "all.csv", index=False)
    frame[:99_000].to_csv(folder / "fewer.csv", index=False)
    options = ["--family", "poisson", "--exposure", "Exposure", "--replicates", "200", "--json"]
    times = {"all.csv": ([], []), "fewer.csv": ([], [])}
    for _ in range(rounds):
        cache = tempfile.mkdtemp(dir=folder)
        for file, (ours, theirs) in times.items():
            command = ["-m", "bvjax", "decompose", file, FORMULA, *options]
            seconds, figures = wait(folder, command, cache=cache)
            script = [ROOT / "benchmarks/peers/script.py", file, "200"]
            best, variance = min(wait(folder, script, threads=n) for n in {1, os.cpu_count()})
            # They draw other splits and resamples.
            assert abs(json.loads(figures)["variance"] / float(variance) - 1) < 0.15
            ours.append(seconds)
            theirs.append(best)
    report("F1", *times["all.csv"], "scikit-learn", 1.2)
    report("F2", *times["fewer.csv"], "scikit-learn", 2)


def against_checkout(folder, rounds, other):
    datasets.australian().to_parquet(folder / "car.parquet")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    poisson = ["--family", "poisson", "--exposure", "exposure"]
    work = {
        "the README's example": ["-c", example],
        "bvjax demo": ["-m", "bvjax", "demo"],
        "bvjax tune": ["-m", "bvjax", "tune", "car.parquet", CRED, *poisson],
        "seven values of n": ["-c", SIZES],
    }
    for name, arguments in work.items():
        pairs = [[wait(folder, arguments, own)[0] for own in (ROOT, other)] for _ in range(rounds)]
        report(f"F3, {name}", *zip(*pairs, strict=True), "the other checkout", 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="time F3 beside it")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.against:
            against_checkout(Path(folder), options.rounds, options.against.resolve())
        else:
            against_scikit_learn(Path(folder), options.rounds)


if __name__ == "__main__":
    main()
