"""What a formula made of a frame."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bvjax._host.frame_type import Frame
from bvjax._host.messages import listing


@dataclasses.dataclass(frozen=True)
class CredTerm:
    """A factor marked for credibility. A crossed one has a tuple for each level."""

    columns: tuple[str, ...]
    levels: tuple[Hashable, ...] = dataclasses.field(hash=False, repr=False)

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def term(self) -> str:
        return f"cred({', '.join(self.columns)})"

    def __len__(self) -> int:
        return len(self.levels)


@dataclasses.dataclass(frozen=True)
class Curve:
    """A `smooth` or `ordered` term. The penalty on each of its columns is k × its `roughness`."""

    columns: tuple[str, ...]
    term: str
    first: int  # the place of its first column
    roughness: tuple[float, ...] = dataclasses.field(repr=False)
    levels: tuple[Hashable, ...] = dataclasses.field(default=(), hash=False, repr=False)

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def __len__(self) -> int:
        return len(self.roughness)


@dataclasses.dataclass(frozen=True, eq=False)
class CodeTable:
    """A term's columns at each value of its code."""

    rows: np.ndarray

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self.rows.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodeTable) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)


class Stored(NamedTuple):
    """The columns that are in no run, shifted; and the codes of the runs and `cred` factors."""

    shifted: np.ndarray
    codes: np.ndarray
    runs: tuple[range, ...]
    tables: tuple[CodeTable | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """The columns of a design, and how to make the same ones from another frame."""

    names: tuple[str, ...]
    terms: tuple[str, ...]  # the term that each column belongs to
    origin: np.ndarray  # subtracted from the columns before they are narrowed
    span: np.ndarray  # about how widely each varies
    factors: tuple[CredTerm, ...]
    encode: Callable[[Frame, np.dtype], Stored]
    curves: tuple[Curve, ...] = ()  # whose columns come last
    runs: tuple[range, ...] = ()  # columns that are stored as one code
    tables: tuple[CodeTable | None, ...] = ()  # of each run, unless it is of exclusive dummies
    # Those of each plain factor.
    levels: dict[str, tuple[Hashable, ...]] = dataclasses.field(default_factory=dict)
    # For each term, those without which it would lack columns. "1" is the intercept.
    coded_against: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # The frame's columns that each term reads.
    reads: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    is_rowwise: bool = True  # whether every term can be made from a new frame
    nesting: frozenset[tuple[str, str]] = frozenset()  # (parent, child) among the `factors`
    state: bytes = b""  # a digest of the levels, and of what expressions learned from the frame
    types: tuple[Any, ...] = ()  # of the frame's columns

    @property
    def bases(self) -> dict[str, str]:
        """The base level of each term that is a plain factor in treatment coding."""
        names, bases = set(self.names), {}
        for term, levels in self.levels.items():
            absent = [level for level in levels if f"{term}[T.{level}]" not in names]
            if len(absent) == 1 and term in self.terms:
                bases[term] = f"{term}[{absent[0]}]"
        return bases

    @property
    def with_strength(self) -> tuple[CredTerm | Curve, ...]:
        """The terms that take a k."""
        return *self.curves, *self.factors

    @property
    def loose(self) -> np.ndarray:
        """The columns that are in no run."""
        return loose_columns(len(self.names), self.runs)

    def require_same_coding(self, other: Schema, name: str) -> None:
        if (self.names, self.state, self.factors) != (other.names, other.state, other.factors):
            odd = sorted(set(self.names) ^ set(other.names))
            difference = f"columns {listing(odd, 5)}" if odd else "levels or transforms"
            raise ValueError(
                f"`{name}` is not coded as the training data is: they differ in {difference}. "
                "Make one Data from all the rows and split it, or predict from the frame itself."
            )

    def contents(self) -> tuple[Any, ...]:
        coding = self.names, self.terms, self.state, self.factors, self.runs, self.tables
        return *coding, self.nesting, tuple(map(_described, self.types)), self.origin.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.contents() == other.contents()

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        terms = [*dict.fromkeys(self.terms), *(factor.term for factor in self.factors)]
        return f"Schema({listing(terms)})"


def _described(dtype: Any) -> tuple[Any, ...]:
    return repr(dtype), *getattr(dtype, "categories", ())


def loose_columns(count: int, runs: Sequence[range]) -> np.ndarray:
    return np.setdiff1d(np.arange(count), [column for run in runs for column in run])
