"""A bare run: a shard on each core, or on each device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from bvjax._base.namespace import xp
from bvjax._engine import devices, memory
from bvjax._engine.devices import Devices
from bvjax._engine.dispatch import Shards, drive
from bvjax._engine.reducer import Plan, Reducer, advance
from bvjax._host import machine
from bvjax._host.messages import size_in_bytes
from bvjax._kernels import backend
from bvjax._kernels.compiling import bare_jit, numpy_if_small, one_off_jit

FEW_REPLICATES = 12  # which one core takes at once, where memory allows
_LEAST_LEARNERS_IN_PART = 4
_LEAST_FLOATS_TO_SPLIT = 2**20


def count(chosen: Devices | None) -> int:
    """How many runs of chunks go side by side.

    XLA spreads one cache-sized operation poorly over a CPU's cores; whole chunks spread well.
    """
    is_one_cpu = devices.count(chosen) == 1 and backend.is_cpu()
    return machine.workers() if is_one_cpu else devices.count(chosen)


def split_path(learners: list[int], points: int, replicates: int) -> list[list[int]]:
    """A path in equal parts, if its replicates cannot fill the cores. The last two may overlap."""
    parts = min(count(None), len(learners) // _LEAST_LEARNERS_IN_PART)
    if parts < 2 or len(learners) * points < _LEAST_FLOATS_TO_SPLIT or replicates > FEW_REPLICATES:
        return [learners]
    size = -(-len(learners) // parts)
    return [learners[: first + size][-size:] for first in range(0, len(learners), size)]


def run(reducer: Reducer, plan: Plan) -> PyTree:
    method = _at_once if plan.chunk == plan.replicates else _on_cores
    try:
        if plan.devices is None:
            return method(reducer, plan)
        if len(plan.devices) == 1:
            return devices.uncommitted(method(jax.device_put(reducer, plan.devices[0]), plan))
        return devices.uncommitted(_on_devices(reducer, plan))
    except _TooLarge as error:
        needed, available = error.args
    if plan.chunk == 1:
        raise ValueError(
            f"Even with one replicate at a time this needs {size_in_bytes(needed)}, and there is "
            f"room for {size_in_bytes(available)}. Use fewer rows, points or settings."
        )
    smaller = max(plan.chunk * available // needed // 2, 1)
    return run(reducer, dataclasses.replace(plan, chunk=smaller))


def program_of(reducer: Reducer, plan: Plan) -> jax.stages.Traced:
    """What `run` would compile for one device. The reducer's leaves may be mere shapes."""
    if plan.chunk == plan.replicates:
        return _one_chunk.trace(reducer, plan.replicates, plan.chunk)
    state = _start.trace(reducer, plan.span(count(None)) * plan.chunk).out_info
    return _program_for_cores().trace(reducer, plan.replicates, plan.chunk, state, 0, 0, 0)


def _program_for_cores() -> Any:
    return _ADVANCE[count(None) == machine.cores()]


class _TooLarge(Exception):
    """The bytes that a program needs, and those that there are."""


def _check_memory(program: Any, plan: Plan, shards: int, *arguments: PyTree) -> bool:
    """Raise if this host's `shards` would not fit. Else say whether they must take turns."""
    device = devices.local(plan.devices)[0] if plan.devices else None
    is_cpu = device.platform == "cpu" if device else backend.is_cpu()
    needs = memory.needs(program, (plan.chunk, plan.devices), *arguments)
    needed = needs.shared + needs.own * (shards if is_cpu else 1)
    available = memory.available(device)
    if devices.spans_hosts(plan.devices):  # all must shrink their chunks alike
        sizes = devices.from_all_hosts(np.array([needed, available], np.float32))
        needed, available = int(sizes[:, 0].max()), int(sizes[:, 1].min())
    if needed > available:
        raise _TooLarge(needed, available)
    return needs.turns and is_cpu


def _at_once(reducer: Reducer, plan: Plan) -> PyTree:
    arguments = reducer, plan.replicates, plan.chunk
    _check_memory(_one_chunk, plan, 1, *arguments)
    return jax.block_until_ready(_one_chunk(*arguments))


