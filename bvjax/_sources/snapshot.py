"""A user's function as it behaves now, in a form that `jax.jit` can cache safely.

`jit` remembers a function by its identity, and so would miss a change in a variable that it
reads. A snapshot is remembered by what it computes.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from bvjax._core.backend import is_cpu
from bvjax._core.pytree import Pytree, static
from bvjax._sources.vectorize import vectorized


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: tuple[Any, ...]


class Snapshot(Pytree):
    """The arrays that the function closed over are leaves, so new values compile nothing."""

    constants: list[Array]
    program: _Program = static()

    @classmethod
    def of(cls, function: Callable[[Array], tuple[Array, ...]], example: Array) -> "Snapshot":
        # A new lambda, or `make_jaxpr` would answer from its own cache.
        traced = jax.make_jaxpr(lambda argument: function(argument))(example)
        jaxpr = traced.jaxpr
        return cls(list(traced.consts), _Program(jaxpr, tuple(_fingerprint(jaxpr))))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [output.aval.shape for output in self.program.jaxpr.outvars]

    def __call__(self, argument: Array) -> list[Array]:
        jaxpr = vectorized(self.program.jaxpr) if is_cpu() else self.program.jaxpr
        return jax.core.eval_jaxpr(jaxpr, self.constants, argument)


def _fingerprint(program: Any) -> Iterator[Any]:
    """Every operation and constant of a program. Its text is slower, and omits some constants."""

    jaxpr = getattr(program, "jaxpr", program)
    outputs = [var for equation in jaxpr.eqns for var in equation.outvars]
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *outputs])}

    def atoms(values: Any) -> tuple[Any, ...]:
        return tuple(
            (v.aval, _as_bytes(v.val) if isinstance(v, core.Literal) else numbers[v])
            for v in values
        )

    yield atoms(jaxpr.constvars), atoms(jaxpr.invars), atoms(jaxpr.outvars)
    for equation in jaxpr.eqns:
        yield equation.primitive, atoms(equation.invars)
        for name, value in equation.params.items():
            for part in value if isinstance(value, tuple) else [value]:
                if isinstance(part, core.ClosedJaxpr | core.Jaxpr):
                    yield name, _inner_fingerprint(part)
                elif not name.endswith(("_fun", "_thunk")):  # derivative rules are made afresh
                    yield name, part if isinstance(part, Hashable) else repr(part)


@functools.lru_cache(maxsize=64)  # the functions of `jax.numpy` come back as the same objects
def _inner_fingerprint(program: Any) -> tuple[Any, ...]:
    return *map(_as_bytes, getattr(program, "consts", ())), *_fingerprint(program)


def _as_bytes(value: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
