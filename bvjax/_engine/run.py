"""Folding a reducer over chunks of replicates, bare or under a transformation."""

import functools
from typing import Any

import jax
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import is_traced
from bvjax._base.pytree import evolve
from bvjax._engine import devices, shards
from bvjax._engine.reducer import Plan, Reducer, advance
from bvjax._kernels import tangents
from bvjax._kernels.compiling import is_transformed


def run_chunks(reducer: Reducer, plan: Plan) -> PyTree:
    """The reducer's state after all the replicates."""
    if is_traced(reducer):
        return _run_differentiably(reducer, plan)
    if is_transformed(reducer):
        return _run_traced(reducer, plan)
    with jax.core.eval_context():  # as in a derivative rule, whose arguments are concrete
        return shards.run(reducer, plan)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _run_differentiably(reducer: Reducer, plan: Plan) -> PyTree:
    return (_run_traced if is_traced(reducer) else run_chunks)(reducer, plan)


@functools.partial(_run_differentiably.defjvp, symbolic_zeros=True)
def _run_jvp(plan: Plan, primals: tuple[Reducer], changes: PyTree) -> tuple[PyTree, PyTree]:
    """The value has a run of its own, whose final state can make the derivative a plain sum."""
    (reducer,), moving = primals, tangents.moving(changes)
    state = run_chunks(reducer, plan)
    if (part := reducer.differentiable_part(state)) is None:
        return state, _change(reducer, moving, plan)
    still = jax.tree.map(tangents.zero_tangent, state)
    return state, evolve(still, **_change(part, moving, plan))


@functools.partial(jax.jit, static_argnames="plan")
def _change(reducer: Reducer, moving: dict[int, Array], plan: Plan) -> PyTree:
    return tangents.change_in(lambda reducer: _run_traced(reducer, plan), reducer, moving)


@functools.partial(jax.jit, static_argnames="plan")
def _run_traced(reducer: Reducer, plan: Plan) -> PyTree:
    chunk, span = plan.chunk, plan.span(devices.count(plan.devices))

    def run_shard(reducer: Reducer, shard: Any) -> PyTree:
        state = reducer.init(span * chunk)
        return advance(reducer, plan.replicates, chunk, state, shard * span, 0, span)

    if plan.devices is None:
        return run_shard(reducer, 0)
    merged = reducer.merge(devices.on_each(plan.devices, run_shard, reducer))
    return jax.lax.with_sharding_constraint(merged, devices.everywhere(plan.devices))
