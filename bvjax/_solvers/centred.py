"""A least-squares problem by its rows, for when they are fewer than its columns."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from bvjax._base.pytree import Pytree
from bvjax._kernels.sums import dot, inner, weighted_mean


class CentredRows(Pytree):
    """The rows and their outcomes, less any means, times the roots of their weights."""

    rows: Float[Array, "n p"]
    target: Float[Array, " n"]
    root: Float[Array, " n"]
    constant: Float[Array, " n"]  # the intercept's column at length 1, or 0
    mean: Float[Array, " p"]  # of the columns
    level: Float[Array, ""]  # the mean of the outcomes

    @classmethod
    def of(cls, z: Float[Array, "p+1 n"], target: Array, weight: Array) -> CentredRows:
        """`z` begins with the intercept's column, which is 0 where there is none."""
        whole = jnp.where(weight.any(), weight.sum(), 1)
        share = z[0] * weight / whole
        root = jnp.where(weight > 0, jnp.sqrt(jnp.where(weight > 0, weight, 1)), 0)
        mean, level = dot(z[1:], share), weighted_mean(target, share)
        rows, constant = (z[1:].T - mean[None]) * root[:, None], z[0] * root * lax.rsqrt(whole)
        return cls(rows, (target - level) * root, root, constant, mean, level)

    def gram(self, fill: Array) -> Float[Array, "n n"]:
        """Of the rows. Centring leaves one direction flat, as does each row of weight 0.

        None of those holds any target, so they get a curvature of `fill`.
        """
        flat = jnp.outer(self.constant, self.constant) + jnp.diag(self.root == 0)
        return inner(self.rows, self.rows) + fill * flat
