"""The `bvjax` command."""

import argparse
import gc
import hashlib
import io
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

from bvjax._base.status import FitError
from bvjax._cli import cache, decompose, demo, tune
from bvjax._host.tables import printable
from bvjax._kernels.compiling import single_use
from bvjax._report import sections
from bvjax._report.page import require_page
from bvjax._report.workbook import require_workbook


def console() -> NoReturn:
    status = main()
    gc.freeze()  # spares Python a search of JAX's objects for garbage as it exits
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="bvjax", description="Split a model's prediction error into noise, bias² and variance."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "decompose": decompose, "tune": tune}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--seed", type=int, default=0, help="of all random draws (default 0)")
        command.add_argument("--report", type=Path, metavar="FILE.html", help="write a full report")
        command.add_argument("--no-cache", action="store_true", help="keep no compiled programs")
        command.set_defaults(run=module.run)
        if module is not demo:
            module.add_arguments(command)
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console can show ² and ±
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(200_000, 50, 100)  # tracing makes many objects, and little garbage
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(arguments)
    try:
        with (
            jax.enable_x64(True),
            single_use(),
            cache.kept_programs(not options.no_cache),
            warnings.catch_warnings(),
        ):
            warnings.showwarning = _show_warning
            _run(options, arguments)
    except (ValueError, OverflowError, FitError, ImportError, OSError, MemoryError) as error:
        print(f"bvjax: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bvjax: interrupted", file=sys.stderr)
        return 130
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not cache.mends(str(message)):
        print(f"bvjax: warning: {printable(str(message))}", file=sys.stderr)


def _run(options: argparse.Namespace, arguments: list[str]) -> None:
    if (tables := getattr(options, "tables", None)) is not None:
        require_workbook(tables, "--tables")
        if tables.exists() and options.file.exists() and tables.samefile(options.file):
            raise ValueError("--tables would write over the data. Name another file.")
    if options.report is None:
        options.run(options)
        return
    require_page(options.report, "--report")
    page, digest = options.run(options), None
    if "file" in options:
        with options.file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    has_seed = any(word.startswith("--see") for word in arguments)  # it may be abbreviated
    seed = [] if has_seed else ["--seed", str(options.seed)]
    sections.reproduction(page, shlex.join(["bvjax", *arguments, *seed]), digest)
    page.save(options.report)
    print(f"bvjax: wrote {printable(str(options.report))}", file=sys.stderr)
