"""How a design is stored, and how another frame is made into the same one."""

import dataclasses

import numpy as np
import pandas as pd

from bvjax._host import columns, cred, narrowing
from bvjax._host.formulas import Parsed
from bvjax._host.labels import Frame
from bvjax._host.schema import Schema, loose_columns
from bvjax._host.sides import Matrix, Side


@dataclasses.dataclass(frozen=True, eq=False)
class _Encoder:
    side: Side
    crossings: tuple[cred.Crossing, ...]
    origin: np.ndarray

    def __call__(self, frame: Frame, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        crossed = (name for crossing in self.crossings for name in crossing.values)
        frame = columns.select(frame, [*self.side.examples, *crossed])
        return self.stored(self.side.encode(frame), cred.new_codes(self.crossings, frame), dtype)

    def stored(
        self, matrix: Matrix, cred_codes: list[np.ndarray], dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are in no run, shifted; and the codes of the runs and factors."""
        x, rows, runs = matrix.columns, len(matrix.is_known), matrix.runs
        loose = loose_columns(len(x), runs)
        codes = [narrowing.code_of([x[column] for column in run]) for run in runs] + cred_codes
        shifted = narrowing.matrix_of([x[i] for i in loose], rows, self.origin[loose], dtype)
        coded = narrowing.matrix_of(codes, rows, np.zeros(len(codes), int), np.dtype(np.float32))
        shifted[~matrix.is_known], coded[~matrix.is_known, : len(runs)] = np.nan, -1
        return shifted, coded


def learn_design(
    formula: Parsed, frame: pd.DataFrame, used: np.ndarray, dtype: np.dtype, response: Side
) -> tuple[np.ndarray, np.ndarray, Schema]:
    """The stored numbers and codes of the frame, and the schema that its `used` rows decide."""
    side, matrix = Side.learn(formula.terms, frame, used, formula.squared)
    origin, span = narrowing.origin_and_span(sampled := narrowing.sample(matrix.columns, used))
    if dtype == np.float32:
        narrowing.refuse_lost_columns(sampled, matrix.names)

    rows = frame if used.all() else frame[used]
    crossings = tuple(cred.Crossing.learn(rows, names) for names in formula.crossed)
    factors, codes = tuple(own.term for own in crossings), [own.codes(frame) for own in crossings]
    encoder = _Encoder(side, crossings, origin)
    schema = Schema(
        matrix.names,
        matrix.terms,
        origin,
        span,
        factors,
        encoder,
        runs=matrix.runs,
        levels=side.levels,
        coded_against=matrix.coded_against,
        nesting=cred.nesting({f.name: own[used] for f, own in zip(factors, codes, strict=True)}),
        state=side.state + response.state,
        types=tuple(own.dtype for own in side.examples.values()),
    )
    return *encoder.stored(matrix, codes, dtype), schema
