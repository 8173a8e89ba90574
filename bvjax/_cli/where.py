"""The rows that `--where` chooses."""

import ast
import re
from typing import Any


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
        sides = [node.left, *node.comparators]
        items = [item for side in sides for item in getattr(side, "elts", [side])]
        kinds = {isinstance(item.value, str) for item in items if isinstance(item, ast.Constant)}
        for name in (quoted.get(side.id, side.id) for side in sides if isinstance(side, ast.Name)):
            if list(frame.columns).count(name) != 1 or frame[name].dtype.kind in "mM":
                continue
            is_text = any(isinstance(value, str) for value in frame[name].dropna().head(1))
            if (not is_text) in kinds:
                held, how = ("text", "with") if is_text else ("numbers", "without")
                raise ValueError(
                    f"Column {name!r} holds {held}. In --where, write its values {how} quotes."
                )
