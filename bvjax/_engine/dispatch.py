"""Advancing shards in short dispatches, so that a run can report and be stopped."""

import concurrent.futures
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from bvjax._engine.reducer import Plan
from bvjax._engine.threads import submit
from bvjax._host import machine
from bvjax._host.progress import progress_bar

_SECONDS_PER_DISPATCH = 0.5  # how long progress and Ctrl-C may wait


@dataclasses.dataclass
class Shards:
    """Shards of `span` chunks that one program advances together, from chunks `firsts`."""

    advance: Callable[[PyTree, int, int, int], Any]
    state: PyTree
    firsts: list[int]
    span: int

    def finished(self, plan: Plan, chunks: int) -> int:
        """How many wanted replicates these shards have run after so many chunks."""
        left = (plan.replicates - first * plan.chunk for first in self.firsts)
        return sum(min(max(each, 0), chunks * plan.chunk) for each in left)

    def run(self, plan: Plan, report: Callable[[int], PyTree], stop: threading.Event) -> PyTree:
        state, done, stride = self.state, 0, 1
        length = min(self.span, plan.chunks - self.firsts[0])
        while done < length and not stop.is_set():
            began, until = time.perf_counter(), min(done + stride, length)
            state = jax.block_until_ready(self.advance(state, self.firsts[0], done, until))
            report(self.finished(plan, until) - self.finished(plan, done))
            pace = (time.perf_counter() - began) / (until - done)
            done, stride = until, max(int(_SECONDS_PER_DISPATCH / pace), 1)
        return state


def drive(shards: list[Shards], plan: Plan, threads: int) -> list[PyTree]:
    """The final states. The main thread only waits, so it is always free to take a Ctrl-C."""
    stop = threading.Event()
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    total = sum(each.finished(plan, each.span) for each in shards)
    with progress_bar(total, "replicates") as report:
        try:
            futures = [
                submit(pool, functools.partial(each.run, plan, report, stop)) for each in shards
            ]
            while (waited := concurrent.futures.wait(futures, _SECONDS_PER_DISPATCH)).not_done:
                for future in waited.done:
                    future.result()  # one shard's error ends them all
                machine.release_freed_memory()
            return [future.result() for future in futures]
        finally:
            stop.set()
            pool.shutdown(wait=False)
