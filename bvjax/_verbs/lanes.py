"""A bare run: a lane on each core, or on each device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bvjax._core import backend
from bvjax._core.compiling import bare_jit, minor_jit
from bvjax._host import machine
from bvjax._host.messages import size_in_bytes
from bvjax._verbs import devices, room
from bvjax._verbs.driving import Lanes, drive
from bvjax._verbs.job import Job, Schedule, advance


def count(chosen: tuple[Any, ...] | None) -> int:
    """How many runs of chunks go side by side.

    XLA spreads one cache-sized operation poorly over a CPU's cores; whole chunks spread well.
    """
    is_one_cpu = devices.count(chosen) == 1 and backend.is_cpu()
    return machine.workers() if is_one_cpu else devices.count(chosen)


def run(job: Job, schedule: Schedule) -> Any:
    method = _at_once if schedule.chunk == schedule.replicates else _on_cores
    try:
        if schedule.devices is None:
            return method(job, schedule)
        if len(schedule.devices) == 1:
            return devices.uncommitted(method(jax.device_put(job, schedule.devices[0]), schedule))
        return devices.uncommitted(_on_devices(job, schedule))
    except _TooLarge as error:
        needed, available = error.args
    if schedule.chunk == 1:
        raise ValueError(
            f"Even with one replicate at a time this needs {size_in_bytes(needed)}, and there is "
            f"room for {size_in_bytes(available)}. Use fewer rows, points or settings."
        )
    smaller = max(schedule.chunk * available // needed // 2, 1)
    return run(job, dataclasses.replace(schedule, chunk=smaller))


class _TooLarge(Exception):
    """The bytes that a program needs, and those that there are."""


def _vet(program: Any, schedule: Schedule, lanes: int, *arguments: Any) -> bool:
    """Raise if this host's `lanes` would not fit. Else say whether they must take turns."""
    device = devices.local(schedule.devices)[0] if schedule.devices else None
    is_cpu = device.platform == "cpu" if device else backend.is_cpu()
    needs = room.needs(program, (schedule.chunk, schedule.devices), *arguments)
    needed, available = needs.shared + needs.own * (lanes if is_cpu else 1), room.available(device)
    if devices.spans_hosts(schedule.devices):  # all must shrink their chunks alike
        sizes = devices.from_all_hosts(np.array([needed, available], np.float32))
        needed, available = int(sizes[:, 0].max()), int(sizes[:, 1].min())
    if needed > available:
        raise _TooLarge(needed, available)
    return needs.turns and is_cpu


def _at_once(job: Job, schedule: Schedule) -> Any:
    arguments = job, schedule.replicates, schedule.chunk
    _vet(_one_chunk, schedule, 1, *arguments)
    return jax.block_until_ready(_one_chunk(*arguments))


def _on_cores(job: Job, schedule: Schedule) -> Any:
    span = schedule.span(count(None))
    firsts = range(0, schedule.chunks, span)
    program = _ADVANCE[count(None) == machine.cores()]
    lanes = _separate_lanes(program, job, schedule, firsts, span)
    arguments = job, schedule.replicates, schedule.chunk, lanes[0].state, 0, 0, 0
    takes_turns = _vet(program, schedule, len(lanes), *arguments)
    states = drive(lanes, schedule, 1 if takes_turns else len(lanes))
    return states[0] if len(states) == 1 else _merge_list(job, states)


def _separate_lanes(
    program: Any, job: Job, schedule: Schedule, firsts: Sequence[int], span: int
) -> list[Lanes]:
    step = functools.partial(program, job, schedule.replicates, schedule.chunk)
    return [Lanes(step, _start(job, span * schedule.chunk), [first], span) for first in firsts]


def _on_devices(job: Job, schedule: Schedule) -> Any:
    """Each host runs its own devices as one program, and waits for the others only at the end."""
    assert schedule.devices is not None
    job, own = devices.own_copy(job), devices.local(schedule.devices)
    span, chunk = schedule.span(len(schedule.devices)), schedule.chunk
    firsts = [schedule.devices.index(device) * span for device in own]
    program = _ADVANCE_EACH[len(own) >= machine.cores()]
    copies = jax.device_put(job, devices.everywhere(own))
    arguments = own, span, copies, schedule.replicates, chunk
    states = _start_each(own, copies, span * chunk)
    if _vet(program, schedule, len(own), *arguments, states, firsts[0], 0, 0):
        lanes = _separate_lanes(_ADVANCE[False], job, schedule, firsts, span)
        state = _merge_list(job, drive(lanes, schedule, 1))
    else:
        lanes = [Lanes(functools.partial(program, *arguments), states, firsts, span)]
        state = _merge(copies, drive(lanes, schedule, 1)[0])
    if devices.spans_hosts(schedule.devices):
        state = _merge(job, devices.from_all_hosts(state))
    return state


def _advance_each(
    own: tuple[Any, ...], span: int, job: Job, replicates: int, chunk: int, states: Any, *place: int
) -> Any:
    def advance_one(shared: Any, lane: Any, state: Any) -> Any:
        job, replicates, span, (first, done, until) = shared
        return advance(job, replicates, chunk, state, first + lane * span, done, until)

    return devices.on_each(own, advance_one, (job, replicates, span, place), states)


# By whether the lanes fill the machine.
_ADVANCE = {
    full: bare_jit(advance, serial=full, static_argnames="chunk", donate_argnames="state")
    for full in (False, True)
}
_ADVANCE_EACH = {
    full: bare_jit(_advance_each, serial=full, static_argnums=(0, 4), donate_argnums=5)
    for full in (False, True)
}


@functools.partial(bare_jit, static_argnames="chunk")
def _one_chunk(job: Job, replicates: int, chunk: int) -> Any:
    indices = jnp.arange(chunk)
    return job.step(job.start(chunk), indices, indices < replicates, jnp.zeros((), int))


@functools.partial(minor_jit, static_argnames="size")
def _start(job: Job, size: int) -> Any:
    return job.start(size)


@functools.partial(jax.jit, static_argnames=["own", "size"])
def _start_each(own: tuple[Any, ...], job: Job, size: int) -> Any:
    return devices.on_each(own, lambda job, _: job.start(size), job)


@jax.jit
def _merge(job: Job, states: Any) -> Any:
    return job.merge(states)


@minor_jit
def _merge_list(job: Job, states: list[Any]) -> Any:
    return job.merge(jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
