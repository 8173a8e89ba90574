"""Compiling the calls that users make bare."""

import contextlib
import contextvars
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced, to_host
from bvjax._kernels import backend

# Optimizing takes most of the time to compile. On so few numbers it saves about a millisecond.
_MOST_UNOPTIMIZED = {False: 2**16, True: 2**22}  # by whether the program is for a single use
_IS_SINGLE_USE = contextvars.ContextVar("is_single_use", default=False)
_MOST_ON_HOST = {True: 2**24, False: 2**20}  # numbers, by whether JAX runs on the CPU


def is_transformed(arguments: PyTree) -> bool:
    """Whether a call is under `jit`, `vmap` or `grad`."""
    return is_traced(arguments) or is_under_jit()


def is_under_jit() -> bool:
    return is_traced(lax.neg(0))  # under `jit`, even an operation on a constant gives a tracer


@contextlib.contextmanager
def single_use() -> Iterator[None]:
    """For a process that makes each call once: its programs are optimized less."""
    token = _IS_SINGLE_USE.set(True)
    try:
        yield
    finally:
        _IS_SINGLE_USE.reset(token)


def worth_compiling(work: int) -> int:
    """The least work for which a larger, faster program pays. It is more if that runs only once."""
    return 8 * work if _IS_SINGLE_USE.get() else work


def bare_jit(
    function: Callable[..., Any],
    *,
    is_minor: bool = False,
    serial: bool = False,
    **jit_options: Any,
) -> Any:
    """`jax.jit` with options for a CPU's compiler, which only an outermost call may give.

    `serial` keeps each loop on one core, for callers that have other work for the rest. A program
    `is_minor` if it runs once beside many refits, and is not optimized if its arguments are small.
    """
    nested = jax.jit(function, **jit_options)
    optimized, lightly, unoptimized = (
        jax.jit(function, compiler_options=_cpu_options(serial) | level, **jit_options)
        for level in ({}, *({"xla_backend_optimization_level": own} for own in (1, 0)))
    )

    # Not chosen on import, which must not start a back end.
    def outermost(arguments: PyTree) -> Any:
        if not backend.is_cpu():
            return nested
        if is_minor and _size(arguments) <= _MOST_UNOPTIMIZED[_IS_SINGLE_USE.get()]:
            return unoptimized
        return lightly if _IS_SINGLE_USE.get() else optimized

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        if is_under_jit():
            return nested(*jax.tree.map(_hidden_if_large, arguments))
        return (nested if is_traced(arguments) else outermost(arguments))(*arguments)

    call.trace = lambda *arguments: outermost(arguments).trace(*arguments)  # type: ignore[attr-defined]
    return call


one_off_jit = functools.partial(bare_jit, is_minor=True)


def numpy_if_small[T](function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, for a function written with `xp`, which NumPy runs on small arrays.

    The result is then NumPy's too.
    """
    compiled = bare_jit(function)

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        if is_traced(arguments) or _size(arguments) > _MOST_ON_HOST[backend.is_cpu()]:
            return compiled(*arguments)
        with np.errstate(all="ignore"):
            return function(*to_host(arguments))

    return call


def _size(arguments: PyTree) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(arguments))


def _cpu_options(serial: bool) -> dict[str, int | str]:
    options: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
    if serial:
        # The option replaces the user's list, and does not add to it.
        own = re.findall(r"--xla_disable_hlo_passes=(\S+)", os.environ.get("XLA_FLAGS", ""))
        options["xla_disable_hlo_passes"] = ",".join([*own, "cpu-parallel-task-assigner"])
    return options


def _hidden_if_large(leaf: Array) -> Array:
    """Data that the caller's `jit` closes over is a constant, on which XLA would do slow sums."""
    is_large = not is_traced(leaf) and getattr(leaf, "size", 0) > 4096
    return lax.optimization_barrier(leaf) if is_large else leaf
