"""The replicate engine: it folds a job over chunks of replicates, and knows nothing else of it."""

import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from bvjax._core import tangents
from bvjax._core.arrays import is_traced
from bvjax._core.compiling import is_transformed, wide_jit
from bvjax._core.pytree import Pytree, signature
from bvjax._host import machine
from bvjax._host.progress import progress_bar

_SECONDS_PER_DISPATCH = 0.2  # how long progress and Ctrl-C may wait
_MOST_LANES = 8
_LAPACK = {
    "cholesky",
    "eig",
    "eigh",
    "geqrf",
    "geqp3",
    "lu",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
}


class Job(Pytree):
    """Work on numbered replicates. Its state must not depend on how they are chunked."""

    def start(self, size: int) -> Any:
        """The state before any of `size` replicates."""
        raise NotImplementedError

    def step(self, state: Any, indices: Array, wanted: Array, place: Array) -> Any:
        """Take in a chunk, of which only some are `wanted`. It follows `place` earlier ones."""
        raise NotImplementedError

    def merge(self, earlier: Any, later: Any) -> Any:
        raise NotImplementedError

    def change(self, state: Any, moving: dict[int, Array], replicates: int, chunk: int) -> Any:
        """The change in the final `state` when the leaves of these numbers move."""
        return _change(self, moving, replicates, chunk)


class Sum(Job):
    """A job whose state is a sum over chunks. Under `grad`, no such state need be kept."""

    def summand(self, indices: Array, wanted: Array) -> Any:
        raise NotImplementedError

    def start(self, size: int) -> Any:
        shapes = jax.eval_shape(self.summand, jnp.zeros(1, int), jnp.ones(1, bool))
        return jax.tree.map(jnp.zeros_like, shapes)

    def step(self, state: Any, indices: Array, wanted: Array, place: Array) -> Any:
        return self.merge(state, self.summand(indices, wanted))

    def merge(self, earlier: Any, later: Any) -> Any:
        return jax.tree.map(jnp.add, earlier, later)


def lanes() -> int:
    """How many runs of chunks go side by side.

    XLA spreads one cache-sized operation poorly over a CPU's cores; whole chunks spread well.
    """
    return min(machine.cores(), _MOST_LANES) if jax.default_backend() == "cpu" else 1


def run(job: Job, replicates: int, chunk: int) -> Any:
    """The job's state after replicates 0 to `replicates` − 1, taken `chunk` at a time."""
    if is_traced(job):
        return _run_differentiably(job, replicates, chunk)
    if is_transformed(job):
        return _run_traced(job, replicates, chunk)
    if replicates <= chunk:
        return jax.block_until_ready(_run_whole(job, replicates, chunk))
    return _run_in_lanes(job, replicates, chunk)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _run_differentiably(job: Job, replicates: int, chunk: int) -> Any:
    return (_run_traced if is_traced(job) else run)(job, replicates, chunk)


@functools.partial(_run_differentiably.defjvp, symbolic_zeros=True)
def _run_jvp(replicates: int, chunk: int, primals: tuple[Job], changes: Any) -> tuple[Any, Any]:
    """The value has a run of its own, for the reason that `tangents.intact` gives."""
    state = run(primals[0], replicates, chunk)
    return state, primals[0].change(state, tangents.moving(changes), replicates, chunk)


@functools.partial(jax.jit, static_argnames=["replicates", "chunk"])
def _change(job: Job, moving: dict[int, Array], replicates: int, chunk: int) -> Any:
    return tangents.change_in(lambda job: _run_traced(job, replicates, chunk), job, moving)


