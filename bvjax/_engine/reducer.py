"""Work on numbered replicates, and how it is cut into chunks and shards."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.pytree import Pytree
from bvjax._engine.devices import Devices
from bvjax._kernels.sums import sum_of_few


@dataclasses.dataclass(frozen=True)
class Plan:
    """Replicates are taken `chunk` at a time. A shard, such as a device, takes a run of chunks."""

    replicates: int
    chunk: int
    devices: Devices | None = None
    is_short: bool = False  # so that running it twice costs about as little as compiling

    @property
    def chunks(self) -> int:
        return -(-self.replicates // self.chunk)

    def span(self, shards: int) -> int:
        """The chunks in each shard. The last shards may run past the replicates that are wanted."""
        return -(-self.chunks // shards)


class Reducer(Pytree):
    """Its state must not depend on how the replicates are chunked."""

    def init(self, size: int) -> PyTree:
        """The state before any of `size` replicates."""
        raise NotImplementedError

    def update(self, state: PyTree, indices: Array, wanted: Array, place: Array) -> PyTree:
        """Take in a chunk, of which only some are `wanted`. It follows `place` earlier ones."""
        raise NotImplementedError

    def merge(self, states: PyTree) -> PyTree:
        """The state of several shards together, given theirs stacked in order."""
        raise NotImplementedError

    def differentiable_part(self, state: PyTree) -> Reducer | None:
        """A `Sum` of those fields of the final `state` that have a gradient, if that is cheaper.

        This reducer's leaves must come first among its own.
        """
        return None


class Sum(Reducer):
    """A reducer whose state is a sum over chunks. Under `grad`, no such state need be kept."""

    def summand(self, indices: Array, wanted: Array) -> PyTree:
        raise NotImplementedError

    def init(self, size: int) -> PyTree:
        shapes = jax.eval_shape(self.summand, jnp.zeros(1, int), jnp.ones(1, bool))
        return jax.tree.map(jnp.zeros_like, shapes)

    def update(self, state: PyTree, indices: Array, wanted: Array, place: Array) -> PyTree:
        return jax.tree.map(jnp.add, state, self.summand(indices, wanted))

    def merge(self, states: PyTree) -> PyTree:
        return jax.tree.map(sum_of_few, states)


def advance(
    reducer: Reducer, replicates: int, chunk: int, state: PyTree, first: Any, done: int, until: int
) -> PyTree:
    """Take a shard, which begins at chunk number `first`, from `done` chunks to `until`."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(number: Array, state: PyTree) -> PyTree:
        indices = (first + number) * chunk + jnp.arange(chunk)
        return reducer.update(state, indices, indices < replicates, number * chunk)

    return lax.fori_loop(done, until, step, state)
