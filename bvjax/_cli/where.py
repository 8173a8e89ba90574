"""The rows that `--where` chooses."""

import ast
import re
from typing import Any

from bvjax._host import extras

_DAY_FIRST = re.compile(r"\d\d?([-/. ]\w|[A-Za-z]{3}\d)")


def chosen(frame: Any, where: str) -> Any:
    _refuse_unlike(frame, where)
    try:
        kept = frame.eval(where, engine="python", local_dict={}, global_dict={})
    except Exception as error:  # the expression is the user's own Python
        hint = ". A name with spaces goes between backticks." * isinstance(error, SyntaxError)
        raise ValueError(f"Cannot evaluate --where {where!r}: {error}{hint}") from None
    if getattr(kept, "dtype", None) not in (bool, "boolean"):
        raise ValueError(f"--where {where!r} must be a condition, such as 'Exposure > 0'.")
    if not kept.any():
        raise ValueError(f"--where {where!r} holds in no row. Loosen it.")
    return kept.fillna(False).astype(bool)


def _refuse_unlike(frame: Any, where: str) -> None:
    """Text never equals a number, so `Year != 2020` would keep every row of a column of text."""
    quoted = {f"_{i}_": name for i, name in enumerate(re.findall(r"`([^`]*)`", where))}
    names = iter(quoted)
    plain = re.sub(r"`[^`]*`", lambda _: next(names), where)
    try:  # in pandas, & and | bind as loosely as `and`
        nodes = ast.walk(ast.parse(re.sub("[&|]", " and ", plain).strip()))
    except SyntaxError:
        return
    for node in (node for node in nodes if isinstance(node, ast.Compare)):
        sides, kinds = (
            [node.left, *node.comparators],
            extras.load(".programs").compared_constants(node),
        )
        texts = [str(side.value) for side in sides if isinstance(side, ast.Constant)]
        for name in (quoted.get(side.id, side.id) for side in sides if isinstance(side, ast.Name)):
            if list(frame.columns).count(name) != 1:
                continue
            if (held := extras.load(".columns").kind_of(frame[name])) != "dates" and kinds - {held}:
                how = "with" if held == "text" else "without"
                raise ValueError(
                    f"Column {name!r} holds {held}. In --where, write its values {how} quotes."
                )
            is_ordered = isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            if held == "text" and is_ordered and any(map(_DAY_FIRST.match, texts)):
                raise ValueError(f"Column {name!r} is compared as text. Save dates as 2020-01-31.")
