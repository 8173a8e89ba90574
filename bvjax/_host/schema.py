"""What a formula made of a frame."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bvjax._host.messages import listing


@dataclasses.dataclass(frozen=True)
class CredTerm:
    """A factor marked for credibility. A crossed one has a tuple for each level."""

    columns: tuple[str, ...]
    levels: tuple[Any, ...] = dataclasses.field(hash=False, repr=False)
    # From a frame, and which of its rows are used, to codes.
    encode: Callable[[Any, np.ndarray], np.ndarray] = dataclasses.field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def term(self) -> str:
        return f"cred({', '.join(self.columns)})"

    def __len__(self) -> int:
        return len(self.levels)


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """The columns of a design, and how to make the same ones from another frame."""

    names: tuple[str, ...]
    terms: tuple[str, ...]  # the term that each column belongs to
    origin: np.ndarray  # subtracted from the columns before they are narrowed
    span: np.ndarray  # about how widely each varies
    runs: tuple[range, ...]  # the dummy columns of each factor, which are stored as one code
    bases: dict[str, str]  # the base level of each term that is a plain factor
    factors: tuple[CredTerm, ...]
    state: bytes  # levels, and what transforms such as splines learned from the frame
    # From a frame and a float type to the other columns, shifted, and the codes.
    encode: Callable[[Any, np.dtype], tuple[np.ndarray, np.ndarray]]

    @property
    def loose(self) -> np.ndarray:
        """The columns that are in no run."""
        return loose_columns(len(self.names), self.runs)

    def require_same_coding(self, other: "Schema", name: str) -> None:
        if (self.names, self.state, self.factors) != (other.names, other.state, other.factors):
            odd = sorted(set(self.names) ^ set(other.names))
            difference = f"columns {listing(odd, 5)}" if odd else "levels or transforms"
            raise ValueError(
                f"`{name}` is not coded as the training data is: they differ in {difference}. "
                "Make one Data from all the rows and split it, or predict from the frame itself."
            )

    def _identity(self) -> tuple[Any, ...]:
        return self.names, self.terms, self.state, self.factors, self.runs, self.origin.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        terms = [*dict.fromkeys(self.terms), *(factor.term for factor in self.factors)]
        return f"Schema({listing(terms)})"


def loose_columns(count: int, runs: Sequence[range]) -> np.ndarray:
    return np.setdiff1d(np.arange(count), [column for run in runs for column in run])
