"""How a design is stored, and how another frame is made into the same one."""

import dataclasses
import pickle
import re
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec

from bvjax._host import columns, cred, narrowing
from bvjax._host.evaluation import evaluate, levels_of
from bvjax._host.formulas import variables
from bvjax._host.schema import CredTerm, Schema, loose_columns


@dataclasses.dataclass(frozen=True, eq=False)
class _Encoder:
    spec: ModelSpec
    factors: tuple[CredTerm, ...]
    runs: tuple[range, ...]
    origin: np.ndarray
    is_rowwise: bool

    def __call__(self, frame: Any, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_rowwise:
            raise ValueError(
                f"The terms {str(self.spec.formula)!r} use other rows, as x - x.mean() does, and "
                "would mean something else in a new frame. Use center(x) or scale(x), or make the "
                "column first."
            )
        crossed = [name for factor in self.factors for name in factor.columns]
        frame = columns.select(frame, [*variables(self.spec.formula), *crossed])
        used = np.ones(len(frame), bool)
        return self.stored(evaluate(self.spec, frame, used)[0], frame, used, dtype)

    def stored(
        self, x: list[np.ndarray], frame: pd.DataFrame, used: np.ndarray, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are in no run, shifted; and the codes of the runs and factors."""
        loose, rows = loose_columns(len(x), self.runs), len(frame)
        codes = [narrowing.code_of([x[column] for column in run]) for run in self.runs]
        codes += [factor.encode(frame, used) for factor in self.factors]
        return (
            narrowing.matrix_of([x[column] for column in loose], rows, self.origin[loose], dtype),
            narrowing.matrix_of(codes, rows, np.zeros(len(codes), int), np.dtype(np.float32)),
        )


def learn_design(
    ordinary: Formula,
    crossed: list[list[str]],
    frame: pd.DataFrame,
    used: np.ndarray,
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray, Schema]:
    """The stored numbers and codes of the frame, and the schema that its `used` rows decide."""
    x, spec = evaluate(ordinary, frame, used)
    # C() of whole numbers sees them as floats.
    names = tuple(
        re.sub(r"(?<=\))(\[(?:T\.)?-?\d+)\.0\]", r"\1]", name) for name in spec.column_names[1:]
    )
    origin, span = narrowing.origin_and_span(sampled := narrowing.sample(x, used))
    if dtype == np.float32:
        narrowing.refuse_lost_columns(sampled, names)

    factors, runs = tuple(cred.learn(frame, own, used) for own in crossed), _runs(spec, x)
    encoder = _Encoder(spec, factors, runs, origin, _is_rowwise(spec, frame, x, used))
    terms = tuple(str(term) for term, own in spec.term_indices.items() for _ in own)[1:]
    state = repr(sorted(levels_of(spec).items())).encode() + pickle.dumps(spec.transform_state)
    schema = Schema(names, terms, origin, span, runs, _bases(spec), factors, state, encoder)
    return *encoder.stored(x, frame, used, dtype), schema


def _bases(spec: ModelSpec) -> dict[str, str]:
    """The first level of each factor, unless C() was given other contrasts."""
    return {
        term: f"{term}[{levels[0]}]".replace(".0]", "]")
        for term, levels in levels_of(spec).items()
        if not term.startswith("C(") or "," not in term
    }


def _runs(spec: ModelSpec, x: list[np.ndarray]) -> tuple[range, ...]:
    """The columns of each term that is made of factors alone, and coded by dummies."""
    levels = levels_of(spec)
    runs = [
        range(own[0] - 1, own[-1])
        for term, own in spec.term_indices.items()
        if len(own) and all(factor.expr in levels for factor in term.factors)
    ]
    return tuple(run for run in runs if all(x[column].dtype == bool for column in run))


def _is_rowwise(
    spec: ModelSpec, frame: pd.DataFrame, x: list[np.ndarray], used: np.ndarray
) -> bool:
    """Whether a row on its own is encoded as it is among the others."""

    def agrees(row: int) -> bool:
        try:
            alone = evaluate(spec, frame.iloc[[row]], used[[row]])[0]
            return np.allclose(alone, [own[[row]] for own in x])
        except ValueError:
            return False

    is_plain = all(
        factor.eval_method.value != "python" for term in spec.formula for factor in term.factors
    )
    return is_plain or all(map(agrees, np.flatnonzero(used)[[0, -1]]))
