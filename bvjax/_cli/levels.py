"""The levels of plain factors that can make a fit fail."""

from collections.abc import Iterator

import numpy as np

from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._host.messages import listing
from bvjax._learners.glm import GLM

_FEW = 8


def thin(learner: GLM, data: Data) -> list[str]:
    """Those that a resample can leave without rows, or with every outcome on one edge."""
    side, found = np.asarray(learner.likelihood.boundary(data.y)), []
    zeros, ones = (dict(_counts(data, side == edge)) for edge in (-1, 1))
    for name, rows in _counts(data):
        most, outcome = max((zeros[name], 0), (ones[name], 1))
        if rows - most < _FEW:
            detail = f"{most:,} of {rows:,} rows are {outcome}" if most else f"{rows} rows"
            found.append((rows - most, f"{name} ({detail})"))
    return [text for _, text in sorted(found)]


def refuse_unseen(train: Data, test: Data) -> None:
    seen = dict(_counts(train))
    if new := [name for name, rows in _counts(test) if rows and not seen[name]]:
        raise ValueError(
            f"Only held-out rows have {listing(new)}, so they cannot be predicted. Mark the "
            "factor with cred(), add a --penalty, or merge levels."
        )


def _counts(data: Data, chosen: np.ndarray | bool = True) -> Iterator[tuple[str, int]]:
    """Each level's name, and its number of `chosen` rows that have weight."""
    assert isinstance(data.x, Design)
    schema, rows = data.x.schema, chosen & (np.asarray(data.weight) > 0)
    all_codes = np.asarray(data.x.codes, int).clip(0).T
    for run, table, codes in zip(schema.runs, schema.tables, all_codes, strict=False):
        if table is None:
            term = schema.terms[run[0]]
            names = schema.bases.get(term, f"the base of {term}"), *(schema.names[i] for i in run)
            counts = np.bincount(codes[rows], minlength=len(names)).tolist()
            yield from zip((own.replace("[T.", "[") for own in names), counts, strict=True)
