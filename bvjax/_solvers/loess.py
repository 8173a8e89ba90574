"""Local polynomial regression in one variable, with tricube weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Float, PyTree

from bvjax._base.arrays import Numbers
from bvjax._base.pytree import Pytree
from bvjax._kernels.backend import batch_size, block_size
from bvjax._kernels.batching import in_any_replicate, vmap_axes
from bvjax._kernels.blocks import map_blocks
from bvjax._kernels.sorting import argsort
from bvjax._kernels.sums import dot, once
from bvjax._kernels.tangents import change_in, moving
from bvjax._solvers import polynomial

_PAIRS_PER_BLOCK = 2**16
_POINTS_PER_TILE = 16

_Rows = tuple[Array, Array, Array]  # x, y and weight
_Queries = tuple[Array, Array]  # points, and the radii of their windows


class Windows(Pytree):
    """Every run of neighbours that holds the same number of rows, by its ends, in order."""

    low: Float[Array, " n"]
    high: Float[Array, " n"]  # infinite where too few rows are left
    stretch: Float[Array, ""]

    @classmethod
    def of(cls, x: Array, copies: Array, span: Array) -> Windows:
        """Runs of a share `span` of the rows, each of which stands for some `copies`."""
        low, size = x[order := argsort(x)], neighbours(copies.sum(), span)

        def by_search() -> Array:
            after = jnp.cumsum(own := copies[order])
            return jnp.searchsorted(after, after - own + size)

        plainly = (jnp.arange(len(x)) + size - 1).astype(jnp.int32)
        last = lax.cond(in_any_replicate(copies != 1), by_search, lambda: plainly)
        return cls(low, jnp.take(low, last, fill_value=jnp.inf), jnp.sqrt(jnp.maximum(span, 1)))

    def radius(self, points: Array) -> Array:
        """The distance to the farthest neighbour, in the run that is best centred on each point."""
        runs = jnp.searchsorted(self.low / 2 + self.high / 2, points)[None] + jnp.array([[-1], [0]])
        low, high = (jnp.take(ends, runs, mode="clip") for ends in (self.low, self.high))
        return jnp.minimum(*jnp.maximum(points[None] - low, high - points[None])) * self.stretch


def neighbours(rows: Numbers, span: Numbers) -> Any:
    """R's rule, with room for the rounding of `span` in float32."""
    slack = 1e-5 + jnp.finfo(span.dtype).eps * rows
    return jnp.minimum(jnp.floor(rows * span + slack), rows).astype(int)


