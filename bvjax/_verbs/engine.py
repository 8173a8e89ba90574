"""The replicate engine: it folds a job over chunks of replicates, and knows nothing else of it."""

import functools
from typing import Any

import jax
from jax import Array

from bvjax._core import tangents
from bvjax._core.arrays import is_traced
from bvjax._core.compiling import is_transformed
from bvjax._core.pytree import evolve
from bvjax._verbs import devices, lanes
from bvjax._verbs.job import Job, Schedule, advance


def run(job: Job, schedule: Schedule) -> Any:
    """The job's state after all the replicates."""
    if is_traced(job):
        return _run_differentiably(job, schedule)
    if is_transformed(job):
        return _run_traced(job, schedule)
    with jax.core.eval_context():  # as in a derivative rule, whose arguments are concrete
        return lanes.run(job, schedule)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _run_differentiably(job: Job, schedule: Schedule) -> Any:
    return (_run_traced if is_traced(job) else run)(job, schedule)


@functools.partial(_run_differentiably.defjvp, symbolic_zeros=True)
def _run_jvp(schedule: Schedule, primals: tuple[Job], changes: Any) -> tuple[Any, Any]:
    """The value has a run of its own, for the reason that `tangents.intact` gives."""
    (job,), moving = primals, tangents.moving(changes)
    state = run(job, schedule)
    if (part := job.differentiable_part(state)) is None:
        return state, _change(job, moving, schedule)
    still = jax.tree.map(tangents.zero_tangent, state)
    return state, evolve(still, **_change(part, moving, schedule))


@functools.partial(jax.jit, static_argnames="schedule")
def _change(job: Job, moving: dict[int, Array], schedule: Schedule) -> Any:
    return tangents.change_in(lambda job: _run_traced(job, schedule), job, moving)


@functools.partial(jax.jit, static_argnames="schedule")
def _run_traced(job: Job, schedule: Schedule) -> Any:
    chunk, span = schedule.chunk, schedule.span(devices.count(schedule.devices))

    def run_lane(job: Job, lane: Any) -> Any:
        state = job.start(span * chunk)
        return advance(job, schedule.replicates, chunk, state, lane * span, 0, span)

    if schedule.devices is None:
        return run_lane(job, 0)
    merged = job.merge(devices.on_each(schedule.devices, run_lane, job))
    return jax.lax.with_sharding_constraint(merged, devices.everywhere(schedule.devices))
