"""A digest of a tree's contents, which is the same in every process."""

import dataclasses
import hashlib
import inspect
import re
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from bvjax._base.arrays import numbers_of


def digest(value: object) -> str:
    found = hashlib.sha256()
    for part in _parts(value):
        found.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return found.hexdigest()


def _parts(value: object) -> Iterator[str | bytes]:
    if isinstance(value, jax.Array | np.ndarray):
        array = np.asarray(numbers_of(value))
        yield f"{array.dtype}{array.shape}"
        yield repr(array.tolist()) if array.dtype == object else array.tobytes()
    elif isinstance(value, bytes):
        yield value
    elif (members := _members(value)) is None:
        yield re.sub(r"0x[0-9a-f]+", "", repr(value))
    else:
        yield f"{type(value).__name__}{len(members)}"
        for member in members:
            yield from _parts(member)


def _members(value: Any) -> list[Any] | None:
    """What decides a value that is made of others."""
    if isinstance(value, type):
        return [value.__qualname__]
    if hasattr(value, "contents"):
        return [value.contents()]
    if hasattr(value, "get_params"):  # a scikit-learn estimator
        return [value.get_params(deep=False)]
    if isinstance(value, Partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        return [value.__code__, value.__defaults__, _closed_over(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if dataclasses.is_dataclass(value):
        return [getattr(value, own.name) for own in dataclasses.fields(value) if own.compare]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, Set):
        return sorted(map(digest, value))
    return list(value) if isinstance(value, tuple | list) else None


def _closed_over(function: types.FunctionType) -> list[object]:
    """Other functions count by their code alone, since one may hold itself."""
    held = (cell.cell_contents for cell in function.__closure__ or ())
    return [getattr(own, "__code__", own) for own in held]