def robustness(residual: Array, copies: Array) -> Array:
    """Bisquare weights, on six times the median absolute residual."""
    size = jnp.abs(residual)
    ordered, after = size[order := argsort(size)], jnp.cumsum(copies[order])
    scale = (
        3 * ordered[jnp.searchsorted(after, jnp.stack([after[-1] + 1, after[-1] + 2]) // 2)].sum()
    )
    u = jnp.where(scale > 0, size / jnp.where(scale > 0, scale, 1), 0)
    return jnp.where(u > 0.999, 0, jnp.where(u <= 0.001, 1, (1 - u**2) ** 2))


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def smooth(degree: int, rows: _Rows, queries: _Queries) -> Array:
    """The local fits to `rows` at the `queries`."""
    solver = custom_vmap(functools.partial(_smooth, degree))

    @solver.def_vmap
    def smooth_batch(size: int, batched: list[Any], *arguments: PyTree) -> tuple[Array, bool]:
        if jax.tree.leaves(batched) == [False, True, False, False, False]:
            on_one_design = functools.partial(_smooth, degree, is_shared=True)
            return jax.vmap(on_one_design, vmap_axes(batched))(*arguments), True

        if batch_size(on_cpu=1) is None:
            # Fits that run at once cannot branch, so all take the accurate method.
            each = jax.vmap(functools.partial(_carefully, degree, size), vmap_axes(batched))
            return each(*arguments), True

        def one(index: Array) -> Array:
            own = jax.tree.map(lambda v, each: v[index] if each else v, list(arguments), batched)
            return _smooth(degree, *own)

        return lax.map(one, jnp.arange(size)), True

    return solver(rows, queries)


@functools.partial(smooth.defjvp, symbolic_zeros=True)
def _smooth_jvp(degree: int, primals: PyTree, changes: PyTree) -> tuple[Array, Array]:
    def change_by(method: Any) -> Array:
        return change_in(lambda arguments: method(*arguments), primals, moving(changes))

    def by_moments(rows: _Rows, queries: _Queries) -> tuple[Array, Array]:
        return _by_moments(degree, rows, True, queries)

    change = lax.cond(
        in_any_replicate(~by_moments(*lax.stop_gradient(primals))[1]),
        lambda: change_by(functools.partial(_carefully, degree, 1)),
        lambda: change_by(lambda *arguments: by_moments(*arguments)[0]),
    )
    return smooth(degree, *primals), change


def _carefully(degree: int, batch: int, rows: _Rows, queries: _Queries) -> Array:
    on_block = jax.checkpoint(functools.partial(_by_recurrence, degree, rows))
    return map_blocks(on_block, queries, block_size(_PAIRS_PER_BLOCK) // (batch * len(rows[0])))


def _smooth(degree: int, rows: _Rows, queries: _Queries, is_shared: bool = False) -> Array:
    """By the quickest of three ways that keeps its digits. `is_shared` is for a batch of `y`."""
    by_moments = functools.partial(_by_moments, degree, rows, is_shared)

    def on_tile(tile: _Queries) -> Array:
        fitted, is_accurate = by_moments(tile)
        return lax.cond(
            is_accurate.all(), lambda: fitted, lambda: _by_recurrence(degree, rows, tile)
        )

    def by_tiles() -> Array:
        order = argsort(queries[0])
        found = map_blocks(on_tile, (queries[0][order], queries[1][order]), _POINTS_PER_TILE)
        return found.at[order].set(found)

    fitted, is_accurate = by_moments(queries)
    return lax.cond(is_accurate.all(), lambda: fitted, by_tiles)


def _by_moments(
    degree: int, rows: _Rows, is_shared: bool, queries: _Queries
) -> tuple[Array, Array]:
    """One product gives the normal equations of all the points, around a centre that they share."""
    (x, y, weight), (points, radius) = rows, queries
    share, centre = weight / weight.sum(), lax.stop_gradient(points.mean())
    level, unit = dot(share, y), lax.stop_gradient(jnp.max(jnp.abs(points - centre) + radius))
    t = jnp.clip((x - centre) * (1 / unit), -1, 1)  # rows beyond are in no window
    powers = [share * t**k for k in range(2 * degree + 1)]
    products = [power * (y - level) for power in powers[: degree + 1]]
    # Apart, the powers are not batched with `y`, and so neither is the verdict on accuracy.
    parts = [powers, products] if is_shared else [powers + products]
    tables = [once(jnp.stack(part)) for part in parts]

    @jax.checkpoint
    def on_block(block: _Queries) -> list[Array]:
        near = _tricube((x[:, None] - block[0][None]) * block[1][None])
        return [once(dot(table, near)).T for table in tables]  # or XLA turns the product round

    most = max(block_size(_PAIRS_PER_BLOCK) // len(x), _POINTS_PER_TILE)
    sums = [own for part in map_blocks(on_block, (points, 1 / radius), most) for own in part.T]
    fitted, is_accurate = _from_moments(
        sums[: len(powers)], sums[len(powers) :], (points - centre) / unit
    )
    return level + fitted, is_accurate


def _from_moments(sums: list[Array], targets: list[Array], at: Array) -> tuple[Array, Array]:
    """Solve normal equations, and say where enough digits survive: a narrow window cancels."""
    size, limit = len(targets), max(1e-6, 2e4 * float(jnp.finfo(at.dtype).eps))
    table = [[*sums[i : i + size], targets[i], at**i] for i in range(size)]
    fitted, is_accurate = jnp.zeros_like(at), jnp.ones_like(at, bool)
    for j in range(size):
        pivot = table[j][j]
        fitted += table[j][-2] * table[j][-1] / pivot
        is_accurate &= pivot > limit * sums[2 * j]
        for i in range(j + 1, size):
            multiple = table[j][i] / pivot
            table[i] = [
                own - multiple * other for own, other in zip(table[i], table[j], strict=True)
            ]
    return fitted, is_accurate


def _by_recurrence(degree: int, rows: _Rows, queries: _Queries) -> Array:
    """Each window in its own orthogonal polynomials, of as high a degree as its points allow."""
    (x, y, weight), (points, radius) = (own[:, None] for own in rows), (v[None] for v in queries)
    gap = x - points
    near = weight * _tricube(gap / jnp.where(radius > 0, radius, 1)) * (jnp.abs(gap) < radius)
    # A window of no width, or with rows only on its edge, takes the nearest rows alike.
    distance = jnp.where(weight > 0, jnp.abs(gap), jnp.inf)
    near = jnp.where(near.any(axis=0), near, weight * (distance == distance.min(0, keepdims=True)))
    fit = polynomial.fit_along_rows(degree, gap, y, near)
    return fit.recurrence.partial_sums(fit.coef, jnp.zeros_like(points[0]))[-1]


def _tricube(u: Array) -> Array:
    return jnp.maximum(1 - jnp.abs(u) * u * u, 0) ** 3
