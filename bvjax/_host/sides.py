"""One side of a formula as columns. No row is dropped, and no level is guessed."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor, Term

from bvjax._host import columns
from bvjax._host.expressions import Value
from bvjax._host.formulas import explained, programs, variables
from bvjax._host.transforms import Marked, refuse_too_wide
from bvjax._host.variables import Variable


class _Materializer(PandasMaterializer):
    """formulaic's own, but a dummy stays one byte a row: times 1 it would take eight."""

    REGISTER_NAME = "bvjax"
    REGISTER_INPUTS = ()
    INTERFACE_EXPLICIT_OVERRIDES = False

    def _get_columns_for_term(self, factors: Any, spec: Any, scale: float = 1) -> dict[str, Value]:
        return super()._get_columns_for_term(factors, spec, scale == 1 or scale)


class Matrix(NamedTuple):
    """Columns without the intercept, and the rows in which they are known."""

    columns: list[np.ndarray]
    is_known: np.ndarray
    names: tuple[str, ...]
    terms: tuple[str, ...]  # of each column
    runs: tuple[range, ...]  # of dummies, of which a row has at most one
    coded_against: dict[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    """Terms, with all that they learned from the training rows."""

    formula: Formula
    examples: dict[str, pd.Series]  # one value of each column, for its type
    variables: dict[str, Variable]

    @classmethod
    def learn(
        cls, formula: Formula, frame: pd.DataFrame, used: np.ndarray, squared: Collection[str] = ()
    ) -> tuple[Side, Matrix]:
        """Learn from the `used` rows, and encode all. Those `squared` must not be numbers."""
        rows = frame if used.all() else frame[used]
        inputs = {name: columns.complete(rows[name]) for name in variables(formula)}
        found, values, width = {}, {}, 0
        for name, program in programs(formula).items():
            found[name], values[name] = Variable.learn(program, inputs, rows.index)
            width += found[name].width(values[name])
            refuse_too_wide(width, len(frame), f"The formula, as far as {name!r},")
            if name in squared and not _equals_its_square(values[name]):
                raise ValueError(
                    f"A formula reads {name} times itself as {name}. Write I({name}**2) for its "
                    "square."
                )
        self = cls(formula, {name: own.iloc[:1].copy() for name, own in inputs.items()}, found)
        self._refuse_too_wide(values, len(frame))
        matrix = self._checked(values, rows.index)
        return self, matrix if used.all() else self._with_unused(matrix, frame, used)

    @property
    def levels(self) -> dict[str, tuple[Hashable, ...]]:
        factors = (own for own in self.variables.values() if own.levels is not None)
        return {own.name: tuple(own.levels) for own in factors}  # type: ignore[arg-type]

    @property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The columns of each term."""
        return {str(term): tuple(variables(Formula([term]))) for term in self.formula}

    @property
    def state(self) -> bytes:
        return b"".join(own.state for own in self.variables.values())

    def encode(self, frame: pd.DataFrame) -> Matrix:
        """The same columns of another frame, all of whose rows must be known."""
        self._refuse_too_wide(values := self._evaluate(frame), len(frame))
        return self._checked(values, frame.index)

    def _evaluate(self, frame: pd.DataFrame) -> dict[str, Value]:
        inputs = {name: columns.conform(frame[name], like) for name, like in self.examples.items()}
        return {name: own.evaluate(inputs, frame.index) for name, own in self.variables.items()}

    def _checked(self, values: dict[str, Value], index: pd.Index) -> Matrix:
        for name, own in self.variables.items():
            own.refuse_faults(values[name], index)
        return self._matrix(values, len(index))

    def _with_unused(self, matrix: Matrix, frame: pd.DataFrame, used: np.ndarray) -> Matrix:
        """Rows of weight 0 are encoded as a new frame would be, but nothing in them is an error."""
        spare = ~used & frame[list(self.examples)].notna().all(axis=1).to_numpy()
        whole, is_known = [np.zeros(len(frame), own.dtype) for own in matrix.columns], used.copy()
        parts = [(used, matrix)]
        with contextlib.suppress(ValueError):
            if spare.any():
                values = self._evaluate(frame[spare])
                parts.append((spare, self._matrix(values, spare.sum())))
                faults = [own.faults(values[name]) for name, own in self.variables.items()]
                is_known[spare] = ~np.any(faults, axis=0)
        for rows, part in parts:
            for column, own in zip(whole, part.columns, strict=True):
                column[rows] = own
        return matrix._replace(columns=whole, is_known=is_known)

    def _refuse_too_wide(self, values: dict[str, Value], rows: int) -> None:
        sizes = {name: own.width(values[name]) for name, own in self.variables.items()}
        widths = {
            str(term): math.prod(sizes.get(factor.expr, 1) for factor in term.factors)
            for term in self.formula
        }
        widest = max(widths, key=widths.__getitem__)
        refuse_too_wide(sum(widths.values()), rows, f"The formula, most of all {widest!r},")

    def _matrix(self, values: dict[str, Value], rows: int) -> Matrix:
        """formulaic codes the factors and multiplies the values, which it has only to look up."""
        context = {name: own.for_formulaic(values[name]) for name, own in self.variables.items()}
        looked_up = [
            Term(Factor(f.expr, eval_method="lookup") if f.expr in context else f for f in own)
            for own in (term.factors for term in self.formula)
        ]
        with explained(self.formula):
            table = _Materializer(pd.DataFrame(index=range(rows)), context).get_model_matrix(
                Formula(looked_up, _ordering="none"), output="pandas", na_action="ignore"
            )
        structure = dict(zip(map(str, self.formula), table.model_spec.structure, strict=True))
        terms = [term for term, own in structure.items() for _ in own.columns]
        if len(terms) != table.shape[1]:
            raise ValueError(f"Two columns of {str(self.formula)!r} have one name. Rename a level.")
        first = int("1" in structure)
        found = [own.to_numpy() for _, own in table.items()][first:]
        names, terms = tuple(table.columns[first:]), terms[first:]
        runs = tuple(self._runs(structure, terms, found))
        needs = _coded_against(self.formula, context)
        return Matrix(found, np.ones(rows, bool), names, tuple(terms), runs, needs)

    def _runs(
        self, structure: dict[str, Any], terms: list[str], found: list[np.ndarray]
    ) -> Iterator[range]:
        """A term of factors has a run for each margin that earlier terms have left to it."""
        levels = self.levels
        for term in dict.fromkeys(terms):
            start, own = terms.index(term), structure[term]
            if found[start].dtype == bool and all(f.expr in levels for f in own.term.factors):
                for margin in own.scoped_terms:
                    size = math.prod(len(levels[f.factor.expr]) - f.reduced for f in margin.factors)
                    run, start = range(start, start + size), start + size
                    if size and all(found[column].dtype == bool for column in run):
                        yield run


def _equals_its_square(value: Value) -> bool:
    return isinstance(value, Marked) or getattr(value, "dtype", None) == np.dtype(bool)


def _coded_against(formula: Formula, values: dict[str, Value]) -> dict[str, tuple[str, ...]]:
    """For each term, the earlier ones for whose sake it has lost columns. "1" is the intercept."""

    def spans_intercept(name: str) -> bool:
        metadata = getattr(values[name], "__formulaic_metadata__", None)
        return metadata is not None and metadata.spans_intercept

    owners: dict[frozenset[str], str] = {}
    needs = {}
    for term in formula:
        names = [factor.expr for factor in term.factors if factor.expr in values]
        choices = [(name, None) if spans_intercept(name) else (name,) for name in names]
        margins = [frozenset(filter(None, own)) for own in itertools.product(*choices)]
        needs[str(term)] = tuple(dict.fromkeys(owners[own] for own in margins if own in owners))
        owners = dict.fromkeys(margins, str(term)) | owners
    return needs
