"""The `bvjax` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import jax

from bvjax._cli import decompose, demo, tune
from bvjax._core.status import FitError
from bvjax._host.tables import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="bvjax", description="Split a model's prediction error into noise, bias² and variance."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "decompose": decompose, "tune": tune}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--seed", type=int, default=0, help="of all random draws (default 0)")
        command.set_defaults(run=module.run)
        if module is not demo:
            module.add_arguments(command)
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console can show ² and ±
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser.parse_args(arguments)
    try:
        with jax.enable_x64(True):
            options.run(options)
    except BrokenPipeError:  # as under `head`
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        return 1
    except (ValueError, OverflowError, FitError, ImportError, OSError, MemoryError) as error:
        print(f"bvjax: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bvjax: interrupted", file=sys.stderr)
        return 130
    return 0
