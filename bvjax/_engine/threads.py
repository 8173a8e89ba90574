"""Work on other threads, under the caller's settings."""

import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax

from bvjax._engine.reducer import Reducer
from bvjax._host import machine
from bvjax._kernels.entry import program_memo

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


@contextlib.contextmanager
def beside[T](work: Callable[[], T]) -> Iterator[concurrent.futures.Future[T]]:
    """`work` on another thread. Tracing leaves a core idle, on which the other can compile."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    try:
        yield (future := submit(pool, work))
        concurrent.futures.wait([future])
    finally:
        pool.shutdown(wait=False)  # an error or Ctrl-C must not wait for it


def on_threads[T](work: Sequence[Callable[[], T]], threads: int) -> list[T]:
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        return [future.result() for future in [submit(pool, each) for each in work]]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def is_new(reducer: Reducer, chunk: int) -> bool:
    """True the first time that it is asked of such work, whose programs are yet to compile."""
    return program_memo(reducer, chunk).setdefault("asked by", own := object()) is own


def compile_side_by_side(programs: Iterable[jax.stages.Traced]) -> None:
    """Compile each while the next is traced. JAX keeps them for the calls that follow."""
    with concurrent.futures.ThreadPoolExecutor(max(machine.cores(), 2)) as pool:
        for program in programs:
            submit(pool, program.lower().compile)
