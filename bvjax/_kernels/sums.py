"""Products at full precision, sums, and what keeps XLA from fusing them badly."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from bvjax._base.arrays import without_gradient
from bvjax._base.namespace import is_numpy, xp
from bvjax._kernels.backend import is_cpu

_RUN = 16
_FEW = 8
_FEW_ENTRIES = 2**13


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b`, without the TF32 or bfloat16 that accelerators otherwise use for float32."""
    return jnp.matmul(a, b, precision="highest")


def matvec(matrices: Array, vectors: Array) -> Array:
    """`dot` along the last axes, for stacks of each."""
    if is_numpy((matrices, vectors)):
        return np.matvec(matrices, vectors)  # type: ignore[return-value]
    return dot(matrices, vectors[..., None])[..., 0]


def small_matvec(matrix: Array, vector: Array) -> Array:
    """`dot`. Under a `vmap` of both, XLA's CPU would multiply one entry at a time."""
    return jnp.sum(matrix * stored(vector)[None], axis=1) if is_cpu() else dot(matrix, vector)


def weighted_rows(weight: Array, matrix: Array) -> Array:
    """`dot`. Under a `vmap` of a small `matrix`, XLA's CPU would first transpose the batch."""
    is_small = is_cpu() and matrix.size <= _FEW_ENTRIES
    return stored(weight[:, None] * matrix).sum(axis=0) if is_small else dot(weight, matrix)


def inner(a: Array, b: Array) -> Array:
    """`dot(a, b.T)`, the layout in which XLA's CPU products are fastest."""
    return jnp.inner(a, b, precision="highest")


def thin_product(a: Array, b: Array) -> Array:
    """`dot` of two matrices. If `b` has few rows, it fuses with what follows."""
    return sum_of_few(a.T[:, :, None] * b[:, None]) if len(b) <= _FEW else dot(a, b)


def total(values: Array) -> Array:
    """The sum along the first axis. XLA's CPU is much faster at it as a product."""
    if not is_cpu():
        return values.sum(axis=0)
    return jnp.tensordot(jnp.ones(len(values), values.dtype), values, 1, precision="highest")


def weighted_mean(values: Array, share: Array) -> Array:
    """Along the first axis. A second pass mends what the first loses on values far from 0."""
    rough = lax.stop_gradient(total(share * values))
    # Without `once`, XLA's CPU adds each small term to the large one, which rounds it away.
    return rough + once(total(share * (values - rough[None])))


def norm(values: Array) -> Array:
    """The length along the last axis, of values whose squares may overflow or underflow."""
    size = without_gradient(xp.abs(values).max(axis=-1, initial=0))
    return size * xp.sqrt(xp.sum((values / xp.where(size > 0, size, 1)[..., None]) ** 2, axis=-1))


def in_any_row(flags: Array) -> Array:
    """`any` of a long vector. Of booleans that takes XLA's CPU four kernels, and of floats one."""
    return jnp.max(flags.astype(jnp.float32), initial=0) > 0


def first_place(flags: Array) -> Array:
    """`argmax` along the last axis. XLA's CPU vectorizes only a plain maximum."""
    if not is_cpu() or (length := flags.shape[-1]) > 2**24:
        return flags.argmax(axis=-1).astype(jnp.int32)
    countdown = lax.broadcast(jnp.arange(length, 0, -1, jnp.float32), flags.shape[:-1])
    return (length - jnp.where(flags, countdown, 0).max(axis=-1)).astype(jnp.int32) % length


def sum_of_few(values: Array) -> Array:
    """The sum along a short first axis, which fuses with what makes the values."""
    if len(values) > 2 * _FEW:
        return values.sum(axis=0, dtype=values.dtype)
    return functools.reduce(xp.add, values)


def greatest(values: Array) -> Array:
    """The maximum along the first axis, at which XLA's CPU is slow if that axis is short."""
    if not is_cpu() or len(values) > 4 * _FEW:
        return values.max(axis=0)
    return functools.reduce(jnp.maximum, once(values))


@jax.jit
def once(values: Array) -> Array:
    """`values`, computed once.

    XLA's CPU repeats even a sine in each consumer, but never a division. So this divides by a 1
    that XLA cannot see and LLVM removes. An optimization barrier would also store values that have
    only one consumer, which slows the samplers by a half.
    """
    if not is_cpu():
        return values
    bits = lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
    return lax.div(values, ((bits | 1) & 1).astype(values.dtype))


def stored[T](values: T) -> T:
    """`values`, in a kernel of their own. On a CPU, much is slow when fused with a look-up."""
    return lax.optimization_barrier(values) if is_cpu() else values


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`. XLA's CPU vectorizes only the last axis, so a short one is flattened."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
    if not is_cpu() or not 1 < shape[-1] <= _FEW:
        return function(*arrays)
    whole = stored([jnp.broadcast_to(own, shape) for own in arrays])
    return stored(function(*stored([own.ravel() for own in whole]))).reshape(shape)


def sum_by_remainder(
    values: Array, first: Array | int, modulus: int, *, is_cheap: bool = False
) -> Array:
    """Sum the entries along the first axis whose numbers, from `first`, leave each remainder.

    `first` is a multiple of their count. `is_cheap` says that they take little work to make.
    """
    size = len(values)
    if not is_cpu():
        padded = jnp.pad(values, [(0, -size % modulus)] + [(0, 0)] * (values.ndim - 1))
        sums = padded.reshape(-1, modulus, *values.shape[1:]).sum(axis=0)
        return jnp.roll(sums, first % modulus, axis=0) if size % modulus else sums
    if size % modulus == 0 and size <= (32 if is_cheap else 2) * modulus:
        return functools.reduce(jnp.add, jnp.split(values, size // modulus))  # these fuse
    members = (first + jnp.arange(size)[None]) % modulus == jnp.arange(modulus)[:, None]
    return jnp.tensordot(members.astype(values.dtype), values, 1, precision="highest")


def running_sum(values: Array) -> Array:
    """`cumsum` along the last axis. XLA's CPU is several times faster at it by products."""
    if not is_cpu():
        return jnp.cumsum(values, axis=-1)
    length, triangle = values.shape[-1], jnp.triu(jnp.ones((_RUN, _RUN), values.dtype))
    if length <= _RUN:
        return dot(values, triangle[:length, :length])
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -length % _RUN)])
    within = dot(padded.reshape(-1, _RUN), triangle).reshape(*values.shape[:-1], -1, _RUN)
    before = running_sum(within[..., -1]) - within[..., -1]
    return (within + before[..., None]).reshape(padded.shape)[..., :length]


def running_count(flags: Array) -> Array:
    """How many hold, up to each entry of the last axis."""
    return running_sum(flags.astype(jnp.float32)).astype(jnp.int32)
