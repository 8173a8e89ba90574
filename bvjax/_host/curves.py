"""`smooth` and `ordered` terms, in columns under which their penalties are diagonal."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import BSpline

from bvjax._host import columns
from bvjax._host.formulas import CurveCall
from bvjax._host.labels import in_band_order
from bvjax._host.messages import refuse_rows
from bvjax._host.schema import Curve
from bvjax._host.transforms import refuse_too_wide

_DEGREE = 3
_FARTHEST = 1e9  # in ranges of the training values, beyond which float32 could overflow


class Tabulated(NamedTuple):
    """A term's columns at each of its distinct values, and each row's number among those, or −1."""

    table: np.ndarray
    codes: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Smooth:
    """Cubic P-splines, or their tensor product, in the eigenvectors of their penalty."""

    call: CurveCall
    ranges: tuple[tuple[float, float], ...]

    @classmethod
    def learn(cls, call: CurveCall, frame: pd.DataFrame) -> Smooth:
        refuse_too_wide(call.df ** len(call.columns), len(frame), call.term)
        ranges = []
        for name in call.columns:
            values = columns.numbers(columns.complete(frame[name]), "smooth")
            problem = f"Column {name!r} is not finite"
            refuse_rows(np.isinf(values), problem, "Correct those rows.", values, frame.index)
            if values.min() == values.max():
                raise ValueError(f"{name!r} is constant, so {call.term} has no shape. Remove it.")
            ranges.append((values.min(), values.max()))
        return cls(call, tuple(ranges))

    def curve(self, first: int) -> Curve:
        eigenvalues = [_eigenbasis(self.call.df)[0]] * len(self.ranges)
        roughness = functools.reduce(np.add.outer, eigenvalues).ravel()[1:]
        return Curve(self.call.columns, self.call.term, first, tuple(roughness.tolist()))

    @property
    def names(self) -> list[str]:
        return [f"{self.call.term}[{i}]" for i in range(1, self.call.df ** len(self.ranges))]

    @property
    def state(self) -> bytes:
        return np.array(self.ranges).tobytes()

    def tabulate(self, frame: pd.DataFrame) -> Tabulated:
        places = np.array(
            [
                (columns.numbers(frame[name], "smooth") - low) / (high - low)
                for name, (low, high) in zip(self.call.columns, self.ranges, strict=True)
            ]
        )
        places[:, ~(np.abs(places) < _FARTHEST).all(axis=0)] = np.nan
        codes, points = pd.factorize(places[0] + 1j * places[-1], sort=True)
        table = np.ones((len(points), 1))
        for axis in (points.real, points.imag)[: len(places)]:
            basis = _basis(axis, self.call.df)
            table = (table[:, :, None] * basis[:, None]).reshape(len(axis), -1 if len(axis) else 0)
        return Tabulated(table[:, 1:], codes)  # the intercept stands for the constant


@dataclasses.dataclass(frozen=True, eq=False)
class Ordered:
    """A column for the step up to each level but the first."""

    call: CurveCall
    levels: pd.Index
    is_numeric: bool

    @classmethod
    def learn(cls, call: CurveCall, frame: pd.DataFrame) -> Ordered:
        column = columns.complete(frame[call.columns[0]])
        levels = columns.as_factor(column).categories
        if columns.kind_of(column) == "text" and column.dtype != "category":
            if (bands := in_band_order(levels.tolist())) is None:
                raise ValueError(
                    f"{column.name!r} is text, which does not say its order. For {call.term}, "
                    "number its levels, or make it a categorical that lists them in order."
                )
            levels = pd.Index(bands)
        if len(levels) < 2:
            raise ValueError(f"{column.name!r} is constant, so {call.term} has no step. Remove it.")
        refuse_too_wide(len(levels), 1, call.term)
        return cls(call, levels, columns.kind_of(column) == "numbers")

    def curve(self, first: int) -> Curve:
        roughness, levels = (1.0,) * (len(self.levels) - 1), tuple(self.levels.tolist())
        return Curve(self.call.columns, self.call.term, first, roughness, levels)

    @property
    def names(self) -> list[str]:
        return [f"{self.call.term}[step to {level}]" for level in self.levels[1:]]

    @property
    def state(self) -> bytes:
        return hashlib.sha256(repr(self.levels.tolist()).encode()).digest()

    def tabulate(self, frame: pd.DataFrame) -> Tabulated:
        column, steps = frame[self.call.columns[0]], np.tri(len(self.levels), k=-1)[:, :-1]
        if not self.is_numeric:
            return Tabulated(steps, columns.codes_among(self.levels, columns.as_factor(column)))
        values = columns.numbers(pd.Series(np.asarray(column), name=column.name), "ordered")
        order = np.argsort(levels := self.levels.to_numpy(float))
        nearest = order[np.searchsorted(levels[order[:-1]] / 2 + levels[order[1:]] / 2, values)]
        return Tabulated(steps, np.where(np.isfinite(values), nearest, -1))


def learn(call: CurveCall, frame: pd.DataFrame) -> Smooth | Ordered:
    return (Smooth if call.df else Ordered).learn(call, frame)


def checked(term: Smooth | Ordered, frame: pd.DataFrame) -> Tabulated:
    """`tabulate`, for a frame all of whose rows must be known."""
    for name in term.call.columns:
        columns.refuse_missing(frame[name])
    found = term.tabulate(frame)
    problem = f"{term.call.term} has a new level, or a number far out of range,"
    remedy = "Map it to a known value, or refit with it."
    refuse_rows(found.codes < 0, problem, remedy, frame[term.call.columns[0]], frame.index)
    return found


def _basis(place: np.ndarray, df: int) -> np.ndarray:
    """At places that run from 0 to 1 in training. Beyond those, each goes on as a straight line."""
    knots = np.arange(-_DEGREE, df + 1) / (df - _DEGREE)
    spline, inside = BSpline(knots, _eigenbasis(df)[1], _DEGREE), place.clip(0, 1)
    return spline(inside) + (place - inside)[:, None] * spline(inside, nu=1)


@functools.cache
def _eigenbasis(df: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the squared second differences, smoothest first: a constant, a line, and then waves."""
    _, values, waves = np.linalg.svd(np.diff(np.eye(df), 2, axis=0), full_matrices=False)
    free = np.array([np.ones(df), np.arange(df) - (df - 1) / 2])
    vectors = np.vstack([free / np.linalg.norm(free, axis=1, keepdims=True), waves[::-1]])
    return np.r_[0, 0, values[::-1] ** 2], vectors.T * np.sign(vectors[:, -1])
