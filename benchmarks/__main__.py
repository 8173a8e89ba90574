"""Time bvjax beside its peers, on the default device, and print the ratios."""

import argparse
import concurrent.futures
import multiprocessing
import os


def alone(function, *arguments):
    """A process each gives true first calls and peaks."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="such as B1 or G4; by default all those for this device")
    add("--float32", action="store_true", help="and not float64")
    add("--generated", action="store_true", help="use generated data even if BVJAX_DATA is set")
    add("--scale", type=float, default=1, help="a factor on the numbers of replicates")
    add("--chart", metavar="FILE.png", help="draw the ratios")
    add("--survey", action="store_true", help="time each feature through each interface instead")
    return parser, parser.parse_args()


def main():
    parser, options = parse()
    os.environ["JAX_ENABLE_X64"] = str(int(not options.float32))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the same card
    os.environ["PYTHONUNBUFFERED"] = "1"
    pinned = ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]  # kernels that would slow the peers
    for name in pinned + ["BVJAX_DATA"] * options.generated:
        os.environ.pop(name, None)

    from benchmarks import case, chart, measure, rows, survey  # they read the settings above

    known = [*survey.FEATURES, survey.CALLS] if options.survey else rows.ROWS
    if unknown := set(options.rows) - set(known):
        parser.error(f"no row {', '.join(unknown)}. Choose from: {', '.join(known)}")
    alone(measure.describe_machine)
    if options.survey:
        for name in options.rows or known:
            alone(survey.measure, name, options.scale)
        return
    names = options.rows or (rows.CPU_ROWS if case.on_cpu() else rows.GPU_ROWS)
    found = {name: alone(measure.measure, name, options.scale) for name in names}
    measure.print_table(found)
    if options.chart:
        chart.draw(found, options.chart)


if __name__ == "__main__":
    main()
