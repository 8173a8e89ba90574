"""Which rows a rank-deficient design can predict.

A row is estimable if it is orthogonal to the null space of the training rows. Otherwise its
prediction would depend on the order of the columns, or on which level is the base. One generic
vector of that space tests all its directions at once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from bvjax._kernels.sums import dot
from bvjax._solvers.hessian import Hessian, Inverse


def generic_vector(like: Array) -> Array:
    """Fixed numbers from 1 to 2, among which no simple relation holds."""
    return jnp.asarray(np.random.default_rng(0).uniform(1, 2, len(like)), like.dtype)


def null_vector(
    hessian: Hessian, matrix: Float[Array, "k k"], inverse: Inverse, aliased: Bool[Array, " k"]
) -> Float[Array, " k"]:
    """A mix of the `aliased` columns, less its regression on the others."""
    mean_square = inverse.diagonal[: len(matrix)] / hessian.weight.sum()
    mix = (
        aliased * generic_vector(mean_square) / jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))
    )
    whitening = inverse.whitening[: len(matrix)]
    return mix - dot(whitening, dot(dot(matrix, mix), whitening))


def in_tolerances(null: Float[Array, " k"], on_training_rows: Array) -> Float[Array, " k"]:
    """Scaled so that its product with a row exceeds 1 only if rounding cannot explain that."""
    floor = jnp.finfo(null.dtype).eps ** (1 / 3)
    return null / jnp.maximum(8 * jnp.abs(on_training_rows).max(), floor)
