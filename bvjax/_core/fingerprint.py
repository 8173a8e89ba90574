"""What a traced function computes, in a form that can be compared."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from bvjax._base.arrays import numbers_of

_ORDERS = 2  # of derivatives, to which custom rules are followed


def fingerprint(program: core.Jaxpr, orders: int = _ORDERS) -> tuple[Hashable, ...]:
    """Every operation, constant and derivative rule."""
    return *map(_digest, program.consts), *_operations(program, orders)


_inner_fingerprint = functools.lru_cache(maxsize=64)(fingerprint)  # `jax.numpy` reuses its jaxprs


def _operations(jaxpr: core.Jaxpr, orders: int) -> Iterator[Hashable]:
    outputs = [var for equation in jaxpr.eqns for var in equation.outvars]
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *outputs])}

    def atoms(values: Sequence[core.Var | core.Literal]) -> tuple[Hashable, ...]:
        return tuple(
            (v.aval, _digest(v.val) if isinstance(v, core.Literal) else numbers[v]) for v in values
        )

    yield atoms(jaxpr.constvars), atoms(jaxpr.invars), atoms(jaxpr.outvars)
    for equation in jaxpr.eqns:
        yield equation.primitive, atoms(equation.invars)
        is_custom = equation.primitive.name.startswith("custom_")
        if orders and equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            yield _rule(jaxpr, equation, orders)
        for name, value in equation.params.items():
            for part in value if isinstance(value, tuple) else [value]:
                if isinstance(part, core.Jaxpr):
                    yield name, _inner_fingerprint(part, orders)
                elif not (
                    is_custom and (callable(part) or name.endswith(("_fun", "_thunk", "bwd")))
                ):
                    yield name, comparable(part)


def _rule(jaxpr: core.Jaxpr, equation: core.JaxprEqn, orders: int) -> Hashable:
    """A rule is a new Python object at each trace, so it is known by the gradient that it gives."""
    inputs = list(dict.fromkeys(v for v in equation.invars if not isinstance(v, core.Literal)))
    alone = jaxpr.replace(constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation])

    def call(*values: Array) -> list[Array]:
        found = jax.core.eval_jaxpr(alone, [], *values)
        return [own for own in found if jnp.issubdtype(own.dtype, jnp.floating)]

    def gradient(*values: Array) -> list[Array]:
        found, pull_back = jax.vjp(call, *values)
        return [own for own in pull_back(found) if own.dtype != jax.dtypes.float0]

    try:
        return fingerprint(jax.make_jaxpr(gradient)(*(v.aval for v in inputs)), orders - 1)
    except Exception as error:  # it has no gradient, and the rule may say so in any way
        return type(error).__name__


def comparable(value: object, depth: int = 3) -> Hashable:
    """A function that is made anew at each trace counts by its code and what it closes over."""
    if depth and inspect.isfunction(value):
        held = [*(cell.cell_contents for cell in value.__closure__ or ()), value.__defaults__]
        return value.__code__, *(comparable(own, depth - 1) for own in held)
    if depth and callable(value) and dataclasses.is_dataclass(value) and not inspect.isclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value), *(comparable(own, depth - 1) for own in fields)
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, _digest(value)
    return value if isinstance(value, Hashable) else repr(value)


def _digest(value: Array | np.ndarray) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()  # it has no value yet, and so equals nothing
    with jax.ensure_compile_time_eval():
        data = np.asarray(numbers_of(value)).tobytes()
    return data if len(data) <= 32 else hashlib.sha256(data).digest()
