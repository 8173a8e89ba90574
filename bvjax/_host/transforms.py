"""The functions that a formula may call: formulaic's, with those mended that could mislead."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS, basis_spline, hashed, poly
from formulaic.transforms.cubic_spline import cubic_spline

MOST_COLUMNS = 5_000
MOST_CELLS = 2_000_000_000


class Marked(NamedTuple):
    """What `C()` gives: values to code as a factor, and how."""

    values: Any
    contrasts: Any = None
    levels: Iterable[Any] | None = None
    spans_intercept: bool = True


def refuse_too_wide(width: int, rows: int, what: str) -> None:
    if width > MOST_COLUMNS or width * rows > MOST_CELLS:
        raise ValueError(
            f"{what} makes about {width:,} columns of {rows:,} rows. The limits are "
            f"{MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells. Mark a factor of many levels "
            "with cred(), group its levels, or ask for fewer columns."
        )


def _hashed(
    data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False
) -> Marked:
    return Marked(np.asarray(hashed(data, levels)), contrasts, range(levels), spans_intercept)


def _spline(x: Any, *arguments: Any, **options: Any) -> Any:
    """`bs`, with NaN beyond its bounds, so that one such row is named and spoils no other."""
    given = inspect.signature(basis_spline).bind(x, *arguments, **options).arguments
    if given.get("extrapolation", "raise") not in ("raise", "na"):
        return basis_spline(x, *arguments, **options)
    given |= {"extrapolation": "na", "_state": (state := given.get("_state", {}))}
    found = basis_spline(given.pop("x"), **given)
    is_outside = np.asarray((x < state["lower_bound"]) | (x > state["upper_bound"]))
    found.update({name: np.where(is_outside, np.nan, own) for name, own in found.items()})
    return found


def _limited(function: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """A basis that refuses to be too wide before it is built."""

    @functools.wraps(like, assigned=(), updated=())
    def limited(x: Any, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(like).bind(x, *arguments, **options).arguments
        sizes = given.get("df") or 0, given.get("degree", 0), np.size(given.get("knots", ()))
        refuse_too_wide(max(sizes), len(x), "A spline or polynomial")
        return function(x, *arguments, **options)

    return limited


SCOPE = TRANSFORMS | {
    "C": Marked,
    "hashed": _hashed,
    "exp10": lambda x: np.power(10.0, x),  # formulaic's gives x¹⁰
    "bs": _limited(_spline, basis_spline),
    "poly": _limited(poly, poly),
    **{name: _limited(TRANSFORMS[name], cubic_spline) for name in ("cc", "cr", "cs")},
}
# Those that learn from the training rows, into a dict that is passed as `_state`.
STATEFUL = {name for name, own in TRANSFORMS.items() if hasattr(own, "__is_stateful_transform__")}
