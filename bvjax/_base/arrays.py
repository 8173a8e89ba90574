"""Turning what users pass into arrays, and checking it where it is concrete."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.namespace import xp
from bvjax._host.messages import refuse_rows

# An array of any library, a list, or a pandas or polars column.
Numbers = Any


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range of finite numbers."""

    low: float = -math.inf
    high: float = math.inf
    closed: bool = False

    def holds(self, values: Numbers) -> Any:
        above = values >= self.low if self.closed else values > self.low
        closed_above = self.closed and self.high < math.inf
        return above & (values <= self.high if closed_above else values < self.high)

    def holds_without_overflow(self, values: Array) -> Array:
        """`holds`, and so far from overflow that a weight of 0 is sure to cancel their deviance."""
        largest = float(jnp.finfo(values.dtype).max) ** 0.25
        is_clear_of_zero = values > 1 / largest if self.low == 0 and not self.closed else True
        return self.holds(values) & (abs(values) < largest) & is_clear_of_zero

    def covers(self, other: Interval) -> bool:
        ends_fit = self.closed or not other.closed or self.low < other.low
        return self.low <= other.low and other.high <= self.high and ends_fit

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"{'' if self.closed else 'strictly '}between {self.low:g} and {self.high:g}"
        if self.low > -math.inf:
            return f"finite and {'at least' if self.closed else 'above'} {self.low:g}"
        return "finite"


REAL = Interval()
POSITIVE = Interval(0.0)
NON_NEGATIVE = Interval(0.0, closed=True)
PROBABILITY = Interval(0.0, 1.0)
PROPORTION = Interval(0.0, 1.0, closed=True)

# A typical value that lies inside every range above, to stand in where a value is masked out.
SAFE = 0.5


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def without_gradient[T](tree: T) -> T:
    """`lax.stop_gradient`, which leaves concrete values on the host."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def float_type() -> np.dtype:
    """The working precision, which follows JAX's x64 setting."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def finite_or_zero(values: Array) -> Array:
    return xp.where(xp.isfinite(values), values, 0)


def aligned(*arrays: Any) -> list[Array]:
    """With leading axes of length 1 added to make their ranks equal, as strict promotion asks."""
    rank = max(own.ndim for own in arrays)
    return [own if own.ndim == rank else own[(None,) * (rank - own.ndim)] for own in arrays]


def to_device(values: Numbers) -> Any:
    """Concrete JAX arrays, even under `jit`. They may share memory with the NumPy ones given.

    Unlike `jnp.asarray`, this compiles no program for each new shape.
    """
    if is_traced(values):
        return values
    with jax.core.eval_context():
        return jax.device_put(values)


def to_host[T](tree: T) -> T:
    """With NumPy's arrays for leaves, unless any is traced. Keys stay as they are."""

    def convert(leaf: Any) -> Any:
        is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return leaf if is_key else np.asarray(leaf)

    return tree if is_traced(tree) else jax.tree.map(convert, tree)


def as_floats(values: Numbers, name: str) -> Array:
    """Convert to the working precision. Integers convert on the host: they may overflow int32."""
    if isinstance(values, jax.Array) and values.dtype == float_type() and not values.weak_type:
        return values
    if is_traced(values):
        return jnp.asarray(values, float_type())
    with np.errstate(over="ignore"):
        return to_device(_host_floats(values, name).astype(float_type()))


def as_resolved(values: Numbers, name: str, *, by_column: bool = False) -> Array:
    """`as_floats`, refusing values whose spread down the rows is lost in narrowing."""
    if float_type() == np.float64 or is_traced(values) or isinstance(values, jax.Array):
        return as_floats(values, name)
    narrow = as_floats(wide := _host_floats(values, name), name)
    _refuse_unresolved(np.atleast_1d(wide), np.atleast_1d(narrow), name, by_column)
    return narrow


def as_points(values: Numbers, name: str) -> Array:
    points = as_resolved(values, name, by_column=True)
    if points.ndim == 0:
        raise ValueError(f"`{name}` is a single number. Pass an array with one entry for each row.")
    return points


def as_column(values: Numbers, name: str, rows: int) -> Array:
    """One float for each row; a scalar serves them all."""
    column = as_floats(np.full(rows, values) if isinstance(values, int | float) else values, name)
    if column.shape not in [(), (rows,)]:
        raise ValueError(
            f"`{name}` has shape {column.shape}, but there are {rows:,} rows. "
            f"Pass one value for each row, in shape ({rows},)."
        )
    with jax.ensure_compile_time_eval():
        return jnp.broadcast_to(column, (rows,)) if column.ndim == 0 else column


def as_outcomes(values: Numbers, name: str, rows: int | None = None) -> Array:
    """`as_column`, or a row of floats for each row."""
    if rows is None or (
        np.ndim(values) == 2 and np.shape(values)[0] == rows and np.shape(values)[1] > 1
    ):
        return as_floats(values, name)
    return as_column(values, name, rows)