def _on_cores(reducer: Reducer, plan: Plan) -> PyTree:
    span = plan.span(count(None))
    firsts = range(0, plan.chunks, span)
    program = _program_for_cores()
    shards = _separate_shards(program, reducer, plan, firsts, span)
    arguments = reducer, plan.replicates, plan.chunk, shards[0].state, 0, 0, 0
    takes_turns = _check_memory(program, plan, len(shards), *arguments)
    states = drive(shards, plan, 1 if takes_turns else len(shards))
    return states[0] if len(states) == 1 else _merge_list(reducer, states)


def _separate_shards(
    program: Any, reducer: Reducer, plan: Plan, firsts: Sequence[int], span: int
) -> list[Shards]:
    step = functools.partial(program, reducer, plan.replicates, plan.chunk)
    return [Shards(step, _start(reducer, span * plan.chunk), [first], span) for first in firsts]


def _on_devices(reducer: Reducer, plan: Plan) -> PyTree:
    """Each host runs its own devices as one program, and waits for the others only at the end."""
    assert plan.devices is not None
    reducer, own = devices.own_copy(reducer), devices.local(plan.devices)
    span, chunk = plan.span(len(plan.devices)), plan.chunk
    firsts = [plan.devices.index(device) * span for device in own]
    program = _ADVANCE_EACH[len(own) >= machine.cores()]
    copies = jax.device_put(reducer, devices.everywhere(own))
    arguments = own, span, copies, plan.replicates, chunk
    states = _start_each(own, copies, span * chunk)
    if _check_memory(program, plan, len(own), *arguments, states, firsts[0], 0, 0):
        shards = _separate_shards(_ADVANCE[False], reducer, plan, firsts, span)
        state = _merge_list(reducer, drive(shards, plan, 1))
    else:
        shards = [Shards(functools.partial(program, *arguments), states, firsts, span)]
        state = _merge(copies, drive(shards, plan, 1)[0])
    if devices.spans_hosts(plan.devices):
        state = _merge(reducer, devices.from_all_hosts(state))
    return state


def _advance_each(
    own: Devices,
    span: int,
    reducer: Reducer,
    replicates: int,
    chunk: int,
    states: PyTree,
    *place: int,
) -> PyTree:
    def advance_one(shared: PyTree, shard: Any, state: PyTree) -> PyTree:
        reducer, replicates, span, (first, done, until) = shared
        return advance(reducer, replicates, chunk, state, first + shard * span, done, until)

    return devices.on_each(own, advance_one, (reducer, replicates, span, place), states)


# By whether the shards fill the machine.
_ADVANCE = {
    full: bare_jit(advance, serial=full, static_argnames="chunk", donate_argnames="state")
    for full in (False, True)
}
_ADVANCE_EACH = {
    full: bare_jit(_advance_each, serial=full, static_argnums=(0, 4), donate_argnums=5)
    for full in (False, True)
}


@functools.partial(bare_jit, static_argnames="chunk")
def _one_chunk(reducer: Reducer, replicates: int, chunk: int) -> PyTree:
    indices = jnp.arange(chunk)
    return reducer.update(reducer.init(chunk), indices, indices < replicates, jnp.zeros((), int))


@functools.partial(one_off_jit, static_argnames="size")
def _start(reducer: Reducer, size: int) -> PyTree:
    return reducer.init(size)


@functools.partial(jax.jit, static_argnames=["own", "size"])
def _start_each(own: Devices, reducer: Reducer, size: int) -> PyTree:
    return devices.on_each(own, lambda reducer, _: reducer.init(size), reducer)


@jax.jit
def _merge(reducer: Reducer, states: PyTree) -> PyTree:
    return reducer.merge(states)


@numpy_if_small
def _merge_list(reducer: Reducer, states: list[PyTree]) -> PyTree:
    return reducer.merge(jax.tree.map(lambda *leaves: xp.stack(leaves), *states))
