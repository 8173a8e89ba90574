"""Linear algebra that is safe to batch: on a CPU, overlapping LAPACK batches can deadlock."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from bvjax._kernels.backend import is_cpu
from bvjax._kernels.batching import in_turn_on_cpu


def diagonal(matrix: Array) -> Array:
    """For a square or wide matrix. `jnp.diagonal` is a gather, which takes three kernels."""
    return lax.slice(matrix.ravel(), [0], [matrix.size], [matrix.shape[1] + 1])


def whitening(matrix: Array) -> Array:
    """The transposed inverse of a Cholesky factor; NaN unless the matrix is positive definite."""

    def invert(matrix: Array) -> Array:
        root, identity = lax.linalg.cholesky(matrix, symmetrize_input=False), jnp.eye(len(matrix))
        return lax.linalg.triangular_solve(root, identity, left_side=True, lower=True).T

    return in_turn_on_cpu(invert)(matrix)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvectors and eigenvalues of a symmetric matrix."""
    return in_turn_on_cpu(functools.partial(lax.linalg.eigh, symmetrize_input=False))(matrix)


def svd(matrix: Array, is_even: Array) -> tuple[Array, Array, Array]:
    """U, the singular values and Vᵀ. `is_even` says that the columns are of like size."""

    def by(algorithm: lax.linalg.SvdAlgorithm | None, matrix: Array) -> tuple[Array, Array, Array]:
        u, values, vt = lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm)
        return u, values, vt

    def on_cpu(matrix: Array, is_even: Array) -> tuple[Array, Array, Array]:
        # The faster method loses small values beside large ones.
        methods = (functools.partial(by, own) for own in (None, lax.linalg.SvdAlgorithm.QR))
        return lax.cond(is_even, *methods, matrix)

    return in_turn_on_cpu(on_cpu)(matrix, is_even) if is_cpu() else by(None, matrix)
