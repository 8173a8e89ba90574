"""Rejection sampling of whole vectors.

Proposing for every entry until the last is accepted would take about seven proposals each. Here the
entries wait in queues, and each round proposes only for the head of each queue.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from bvjax._kernels.batching import in_any_replicate
from bvjax._kernels.bits import Stream
from bvjax._kernels.sums import once

_LONGEST_QUEUE = 32  # the bits of a word
_VECTOR = 32
_MOST_TRIES = 100  # three in four proposals or more are accepted, so only a NaN gets here


def reject(
    stream: Stream,
    propose: Callable[..., tuple[Array, Array]],
    parameters: tuple[Array, ...],
    draws: Array,
    pending: Array,
) -> Array:
    """Replace each pending draw by its first accepted proposal, which depends on no other entry.

    `propose(stream, *parameters)` gives proposals for some entries, and says which are accepted.
    """
    size = len(pending)
    width = _VECTOR * -(-size // (_VECTOR * _LONGEST_QUEUE))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        queues, tries, draws = state
        head = 31 - lax.clz(queues)
        places = jnp.where(queues > 0, head * width + lax.iota(jnp.uint32, width), size)
        own = (once(jnp.take(values, places, mode="clip")) for values in parameters)
        proposals, accepted = propose(stream.fork(tries).at(places), *own)
        found = once(jnp.where(accepted, proposals, jnp.nan))
        is_done = ~jnp.isnan(found) | (tries >= _MOST_TRIES)
        queues &= ~(is_done.astype(jnp.uint32) << head)
        return queues, jnp.where(is_done, 0, tries + 1), draws.at[places].set(found, mode="drop")

    def loop() -> Array:
        rows = jnp.pad(pending, (0, -size % width)).reshape(-1, width).astype(jnp.uint32)
        queues = jnp.asarray(sum(row << place for place, row in enumerate(rows)))
        start = queues, jnp.zeros_like(queues), draws
        return lax.while_loop(lambda state: in_any_replicate(state[0] > 0), attempt, start)[2]

    return lax.cond(in_any_replicate(pending), loop, lambda: draws)
