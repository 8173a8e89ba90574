"""A user's function at one shape, as it behaves now.

Like `functions.watched`, it is known to `jax.jit` by its fingerprint. With the shape fixed, the
trace itself can stand in for the function.
"""

import dataclasses
from collections.abc import Callable, Hashable

import jax
from jax import Array
from jax.extend.core import Jaxpr
from jaxtyping import PyTree

from bvjax._base.pytree import Pytree, static
from bvjax._core.fingerprint import fingerprint
from bvjax._kernels.unroll import with_unrolled_hashes


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    example: PyTree = dataclasses.field(compare=False)  # the shapes of what it gives
    fingerprint: Hashable


class Snapshot(Pytree):
    """The arrays that the function closed over are leaves, so new values compile nothing."""

    constants: list[Array]
    program: _Program = static()

    @classmethod
    def of(cls, function: Callable[[PyTree], PyTree], example: PyTree) -> Snapshot:
        # A new lambda, or `make_jaxpr` would answer from its own cache.
        traced, gives = jax.make_jaxpr(lambda argument: function(argument), return_shape=True)(
            example
        )
        jaxpr = traced.with_consts([])  # the constants become its first arguments
        known = fingerprint(jaxpr), jax.tree.structure(gives)
        return cls(list(traced.consts), _Program(jaxpr, gives, known))

    @property
    def example(self) -> PyTree:
        return self.program.example

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [output.shape for output in self.program.jaxpr.out_avals]

    def __call__(self, argument: PyTree) -> PyTree:
        jaxpr, leaves = with_unrolled_hashes(self.program.jaxpr), jax.tree.leaves(argument)
        found = jax.core.eval_jaxpr(jaxpr, [], *self.constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(self.example), found)
