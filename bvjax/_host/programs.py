"""The Python in a formula, cut into steps of one operation each."""

import ast
import re
from typing import NamedTuple

from bvjax._host.transforms import STATEFUL

# Names that are not columns, besides those that are called.
_NAMESPACES = {"np", "contr", "int", "float", "str", "bool"}
_NAMESPACES |= {"Treatment", "Sum", "Helmert", "Poly", "Diff"}
_OPERATIONS = ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute
# Their parts have variables of their own, or may not be evaluated at all.
_INDIVISIBLE = (ast.Lambda, ast.IfExp, ast.BoolOp)
_INDIVISIBLE += (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)  # type: ignore[assignment]


class Step(NamedTuple):
    code: str
    operands: tuple[str, ...]
    counts: bool  # whether it adds or negates, for which a boolean is 0 or 1
    compares_with: frozenset[str]  # "text" or "numbers", if it compares with constants


class Program(NamedTuple):
    """Steps and columns by identifier. The value is that of the identifier `result`."""

    source: str
    columns: dict[str, str]
    steps: dict[str, Step]
    result: str

    @classmethod
    def of_column(cls, name: str) -> Program:
        return cls(name, {"_column0": name}, {}, "_column0")

    @classmethod
    def of_code(cls, source: str) -> Program:
        plain = re.sub(r"`([^`]*)`", lambda quoted: f"Q({quoted[1]!r})", source)
        tree = ast.parse(plain.strip(), mode="eval").body
        _refuse_misleading(tree, source)
        renamer = _Renamer(tree)
        cutter = _Cutter()
        result = cutter.step(cutter.parts(renamer.visit(tree))).id
        return cls(source, {own: name for name, own in renamer.found.items()}, cutter.steps, result)


class _Renamer(ast.NodeTransformer):
    """Gives each column an identifier, so that it may share a function's name or have spaces."""

    def __init__(self, tree: ast.expr) -> None:
        nodes = list(ast.walk(tree))
        self.found: dict[str, str] = {}
        self._called = [node.func for node in nodes if isinstance(node, ast.Call)]
        self._others = _NAMESPACES | {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._others |= {
            node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
        }

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return node if node in self._called or node.id in self._others else self._column(node.id)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return self._column(name)
        return self.generic_visit(node)

    def _column(self, name: str) -> ast.Name:
        return ast.Name(self.found.setdefault(name, f"_column{len(self.found)}"))


class _Cutter(ast.NodeTransformer):
    """Replaces each operation on columns by the identifier of a step."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        node = self.parts(node)
        return self.step(node) if isinstance(node, _OPERATIONS) and _operands(node) else node

    def parts(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            # A method stays with its call, and only what it belongs to is an operand.
            node.func = method.value
            self.generic_visit(node)
            node.func = ast.Attribute(node.func, method.attr)
            return node
        return node if isinstance(node, _INDIVISIBLE) else self.generic_visit(node)

    def step(self, node: ast.AST) -> ast.Name:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in STATEFUL:
            node.keywords.append(ast.keyword("_state", ast.Name("_state")))
        counts = isinstance(getattr(node, "op", None), ast.Add | ast.USub)
        step = Step(ast.unparse(node), _operands(node), counts, compared_constants(node))
        self.steps[name := f"_step{len(self.steps)}"] = step
        return ast.Name(name)


def compared_constants(node: ast.AST) -> frozenset[str]:
    """The kinds of constant in a comparison or an `isin`. Text never equals a number."""
    is_membership = getattr(getattr(node, "func", None), "attr", None) == "isin"
    sides = ast.iter_child_nodes(node) if is_membership or isinstance(node, ast.Compare) else ()
    items = (item for side in sides for item in getattr(side, "elts", [side]))
    values = (getattr(item, "operand", item) for item in items)
    constants = (own.value for own in values if isinstance(own, ast.Constant))
    return frozenset("text" if isinstance(own, str) else "numbers" for own in constants)


def _operands(node: ast.AST) -> tuple[str, ...]:
    names = (own.id for own in ast.walk(node) if isinstance(own, ast.Name))
    return tuple(dict.fromkeys(name for name in names if name.startswith(("_column", "_step"))))


def _refuse_misleading(tree: ast.expr, source: str) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise ValueError(
                f"In {source}, Python does not read ^ as a power. Write **, or != for 'either but "
                "not both'."
            )
        for side in [node.left, *node.comparators] if isinstance(node, ast.Compare) else ():
            is_logic = isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr)
            if is_logic and not isinstance(side.right, ast.Constant):  # type: ignore[attr-defined]
                raise ValueError(
                    f"In {source}, Python applies & and | before it compares. Put each comparison "
                    "in parentheses."
                )
