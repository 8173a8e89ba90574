"""A digest of a tree's contents, which is the same in every process."""

import dataclasses
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from bvjax._base.arrays import numbers_of

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def digest(value: object) -> str:
    found = hashlib.sha256()
    for part in _parts(value):
        found.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return found.hexdigest()


def _parts(value: object, within: tuple[int, ...] = ()) -> Iterator[str | bytes]:
    """`within` identifies the values that hold this one, which may be among them."""
    if isinstance(value, jax.Array | np.ndarray):
        array = np.asarray(numbers_of(value))
        yield f"{array.dtype}{array.shape}"
        yield repr(array.tolist()) if array.dtype == object else array.tobytes()
    elif isinstance(value, str | bytes):
        yield repr(value) if isinstance(value, str) else value
    elif id(value) in within:
        yield f"holder {within.index(id(value))}"
    elif (members := _members(value)) is None:
        yield _ADDRESS.sub("", repr(value))
    else:
        yield f"{type(value).__name__}{len(members)}"
        for member in members:
            yield from _parts(member, (*within, id(value)))


def _members(value: Any) -> list[Any] | None:
    """What decides a value that is made of others."""
    if isinstance(value, type):
        return [value.__qualname__]
    if hasattr(value, "contents"):
        return [value.contents()]
    if hasattr(value, "get_params"):  # a scikit-learn estimator
        return [value.get_params(deep=False)]
    if hasattr(value, "to_numpy"):  # a table or a column, whose repr is cut short
        return [np.asarray(value), *(np.asarray(own) for own in getattr(value, "axes", ()))]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _read_by(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if dataclasses.is_dataclass(value):
        return [getattr(value, own.name) for own in dataclasses.fields(value) if own.compare]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, Set):
        return sorted(map(digest, value))
    return list(value) if isinstance(value, tuple | list) else _state(value)


def _read_by(function: types.FunctionType) -> list[object]:
    """What it closes over; and the data and the functions of its own module that it names."""
    scope = function.__globals__
    named = (scope[name] for name in _names(function.__code__) if name in scope)
    return [
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *(own for own in named if _is_data(own) or getattr(own, "__globals__", None) is scope),
    ]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_data(value: object) -> bool:
    is_plain = isinstance(value, int | float | str | tuple | list | dict)
    return is_plain or (hasattr(value, "__array__") and not isinstance(value, type))


def _state(value: Any) -> list[Any] | None:
    """What a pickle would hold of an object whose repr gives only its address, unless JAX's."""
    if type(value).__module__.startswith("jax") or not _ADDRESS.search(repr(value)):
        return None
    try:
        arguments, *rest = value.__reduce_ex__(4)[1:]
    except TypeError:  # such as a lock, which holds no setting
        return None
    state = rest[0] if rest else None
    if isinstance(state, dict):  # SciPy's distributions each keep a copy of NumPy's global one
        state = {name: own for name, own in state.items() if name != "_random_state"}
    return [arguments, state]
