"""Parsing formulas, and refusing those that would not mean what they seem to."""

import ast
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from formulaic import Formula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.algos.tokenize import tokenize

# Names in a formula's Python code that are not columns.
_NAMESPACES = {"np", "contr", "int", "float", "str", "Treatment", "Sum", "Helmert", "Poly", "Diff"}

_FROM_R = {
    "offset": "Pass the offset, or the exposure, as a column outside the formula.",
    "factor": "Write C(column).",
    "as.factor": "Write C(column).",
}


class Materializer(PandasMaterializer):
    """formulaic's own, but a dummy stays one byte a row: times 1 it would take eight."""

    REGISTER_NAME = "bvjax"
    REGISTER_INPUTS = ()
    INTERFACE_EXPLICIT_OVERRIDES = False

    def _get_columns_for_term(self, factors: Any, spec: Any, scale: float = 1) -> Any:
        return super()._get_columns_for_term(factors, spec, scale == 1 or scale)


def variables(side: Formula, *, skip_factors: bool = False) -> list[str]:
    """The columns that one side of a formula reads, but not those in C() and cred() if asked."""
    # formulaic's own `required_variables` misses columns that share a name with a transform.
    names: list[str] = []
    for factor in (factor for term in side for factor in term.factors):
        if factor.eval_method.value == "lookup":
            names.append(factor.expr)
        elif factor.eval_method.value == "python" and not (
            skip_factors and factor.expr.startswith(("C(", "cred("))
        ):
            names += _names_read(factor.expr)
    return list(dict.fromkeys(names))


def _names_read(code: str) -> list[str]:
    """The columns in a Python expression: bare or quoted names that are not functions."""
    quoted = re.findall(r"`([^`]*)`", code)
    quoted += [match[1] for match in re.findall(r"\bQ\((['\"])(.*?)\1\)", code)]
    nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "(0)", code).strip())))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    bare = [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]
    return quoted + [name for name in bare if name not in _NAMESPACES]


def parse(formula: str) -> tuple[Formula, Formula]:
    """The response and the predictors."""
    if not isinstance(formula, str) or formula.count("~") != 1 or formula.strip()[0] == "~":
        raise ValueError(f"The formula must read like 'y ~ a + b', not {formula!r}.")
    with explained(formula):
        tokens = [token.token for token in tokenize(formula)]
        if "." in tokens:
            raise ValueError("A formula cannot use '.' for all other columns. Name each term.")
        parsed = Formula(formula)
    for base, operator in itertools.pairwise(tokens):
        if operator.startswith(("^", "**")) and base != ")":
            raise ValueError(
                f"A formula reads {base}{operator}2 as {base}. Write I({base}**2) for its square."
            )
    if isinstance(parsed.rhs, tuple) or isinstance(parsed.lhs, tuple) or tokens.index("~") != 1:
        raise ValueError(
            f"The formula {formula!r} must have one response and one set of terms. "
            "Put any arithmetic on the response inside I()."
        )
    terms = parsed.rhs
    if "1" not in map(str, terms):
        raise ValueError(
            "The learner owns the intercept. Remove '- 1' or '0 +' from the formula, "
            "and pass intercept=False to the learner."
        )
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "python" and re.search(
            r"\^\s*\d", factor.expr.split("`")[-1]
        ):
            raise ValueError(f"In {factor.expr}, Python does not read ^ as a power. Write **.")
        if (function := factor.expr.partition("(")[0]) in _FROM_R and "(" in factor.expr:
            raise ValueError(f"A formula has no {function}(). {_FROM_R[function]}")
    return parsed.lhs, terms


def part_credibility(terms: Formula) -> tuple[Formula, list[list[str]]]:
    """The ordinary terms, and the columns of each `cred` term."""
    marked = [term for term in terms if re.search(r"(?<![\w.])cred\(", str(term))]
    name = r"(?:`[^`]*`|[^\W\d]\w*)"
    for term in marked:
        if not re.fullmatch(rf"cred\({name}(?:, ?{name})*\)", str(term)):
            raise ValueError(
                f"Cannot use the term {str(term)!r}. cred() stands alone and takes column names, "
                "as in cred(a), or cred(a, b) for the crossed factor."
            )
    crossed = [[found.strip("`") for found in re.findall(name, str(term))[1:]] for term in marked]
    if any(len(set(names)) < len(names) for names in crossed):
        raise ValueError("A cred() term crosses a column with itself. Name each column once.")
    if len({frozenset(names) for names in crossed}) < len(crossed):
        raise ValueError("The formula has the same cred() factor twice. Remove one.")
    return Formula([term for term in terms if term not in marked]), crossed


@contextlib.contextmanager
def explained(formula: Any) -> Iterator[None]:
    """Turn formulaic's errors, and its warning of unseen levels, into a `ValueError`."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            yield
    except DataMismatchWarning as warning:
        levels = str(warning).partition(". They are")[0].partition(": ")[2]
        raise ValueError(
            f"A factor in {str(formula)!r} has levels that it was not given: {levels}. "
            "Map them to known levels, or refit with them."
        ) from None
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        if "Missing operator" in reason:
            reason += " Put a name that has spaces between backticks, as in `Driver Age`."
        raise ValueError(f"Cannot use the formula {str(formula)!r}: {reason}") from None
