"""A user's function as it behaves now, in a form that `jax.jit` can cache safely.

`jit` remembers a function by its identity, and so would miss a change in a variable that it
reads. A snapshot is remembered by what it computes.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from bvjax._core.pytree import Pytree, static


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
        return cls(list(traced.consts), _Program(jaxpr, (str(jaxpr), *_embedded_values(jaxpr))))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [output.aval.shape for output in self.program.jaxpr.outvars]

    def __call__(self, argument: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, argument)


def _embedded_values(jaxpr: Any) -> Iterator[bytes]:
    """The constants inside a program, which its text abbreviates or leaves out."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (_as_bytes(atom.val) for atom in atoms if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.ClosedJaxpr | core.Jaxpr):
                yield from map(_as_bytes, getattr(inner, "consts", ()))
                yield from _embedded_values(getattr(inner, "jaxpr", inner))


def _as_bytes(value: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
