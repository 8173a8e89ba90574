"""Parsing formulas, and refusing those that would not mean what they seem to."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize

from bvjax._host.programs import Program
from bvjax._host.transforms import MOST_COLUMNS

_MOST_PRODUCTS = 20 * MOST_COLUMNS  # that one operator may form before it drops the repeats
_FROM_R = {
    "offset": "Pass the offset, or the exposure, as a column outside the formula.",
    "factor": "Write C(column).",
    "as.factor": "Write C(column).",
}


_NAME = r"(?:`[^`]*`|[^\W\d]\w*)"
# The terms that have a strength k: their arguments, and how to say so.
_MARKERS = {
    "cred": (rf"({_NAME}(?:, ?{_NAME})*)()", "cred(a), or cred(a, b) for the crossed factor"),
    "ordered": (rf"({_NAME})()", "ordered(a)"),
    "smooth": (rf"({_NAME}(?:, ?{_NAME})?)(?:, ?df ?= ?(\d+))?", "smooth(x) or smooth(x, y, df=8)"),
}
_DEFAULT_DF = {1: 20, 2: 10}


class CurveCall(NamedTuple):
    term: str
    columns: tuple[str, ...]
    df: int  # of a smooth, along each column; 0 for an ordered term


class Parsed(NamedTuple):
    response: Formula
    terms: Formula  # all but those with a strength
    crossed: list[list[str]]  # the columns of each `cred` term
    curves: list[CurveCall]
    squared: set[str]  # what is multiplied by itself, and so silently stays as it is

    @property
    def predictors(self) -> list[str]:
        """The columns that the terms read."""
        marked = [*self.crossed, *(curve.columns for curve in self.curves)]
        return list(dict.fromkeys(itertools.chain(variables(self.terms), *marked)))


def programs(side: Formula) -> dict[str, Program]:
    """What the terms multiply together, by how it is written."""
    makers = {"lookup": Program.of_column, "python": Program.of_code}
    factors = (factor for term in side for factor in term.factors)
    return {
        factor.expr: makers[factor.eval_method.value](factor.expr)
        for factor in factors
        if factor.eval_method.value in makers
    }


def variables(side: Formula) -> list[str]:
    """The columns that one side of a formula reads."""
    names = (name for program in programs(side).values() for name in program.columns.values())
    return list(dict.fromkeys(names))


def parse(formula: str) -> Parsed:
    if not isinstance(formula, str):
        raise ValueError(f"The formula must read like 'y ~ a + b', not {formula!r}.")
    with explained(formula):
        tokens = _tokens(formula)
        squared: set[str] = set()
        tree: Any = DefaultFormulaParser().get_ast(formula)
        written = _expand(tree.args[1], squared)
        parsed = Formula(formula)
        read = [*variables(parsed.lhs), *variables(Formula(list(written)))]
    if "1" not in map(str, parsed.rhs):
        raise ValueError(
            "The learner owns the intercept. Remove '- 1' or '0 +' from the formula: a factor's "
            "levels are all fitted beside it, and for numbers alone, pass intercept=False."
        )
    for name in re.findall(r"`([^`]*)`", " ".join(tokens)):
        if name not in read and "-" not in tokens:
            raise ValueError(f"formulaic takes `{name}` for a name much like it. Rename one.")
    return Parsed(parsed.lhs, *_part_marked(parsed.rhs), squared)


def _tokens(formula: str) -> list[str]:
    found = list(tokenize(formula))
    tokens = [token.token for token in found]
    tildes = [i for i, own in enumerate(found) if own.kind.value == "operator" and "~" in own.token]
    if len(tildes) != 1 or tildes == [0]:
        raise ValueError(f"The formula must read like 'y ~ a + b', not {formula!r}.")
    if "." in tokens:
        raise ValueError("A formula cannot use '.' for all other columns. Name each term.")
    if tildes != [1] or "|" in tokens:
        raise ValueError(
            f"The formula {formula!r} must have one response and one set of terms. "
            "Put any arithmetic on the response inside I()."
        )
    for token in tokens:
        if (function := token.partition("(")[0]) in _FROM_R and "(" in token:
            raise ValueError(f"A formula has no {function}(). {_FROM_R[function]}")
    return tokens


def _expand(node: Any, squared: set[str]) -> Any:
    """A parsed expression's terms. It is checked on the way for what would vanish or explode."""
    chain = []
    while len(getattr(node, "args", ())) == 2:  # a long sum is too deep to recurse into
        chain.append(node)
        node = node.args[0]
    if arguments := getattr(node, "args", ()):
        if node.operator.symbol == "-":
            raise ValueError("A formula reads - as 'without'. Put arithmetic inside I().")
        terms = _expand(arguments[0], squared)
    else:
        terms = node.to_terms()
    return functools.reduce(
        lambda left, own: _combine(own.operator, left, _expand(own.args[1], squared), squared),
        reversed(chain),
        terms,
    )


