"""What a formula made of a frame."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from bvjax._host.messages import listing


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """The columns of a design, and how to make the same ones from another frame."""

    names: tuple[str, ...]
    terms: tuple[str, ...]  # the term that each column belongs to
    origin: np.ndarray  # subtracted from the columns before they are narrowed
    state: bytes  # levels, and what transforms such as splines learned from the frame
    raw_encoder: Callable[[Any], np.ndarray]

    def encode(self, frame: Any) -> np.ndarray:
        return self.raw_encoder(frame) - self.origin

    def require_same_coding(self, other: "Schema", name: str) -> None:
        if (self.names, self.state) != (other.names, other.state):
            odd = sorted(set(self.names) ^ set(other.names))
            difference = f"columns {listing(odd, 5)}" if odd else "levels or transforms"
            raise ValueError(
                f"`{name}` is not coded as the training data is: they differ in {difference}. "
                "Make one Data from all the rows and split it, or predict from the frame itself."
            )

    def _identity(self) -> tuple[Any, ...]:
        return self.names, self.terms, self.state, self.origin.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        return f"Schema({listing(dict.fromkeys(self.terms))})"
