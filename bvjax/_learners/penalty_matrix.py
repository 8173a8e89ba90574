"""A penalty ½ βᵀSβ, in coordinates where it is diagonal, as the solvers want it."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from bvjax._base.arrays import (
    REAL,
    Numbers,
    as_setting,
    finite_or_zero,
    float_type,
    is_traced,
)
from bvjax._base.pytree import Pytree
from bvjax._kernels import linalg
from bvjax._kernels.sums import dot, stored
from bvjax._kernels.tangents import only_change
from bvjax._solvers.factor import factorize
from bvjax._solvers.inputs import Inputs
from bvjax._solvers.problem import Penalty
from bvjax._solvers.scaling import Scaling

_ROUNDING_ULPS = 8  # of the largest eigenvalue


class Rotation(Pytree):
    """β = matrix·γ. The directions that are not penalized are orthonormal."""

    matrix: Float[Array, "p p"]  # whose row is 0 for an aliased column

    def columns_without(self, directions: Array) -> Array:
        """The columns that are nonzero only in these directions."""
        return ~((self.matrix != 0) & ~directions[..., None, :]).any(axis=-1)


def as_penalty_matrix(value: Numbers) -> Array:
    matrix = as_setting(value, "penalty", REAL)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"`penalty` has shape {matrix.shape}. A matrix must be square.")
    if not is_traced(matrix) and matrix.size:
        scaled = _balanced(np.asarray(matrix, float), np)[0]
        asymmetry, least = np.abs(scaled - scaled.T).max(), np.linalg.eigvalsh(scaled)[0]
        if asymmetry > (tolerance := _tolerance(scaled)):
            raise ValueError("`penalty` is not symmetric. If it is a root D, pass D.T @ D.")
        if least < -tolerance:
            raise ValueError(
                "`penalty` is not positive semi-definite, so it would reward some coefficients. "
                "Build it as D.T @ D."
            )
    return matrix


def diagonalize(
    matrix: Array, multiple: Array | float, x: Inputs, weight: Array, intercept: bool
) -> tuple[Rotation, Penalty]:
    """For a `multiple` of the `matrix`. The penalty is NaN if that is not a valid one."""
    if len(matrix) != x.width:
        raise ValueError(
            f"`penalty` has shape {matrix.shape}, but there are {x.width} columns besides the "
            "intercept. Pass a row and a column for each."
        )
    fixed, x, weight = lax.stop_gradient((matrix, x, weight))
    dropped = _aliased(symmetric := finite_or_zero(fixed + fixed.T) / 2, x, weight, intercept)
    scaled, unit = _balanced(jnp.where(dropped[None] | dropped[:, None], 0, symmetric), jnp)
    # Distinct eigenvalues keep the columns without a penalty apart, and in their order.
    marks = (linalg.diagonal(scaled) == 0) * jnp.arange(-len(scaled) - 1, -1)
    vectors, values = linalg.eigh(stored(scaled + jnp.diag(marks)))
    vectors = vectors * jnp.where(dropped, 0, 1 / unit)[:, None]
    is_free = values <= _ROUNDING_ULPS * jnp.finfo(values.dtype).eps * values.max()
    free = vectors * is_free[None]
    free = dot(free, factorize(dot(free.T, free), is_free).whitening)
    vectors = jnp.where(is_free[None], free, vectors - dot(free, dot(free.T, vectors)))

    l2 = jnp.where(vectors.any(axis=0), multiple * jnp.where(is_free, 0, values), 1)
    change = dot(vectors.T, dot(only_change(matrix + matrix.T) / 2, vectors))
    l2 = jnp.where(_is_valid(fixed), l2, jnp.nan)
    return Rotation(vectors), Penalty(l2, jnp.zeros_like(l2), coupling=multiple * change)


def _aliased(matrix: Array, x: Inputs, weight: Array, intercept: bool) -> Array:
    """Penalized columns that neither the data nor the penalty places, as a spline's last.

    Eigenvectors are too inexact to show that later: what is left of them would be fitted freely.
    """
    scaling = Scaling.of(x, weight, intercept)
    weight = jnp.maximum(finite_or_zero(weight), 0)
    gram = scaling.columns(x).cross_products(weight, weight).matrix
    matrix = matrix / jnp.outer(scaling.spread, scaling.spread)
    # Each block of the penalty gets the size of its columns, so that neither drowns the other.
    sizes = linalg.diagonal(matrix)
    gain = jnp.sqrt(jnp.where(sizes > 0, linalg.diagonal(gram)[1:] / sizes, 0))
    gain = jnp.where(is_linked := _linked(matrix != 0), gain[None], 0).sum(1) / is_linked.sum(1)
    gain = jnp.where(gain > 0, gain, 1)
    whole = gram + jnp.pad(matrix * jnp.outer(gain, gain), ((1, 0), (1, 0)))
    return ~factorize(whole).clear[1:] & (sizes > 0)


def _linked(is_entry: Array) -> Array:
    """Which columns lie in one block."""

    def squared(_: Array, links: Array) -> Array:
        return jnp.minimum(dot(links, links), 1)

    links = jnp.maximum(is_entry, jnp.eye(len(is_entry)))
    return lax.fori_loop(0, len(links).bit_length(), squared, links) > 0


def _is_valid(matrix: Array) -> Array:
    scaled = _balanced(matrix, jnp)[0]
    tolerance = _tolerance(scaled)
    is_definite = jnp.isfinite(linalg.whitening(scaled + tolerance * jnp.eye(len(scaled)))).all()
    return is_definite & (jnp.abs(scaled - scaled.T) <= tolerance).all()


def _balanced(matrix: Numbers, xp: Numbers) -> tuple[Array, Array]:
    """With a diagonal near 1, and its columns' units: powers of 2, which scale without rounding."""
    sizes = xp.abs(xp.diagonal(matrix))
    unit = xp.ldexp(1.0, xp.frexp(xp.where(sizes > 0, sizes, sizes.max()))[1] // 2)
    return matrix / xp.outer(unit, unit), unit


def _tolerance(scaled: Numbers) -> float:
    return 32 * len(scaled) * float(np.finfo(float_type()).eps)


def is_matrix(penalty: Numbers) -> bool:
    return not isinstance(penalty, Mapping) and np.ndim(penalty) == 2
