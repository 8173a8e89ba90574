"""Random bits for whole arrays.

The hash is JAX's own, Threefry-2x32 (Salmon and others, 2011). JAX runs it on a CPU as a loop over
its rounds, each through memory; written out, it is one kernel and four times as fast.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from bvjax._base.arrays import Numbers, is_traced, to_device, to_host
from bvjax._kernels.sums import once

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """One of a key's independent sequences. Number 0 is the one that `jax.random` uses."""

    words: Array
    number: ArrayLike = 1
    places: Array | None = None  # the entries that are wanted, if not the first ones

    @classmethod
    def of(cls, key: Array) -> Stream:
        return cls(jax.random.key_data(key))

    @property
    def key(self) -> Array:
        """A key for `jax.random`, whose draws are independent of this stream's own."""
        return fold_in(jax.random.wrap_key_data(self.words, impl="threefry2x32"), self.number)

    def fork(self, branch: ArrayLike) -> Stream:
        """For a `branch` below 128, and at most four deep. It costs no hash, unlike a split."""
        return Stream(self.words, 128 * self.number + branch, self.places)

    def at(self, places: Array) -> Stream:
        return Stream(self.words, self.number, places)

    def bits(self, size: int) -> tuple[Array, Array]:
        """Two arrays of 32 random bits an entry."""
        places = lax.iota(jnp.uint32, size) if self.places is None else self.places
        return _threefry(self.words, jnp.uint32(self.number), places)

    def uniform(self, like: Array) -> Array:
        """On (0, 1], and finer near 0 than `jax.random.uniform`, whose float32 grid is 1e-7."""
        high, low = (half.astype(like.dtype) for half in self.bits(len(like)))
        return once((high + (low + 0.5) * 2.0**-32) * 2.0**-32)


def fold_in(key: Array, number: ArrayLike) -> Array:
    """`jax.random.fold_in` for a Threefry key, as one kernel or, if concrete, none.

    An array of numbers gives a key for each: `arange` gives those of `jax.random.split`.
    """
    return _as_key(to_device(_folded(key, number)))


def split(key: Array, count: int) -> list[Array]:
    """`jax.random.split` for a few keys, likewise."""
    return list(map(_as_key, to_device(list(_folded(key, np.arange(count))))))


def _folded(key: Array, number: Numbers) -> Numbers:
    words = jax.random.key_data(key)
    if is_traced((words, number)):
        return once(jnp.stack(_threefry(words, jnp.uint32(0), jnp.uint32(number)), axis=-1))
    with np.errstate(over="ignore"):
        return np.stack(_rounds(np.asarray(words), np.uint32(0), np.uint32(number)), axis=-1)


def _as_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def integers(key: Array, count: int, bound: Array) -> Array:
    """`jax.random.randint` below an int32 `bound`, in a tenth of its kernels."""
    zero, bound = jnp.uint32(0), bound.astype(jnp.uint32)
    halves = _folded(key, np.arange(2)).T
    places = lax.broadcasted_iota(jnp.uint32, (2, count), 1)
    high, low = once(jnp.bitwise_xor(*_threefry(halves[..., None], zero, places)) % bound)
    return ((high * ((2**16 % bound) ** 2 % bound) + low) % bound).astype(jnp.int32)


def draw_lots(keys: Array, count: int) -> Array:
    """`jax.random.bits` for each Threefry key. Concrete keys give NumPy's, and compile nothing."""
    words = to_host(jax.random.key_data(keys))
    places = (jnp if is_traced(words) else np).arange(count, dtype=np.uint32)[None]
    high, low = _rounds(words.reshape(-1, 2).T[..., None], 0 * places, places)
    return (high ^ low).reshape(*keys.shape, count)


def _rounds(words: Numbers, a: Numbers, b: Numbers) -> tuple[Numbers, Numbers]:
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(_PARITY)
    a, b = a + keys[0], b + keys[1]
    for group in range(5):
        for turn in _ROTATIONS[group % 2]:
            a = a + b
            b = a ^ (b << turn | b >> (32 - turn))
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return a, b


_threefry = jax.jit(_rounds)
