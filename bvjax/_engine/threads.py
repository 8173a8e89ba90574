"""Work on other threads, under the caller's settings."""

import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Iterable

import jax

from bvjax._host import machine

# Contexts that the caller may have set, which change results and do not reach new threads.
_SETTINGS = (
    "enable_x64",
    "threefry_partitionable",
    "default_matmul_precision",
    "default_device",
    "numpy_rank_promotion",
    "debug_nans",
    "debug_infs",
)


def submit[T](
    pool: concurrent.futures.Executor, work: Callable[[], T]
) -> concurrent.futures.Future[T]:
    settings = {name: getattr(jax.config, f"jax_{name}") for name in _SETTINGS}

    def as_caller() -> T:
        with contextlib.ExitStack() as stack:
            for name, value in settings.items():
                stack.enter_context(getattr(jax, name)(value))
            return work()

    return pool.submit(contextvars.copy_context().run, as_caller)


def compile_side_by_side(programs: Iterable[jax.stages.Traced]) -> None:
    """Compile each while the next is traced. JAX keeps them for the calls that follow."""
    with concurrent.futures.ThreadPoolExecutor(max(machine.cores(), 2)) as pool:
        for program in programs:
            submit(pool, program.lower().compile)