def _combine(operator: Any, left: Any, right: Any, squared: set[str]) -> Any:
    names = [{factor.expr for term in own for factor in term.factors} for own in (left, right)]
    size = len(left) + len(right)
    if operator.symbol == "-" and (absent := right - left) and names[1] != {"1"}:
        raise ValueError(
            f"A formula reads - as 'without', and has no {next(iter(absent))} to take out. "
            "Put arithmetic inside I()."
        )
    if operator.symbol in ("^", "**"):
        power = int(own) if (own := next(iter(names[1]))).isdigit() else 1
        size = max(len(left) ** min(power, 64), power)
        squared |= names[0] if len(left) == 1 and power > 1 else set()
    elif operator.symbol not in "+-":
        size = len(left) * len(right)
        squared |= names[0] & names[1]
    if size > _MOST_PRODUCTS or len(terms := operator.to_terms(left, right)) > MOST_COLUMNS:
        raise ValueError(
            f"The formula has too many terms: the limit is {MOST_COLUMNS:,} columns. "
            "Ask for fewer interactions."
        )
    return terms


def _part_marked(terms: Formula) -> tuple[Formula, list[list[str]], list[CurveCall]]:
    """The ordinary terms, the columns of each `cred` term, and the `smooth` and `ordered` ones."""
    plain, crossed, curves = [], [], []
    for term in terms:
        if (marker := re.search(rf"(?<![\w.])({'|'.join(_MARKERS)})\(", str(term))) is None:
            plain.append(term)
            continue
        names, df = _arguments(str(term), marker[1])
        if marker[1] == "cred":
            crossed.append(names)
        else:
            curves.append(CurveCall(str(term), tuple(names), df))
    named = [*crossed, *(list(curve.columns) for curve in curves)]
    for place, names in enumerate(named):
        if set(names) in map(set, named[:place]):
            raise ValueError(
                f"The formula has {':'.join(names)} twice in cred(), ordered() or smooth(), and "
                "one name can have only one k. Remove one."
            )
    alone = [{factor.expr.strip("`") for factor in term.factors} for term in plain]
    for term, (name, *_), df in curves:
        if not df and ({name} in alone or {f"C({name})"} in alone):
            raise ValueError(f"{term} already holds the effect of {name}. Remove one of them.")
    return Formula(plain), crossed, curves


def _arguments(term: str, marker: str) -> tuple[list[str], int]:
    """A marked term's columns, and any `df`."""
    pattern, usage = _MARKERS[marker]
    if (found := re.fullmatch(rf"{marker}\({pattern}\)", term)) is None:
        raise ValueError(
            f"Cannot use the term {term!r}. {marker}() stands alone and takes column names, "
            f"as in {usage}."
        )
    names = [own.strip("`") for own in re.findall(_NAME, found[1])]
    if len(set(names)) < len(names):
        raise ValueError(f"A {marker}() term crosses a column with itself. Name each column once.")
    if marker != "smooth":
        return names, 0
    if (df := int(found[2] or _DEFAULT_DF[len(names)])) < 4:
        raise ValueError(f"{term} needs a `df` of at least 4, for its cubic splines.")
    return names, df


@contextlib.contextmanager
def explained(formula: Any) -> Iterator[None]:
    """Turn formulaic's errors into a `ValueError`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        if "Missing operator" in reason:
            reason += " Put a name that has spaces between backticks, as in `Driver Age`."
        raise ValueError(f"Cannot use the formula {str(formula)!r}: {reason}") from None