def _run_in_lanes(job: Job, replicates: int, chunk: int) -> Any:
    chunks = -(-replicates // chunk)
    span = -(-chunks // lanes())
    starts = range(0, chunks, span)
    stop = threading.Event()
    with progress_bar(replicates, "replicates") as report:

        def run_lane(start: int, state: Any) -> Any:
            done, stride, length = 0, 1, min(span, chunks - start)
            while done < length and not stop.is_set():
                began, until = time.perf_counter(), min(done + stride, length)
                state = jax.block_until_ready(advance(state, start, done, until))
                report(min((start + until) * chunk, replicates) - (start + done) * chunk)
                pace = (time.perf_counter() - began) / (until - done)
                done, stride = until, max(int(_SECONDS_PER_DISPATCH / pace), 1)
            return state

        program = _ADVANCE[len(starts) == machine.cores()]
        advance = functools.partial(program, job, replicates, chunk)
        states = [_start(job, span * chunk) for _ in starts]
        if not (known := _facts_about(signature(job), chunk, span)):
            # A run of no chunks compiles here, once, rather than in every lane.
            states[0] = advance(states[0], 0, 0, 0)
            traced = program.trace(job, replicates, chunk, states[0], 0, 0, 0)
            known["must take turns"] = _has_batched_lapack(traced.jaxpr.jaxpr)
        threads = 1 if known["must take turns"] else len(starts)
        states = _in_threads(run_lane, list(zip(starts, states, strict=True)), threads, stop)
    return states[0] if len(states) == 1 else _merge(job, states)


@functools.lru_cache(maxsize=256)
def _facts_about(*kind: Any) -> dict[str, bool]:
    """Empty until a job of this kind has been compiled."""
    return {}


def _has_batched_lapack(jaxpr: Any) -> bool:
    """Such a call, from a user's function, waits for XLA's threads: two at once can deadlock."""
    calls = (equation for equation in jaxpr.eqns if equation.primitive.name in _LAPACK)
    found = any(equation.invars[0].aval.ndim > 2 for equation in calls)
    return found or any(map(_has_batched_lapack, core.subjaxprs(jaxpr)))


def _in_threads(
    work: Callable[..., Any], tasks: list[Any], threads: int, stop: threading.Event
) -> list[Any]:
    x64 = jax.config.read("jax_enable_x64")

    def in_thread(task: Any) -> Any:
        with jax.enable_x64(x64):  # a context that the caller set does not reach new threads
            return work(*task)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        try:
            futures = [pool.submit(in_thread, task) for task in tasks]
            while (waited := concurrent.futures.wait(futures, _SECONDS_PER_DISPATCH)).not_done:
                for future in waited.done:
                    future.result()  # one lane's error ends them all
                machine.release_freed_memory()
            return [future.result() for future in futures]
        finally:
            stop.set()


def _advance(
    job: Job, replicates: int, chunk: int, state: Any, start: int, done: int, until: int
) -> Any:
    """Take a lane, whose first chunk is number `start`, from `done` chunks to `until`."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(number: Array, state: Any) -> Any:
        indices = (start + number) * chunk + jnp.arange(chunk)
        return job.step(state, indices, indices < replicates, number * chunk)

    return lax.fori_loop(done, until, step, state)


# By whether the lanes fill the machine.
_ADVANCE = {
    full: wide_jit(_advance, serial=full, static_argnames="chunk", donate_argnames="state")
    for full in (False, True)
}


@functools.partial(wide_jit, static_argnames="chunk")
def _run_whole(job: Job, replicates: int, chunk: int) -> Any:
    indices = jnp.arange(chunk)
    return job.step(job.start(chunk), indices, indices < replicates, jnp.zeros((), int))


@functools.partial(jax.jit, static_argnames=["replicates", "chunk"])
def _run_traced(job: Job, replicates: int, chunk: int) -> Any:
    chunks = -(-replicates // chunk)
    return _advance(job, replicates, chunk, job.start(chunks * chunk), 0, 0, chunks)


@functools.partial(jax.jit, static_argnames="size")
def _start(job: Job, size: int) -> Any:
    return job.start(size)


@jax.jit
def _merge(job: Job, states: list[Any]) -> Any:
    return functools.reduce(job.merge, states)
