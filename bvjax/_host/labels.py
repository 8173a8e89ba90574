"""Labels of any type as integer codes."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Hashable
from typing import Any

import numpy as np

from bvjax._host.messages import refuse_rows

_MOST_SEGMENTS = 30
_NUMBER = r"\d+(?:\.(?!\d{3}(?!\d))\d+)?"  # not 1.200, which may be a thousand times as much
_BANDS = (
    rf"[<≤]=?(?P<high>{_NUMBER})(?P<unit>[a-z%]*)",
    rf"[>≥]=?(?P<low>{_NUMBER})(?P<unit>[a-z%]*)",
    rf"(?P<low>{_NUMBER})(?P<unit>[a-z%]*)\+",
    rf"(?P<low>{_NUMBER})(?:[-–]|to)(?P<high>{_NUMBER})(?P<unit>[a-z%]*)",
    rf"[(\[](?P<low>{_NUMBER}),(?P<high>{_NUMBER})[)\]](?P<unit>)",
    rf"(?=(?P<low>{_NUMBER}))(?P<high>{_NUMBER})(?P<unit>)",
)

# A list, an array, or a pandas, polars or Arrow column.
type Labels = Any


def encode_labels(labels: Labels, name: str, rows: int) -> tuple[list[Hashable], np.ndarray]:
    """The distinct labels, sorted, and the position of each row's label among them."""
    if isinstance(labels, str):
        raise ValueError(
            f"`{name}` takes the column itself, as in frame[{labels!r}], not its name."
        )
    array = np.asarray(labels)
    if array.shape != (rows,):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but there are {rows:,} rows. "
            "Pass one label for each row."
        )
    items = array.tolist()
    seen = dict.fromkeys(items)
    if any(map(_is_missing, seen)):
        refuse_rows(list(map(_is_missing, items)), f"`{name}` is missing", "Label every row.")
    distinct = sorted(seen, key=lambda label: (isinstance(label, str), label))
    codes = {label: code for code, label in enumerate(distinct)}
    return distinct, np.fromiter(map(codes.__getitem__, items), int, rows)


def in_declared_order(distinct: list[Hashable], labels: Labels) -> list[Hashable]:
    """That of a pandas categorical or a polars Enum, if `labels` is one; or else that of bands."""
    dtype = getattr(labels, "dtype", None)
    if type(dtype).__name__ not in ("CategoricalDtype", "Enum"):
        return in_band_order(distinct) or distinct
    places = {label: place for place, label in enumerate(getattr(dtype, "categories", ()))}
    return sorted(distinct, key=lambda label: places.get(label, 0))


def in_band_order(labels: list[Hashable]) -> list[Hashable] | None:
    """Labels such as <25, 25-29 and 30+, if all are bands in one unit and none overlap."""
    if all(re.fullmatch(r"[\d. ]+", str(label)) for label in labels):  # maybe dates, as 01.2024
        return None
    ends, units = {}, set()
    for label in labels:
        text = label.replace(" ", "").lower() if isinstance(label, str) else ""
        if not (match := next(filter(None, (re.fullmatch(own, text) for own in _BANDS)), None)):
            return None
        found = match.groupdict()
        ends[label] = float(found.get("low", -np.inf)), float(found.get("high", np.inf))
        units.add(found["unit"])
    order = sorted(labels, key=ends.__getitem__)
    steps = itertools.pairwise(end for label in order for end in ends[label])
    is_clear = len(units) == 1 and len(set(ends.values())) == len(labels)
    return order if is_clear and all(low <= high for low, high in steps) else None


def bands(values: np.ndarray, most: int) -> np.ndarray:
    """Each value's number among bands of about equal size. Equal values stay together."""
    edges = np.nanquantile(values, np.linspace(0, 1, most + 1)[1:-1], method="lower")
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def segments(column: Labels, weight: np.ndarray, most_bands: int) -> tuple[list[str], np.ndarray]:
    """Bands of a number, or the levels of a factor with the lightest merged. And each row's."""
    live, codes = weight > 0, np.zeros(len(weight), int)
    values = np.asarray(column)[live]
    if holds_numbers(column, values):
        few = np.unique(values, return_inverse=True)
        codes[live] = band = few[1] if len(few[0]) <= most_bands else bands(values, most_bands)
        ends = (values[band == own] for own in range(band.max() + 1))
        labels = [" to ".join(dict.fromkeys([f"{v.min():.10g}", f"{v.max():.10g}"])) for v in ends]
        return labels, codes
    found, own = encode_labels(values, "by", len(values))
    places = {level: place for place, level in enumerate(in_declared_order(found, column))}
    levels, own = list(places), np.array([places[level] for level in found])[own]
    labels = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
    kept = np.sort(np.argsort(-np.bincount(own, weight[live]), kind="stable")[:_MOST_SEGMENTS])
    codes[live] = np.where(np.isin(own, kept), np.searchsorted(kept, own), len(kept))
    others = [f"({len(labels) - len(kept):,} others)"] * (len(labels) > len(kept))
    return [*(labels[i] for i in kept), *others], codes


def nests(parent: np.ndarray, child: np.ndarray) -> bool:
    """Whether the rows of each code in `child` share one code in `parent`."""
    parent_of = np.zeros(child.max() + 1, parent.dtype)
    parent_of[child] = parent
    return np.array_equal(parent_of[child], parent)


def folded(label: object) -> str:
    """Equal for labels that differ only in case, spacing or how a number is written."""
    text = "".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    for kind, form in ((int, "d"), (float, ".7g")):  # float32 keeps seven digits
        with contextlib.suppress(ValueError):
            return format(kind(text), form) if "_" not in text else text
    return text


def _is_missing(label: object) -> bool:
    # NaN does not equal itself, and pandas' NA gives NA.
    return label is None or (label == label) is not True


def holds_numbers(column: Labels, values: np.ndarray) -> bool:
    """Given its `values`. Numbered categories do not count."""
    return values.dtype.kind in "iuf" and str(getattr(column, "dtype", "")) != "category"
