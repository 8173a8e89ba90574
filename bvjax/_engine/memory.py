"""Whether a run fits in memory, and whether its shards may run at once."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jaxtyping import PyTree

from bvjax._host.messages import size_in_bytes
from bvjax._kernels import backend
from bvjax._kernels.entry import program_memo

_USABLE = 0.8  # of a device's memory
_COPIES = 3  # of a state: in the shards, merged, and summarized
_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "geqp3", "lu", "qr", "schur", "svd"}
_LAPACK |= {"triangular_solve"}


class Needs(NamedTuple):
    shared: int  # bytes
    own: int  # bytes for each shard
    turns: bool  # whether shards on one CPU must take turns


def available(device: jax.Device | None = None) -> int:
    return int(_USABLE * backend.memory(device))


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse a result of `size` bytes, if it cannot be held."""
    if _COPIES * size > available():
        raise ValueError(
            f"{what} would take {size_in_bytes(size)}, and there is room for "
            f"{size_in_bytes(available() // _COPIES)}. {remedy}"
        )


def needs(program: Any, statics: Hashable, *arguments: PyTree) -> Needs:
    """Compile `program`, once rather than in every shard, and ask the compiler."""
    if "needs" not in (notes := program_memo(arguments, program, statics)):
        traced = program.trace(*arguments)
        stats = traced.lower().compile().memory_analysis()
        shared = stats.argument_size_in_bytes - stats.alias_size_in_bytes if stats else 0
        own = stats.temp_size_in_bytes + stats.output_size_in_bytes if stats else 0
        notes["needs"] = Needs(shared, own, _has_batched_lapack(traced.jaxpr))
    return notes["needs"]


def _has_batched_lapack(jaxpr: core.Jaxpr) -> bool:
    """Such a call, from a user's function, waits for XLA's threads: two at once can deadlock."""
    calls = (equation for equation in jaxpr.eqns if equation.primitive.name in _LAPACK)
    found = any(getattr(equation.invars[0].aval, "ndim", 0) > 2 for equation in calls)
    return found or any(map(_has_batched_lapack, core.subjaxprs(jaxpr)))
