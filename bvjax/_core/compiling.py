"""Compiling the calls that users make bare."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from bvjax._core import backend
from bvjax._core.arrays import is_traced


def is_transformed(arguments: Any) -> bool:
    """Whether a call is under `jit`, `vmap` or `grad`."""
    return is_traced(arguments) or is_under_jit()


def is_under_jit() -> bool:
    return is_traced(lax.neg(0))  # there, even this is traced


def wide_jit(function: Callable[..., Any], *, serial: bool = False, **jit_options: Any) -> Any:
    """`jax.jit` with the CPU's widest vectors, which only an outermost call may ask for.

    `serial` keeps each loop on one core, for callers that have other work for the rest.
    """
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if serial:
        # The option replaces the user's list, and does not add to it.
        own = re.findall(r"--xla_disable_hlo_passes=(\S+)", os.environ.get("XLA_FLAGS", ""))
        options["xla_disable_hlo_passes"] = ",".join([*own, "cpu-parallel-task-assigner"])
    nested = jax.jit(function, **jit_options)
    outermost = jax.jit(function, compiler_options=options, **jit_options)

    def bare() -> Any:  # not chosen on import, which must not start a back end
        return outermost if backend.is_cpu() else nested

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if is_under_jit():
            return nested(*jax.tree.map(_hidden_if_large, arguments))
        return (nested if is_traced(arguments) else bare())(*arguments)

    call.trace = lambda *arguments: bare().trace(*arguments)  # type: ignore[attr-defined]
    return call


def _hidden_if_large(leaf: Any) -> Any:
    """Data that the caller's `jit` closes over is a constant, on which XLA would do slow sums."""
    is_large = not is_traced(leaf) and getattr(leaf, "size", 0) > 4096
    return lax.optimization_barrier(leaf) if is_large else leaf
