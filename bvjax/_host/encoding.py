"""How a design is stored, and how another frame is made into the same one."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bvjax._host import columns, cred, curves, narrowing
from bvjax._host.formulas import Parsed
from bvjax._host.frame_type import Frame
from bvjax._host.schema import CodeTable, Schema, Stored, loose_columns
from bvjax._host.sides import Matrix, Side
from bvjax._host.transforms import refuse_too_wide

_MOST_TABLED_VALUES = 1500  # of a smooth, beyond which its cross-tables would outgrow its columns


@dataclasses.dataclass(frozen=True, eq=False)
class _Encoder:
    side: Side
    crossings: tuple[cred.Crossing, ...]
    curved: tuple[curves.Smooth | curves.Ordered, ...]
    origin: np.ndarray

    def __call__(self, frame: Frame, dtype: np.dtype) -> Stored:
        crossed = (name for crossing in self.crossings for name in crossing.values)
        curved = (name for curve in self.curved for name in curve.call.columns)
        frame = columns.select(frame, [*self.side.examples, *crossed, *curved])
        tabulated = [curves.checked(curve, frame) for curve in self.curved]
        codes = cred.new_codes(self.crossings, frame)
        return self.stored(self.side.encode(frame), tabulated, codes, dtype)

    def stored(
        self,
        matrix: Matrix,
        tabulated: Sequence[curves.Tabulated],
        cred_codes: list[np.ndarray],
        dtype: np.dtype,
    ) -> Stored:
        x, rows, runs = matrix.columns, len(matrix.is_known), list(matrix.runs)
        loose, width = [x[i] for i in loose_columns(len(x), runs)], len(x)
        codes = [narrowing.code_of([x[column] for column in run]) for run in runs]
        tables: list[CodeTable | None] = [None] * len(runs)
        for table, code in tabulated:
            places = range(width, width := width + table.shape[1])
            if len(table) <= max(_MOST_TABLED_VALUES, len(places) + 1):
                runs, codes = [*runs, places], [*codes, code + 1]
                tables.append(CodeTable(table))
            else:
                loose += list(table.T[:, code])
        origin, codes = self.origin[loose_columns(width, runs)], codes + cred_codes
        shifted = narrowing.shifted_matrix(loose, rows, origin, dtype)
        coded = narrowing.shifted_matrix(
            codes, rows, np.zeros(len(codes), int), np.dtype(np.float32)
        )
        is_known = np.all([matrix.is_known, *(own.codes >= 0 for own in tabulated)], axis=0)
        shifted[~is_known], coded[~is_known, : len(runs)] = np.nan, -1
        return Stored(shifted, coded, tuple(runs), tuple(tables))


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
    learned = tuple(curves.learn(call, rows) for call in formula.curves)
    *firsts, width = itertools.accumulate((len(own.names) for own in learned), initial=len(origin))
    refuse_too_wide(width, len(frame), "The formula")
    spare = 0, width - len(origin)
    encoder = _Encoder(side, crossings, learned, np.pad(origin, spare))
    stored = encoder.stored(matrix, [own.tabulate(frame) for own in learned], codes, dtype)
    schema = Schema(
        (*matrix.names, *(name for own in learned for name in own.names)),
        (*matrix.terms, *(own.call.term for own in learned for _ in own.names)),
        encoder.origin,
        np.pad(span, spare, constant_values=1),
        factors,
        encoder,
        curves=tuple(own.curve(first) for own, first in zip(learned, firsts, strict=True)),
        runs=stored.runs,
        tables=stored.tables,
        levels=side.levels,
        coded_against=matrix.coded_against,
        reads=side.reads | {own.call.term: own.call.columns for own in learned},
        is_rowwise=all(own.expression.is_rowwise for own in side.variables.values()),
        nesting=cred.nesting({f.name: own[used] for f, own in zip(factors, codes, strict=True)}),
        state=b"".join(own.state for own in (side, response, *learned)),
        types=tuple(own.dtype for own in side.examples.values()),
    )
    return stored.shifted, stored.codes, schema