def is_integer(values: Numbers) -> bool:
    """Whether it is an array of integers that the working precision holds exactly."""
    if not hasattr(values, "dtype") or not isinstance(values.dtype, np.dtype):
        values = np.asarray(values) if not is_traced(values) else np.zeros(0)
    if values.dtype.kind not in "iu":
        return False
    most = 2 ** (np.finfo(float_type()).nmant + 1)
    return is_traced(values) or bool(np.abs(np.asarray(values)).max(initial=0) <= most)


def as_setting(value: Numbers, name: str, allowed: Interval) -> Array:
    """A continuous setting: always a float leaf, so that a new value compiles nothing."""
    setting = as_floats(value, name)
    require(setting, name, allowed)
    return setting


def as_scalar(value: Numbers, name: str, allowed: Interval) -> Array:
    if (setting := as_setting(value, name, allowed)).ndim:
        raise ValueError(f"`{name}` must be one number, not an array of shape {setting.shape}.")
    return setting


def as_count(value: object, name: str, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or is_traced(value) or not hasattr(value, "__index__"):
        raise ValueError(f"`{name}` must be a Python integer, not {value!r}.")
    if (count := operator.index(value)) < least:
        raise ValueError(f"`{name}` must be at least {least}, not {count}.")
    if count > most:
        raise ValueError(f"`{name}` can be at most {most:,}, not {count:,}.")
    return count


def numbers_of(value: Numbers) -> Numbers:
    """The integers of a random key; anything else as it is."""
    is_key = isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if is_key else value


def as_key(key: Any) -> Array:
    """A typed Threefry key, from a typed or a raw key of any kind.

    Under `vmap`, the draws of an `rbg` key would depend on its neighbours, and so on the chunks.
    """
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        if str(dtype) == "key<fry>":
            return key
        key = jax.random.key_data(key)
    elif dtype != np.uint32 or shape not in [(2,), (4,)]:
        raise ValueError(
            f"`key` must be one JAX random key, such as jax.random.key(0), not {key!r}."
        )
    first = jax.random.wrap_key_data(jnp.resize(key, (2,)), impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, key[2:], first)


def require(
    values: Numbers,
    name: str,
    allowed: Interval,
    *,
    weight: Numbers = None,
    why: str = "",
    fix: str = "",
) -> None:
    """Raise unless concrete `values` lie in `allowed`, in every row whose `weight` is not 0."""
    if is_traced((values, weight)):
        return
    values = np.asarray(values)
    if values.size == 0 or (values.ndim > 1 and allowed == REAL and _is_finite(values)):
        return
    if allowed.holds(values.min()) and allowed.holds(values.max()):
        return
    rule = f"`{name}` must be {allowed}{why}"
    if values.ndim == 0:
        raise ValueError(f"{rule}, not {values.item():g}. {fix}".strip())
    table = values.reshape(len(values), -1)
    outside = ~allowed.holds(table)
    bad = outside.any(axis=1) & (True if weight is None else np.asarray(weight) != 0)
    shown = table[np.arange(len(table)), outside.argmax(axis=1)]
    refuse_rows(bad, f"{rule}, but is not", fix or "Correct or remove those rows.", shown)


def _is_finite(matrix: np.ndarray) -> bool:
    """A quick look at a whole design. Huge values can fail it too."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.einsum("i->", matrix.ravel(order="K"))))


def _host_floats(values: Numbers, name: str) -> np.ndarray:
    try:
        is_masked = np.ma.isMaskedArray(values)
        array = values.astype(float).filled(np.nan) if is_masked else np.asarray(values)
        if array.dtype.kind not in "biufOV":
            raise TypeError(f"its type is {array.dtype}")
        return array if array.dtype.kind == "f" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be an array of numbers, and this {type(values).__name__} is not "
            f"({error}). Convert it. Text and categories need a formula: see Data.from_frame."
        ) from None


def _refuse_unresolved(wide: np.ndarray, narrow: np.ndarray, name: str, by_column: bool) -> None:
    if wide.dtype == narrow.dtype or wide.size == 0:
        return
    with np.errstate(invalid="ignore"):
        spread = np.fmax.reduce(wide) - np.fmin.reduce(wide)
        limit = 1e-4 * spread if by_column else 3e-3 * np.fmax.reduce(spread, axis=None)
        # A spread that is itself float64 rounding is no loss.
        varies = spread > 1e-13 * np.abs(wide[0])
        lost = ((np.fmax.reduce(np.abs(wide - narrow)) > limit) | (limit < 1e-36)) & varies
    if lost.any():
        column = f"Column {np.flatnonzero(lost)[0]} of " if wide.ndim > 1 else ""
        raise ValueError(
            f"{column}`{name}` varies too little around its size for float32 to resolve. Subtract "
            "a typical value from it, change its units, or turn on jax_enable_x64."
        )
