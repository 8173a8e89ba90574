"""A run in segments, whose result so far is kept in a file."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import jax

from bvjax._base.deferred import Deferred
from bvjax._host import drafts
from bvjax._host.messages import warn
from bvjax._host.progress import progress_bar
from bvjax._results import storage
from bvjax._results.decomposition import Origin, Result
from bvjax._results.merging import joined
from bvjax._results.terms import Statistics

_LEAST_SECONDS = 20.0  # of a segment, or half of that; starting one leaves cores idle for a moment
_WORK_PER_OVERHEAD = 150


def run_with_checkpoints[R: Result](
    path: str | os.PathLike[str],
    run: Callable[[int, int], Statistics],
    present: Callable[[Statistics], R],
    work: Deferred[list[str] | None],
    wanted: range,
    unit: int,
) -> R:
    """`run(first, count)` over the `wanted` replicates that the file lacks, by whole `unit`s."""
    found, done = _resumed(path := Path(path), work, wanted)
    size, saved, due = unit, done, 0.0

    def result() -> R:
        assert found is not None
        return present(found).made_by(Origin(work, ((wanted.start, done),)))

    def write() -> float:
        nonlocal saved
        began = time.perf_counter()
        try:
            storage.save(path, result())
            saved = done
        except OSError as error:
            warn(f"Cannot write the checkpoint {path} ({error.strerror}). The run goes on.")
        return time.perf_counter() - began

    try:
        with progress_bar(wanted.stop - done, "replicates") as report:
            while (count := min(size, wanted.stop - done)) > 0:
                began, part = time.perf_counter(), run(done, count)
                ran = time.perf_counter()
                found, done = part if found is None else joined([found, part]), done + count
                goal = max(_LEAST_SECONDS, _WORK_PER_OVERHEAD * (time.perf_counter() - ran))
                size *= 2 ** min(max(int(goal / (ran - began)).bit_length() - 1, 0), 4)
                report(count)
                if ran >= due:
                    due = ran + _WORK_PER_OVERHEAD * write()
    finally:
        if done > saved:
            write()
    return result()


def _resumed(
    path: Path, work: Deferred[list[str] | None], wanted: range
) -> tuple[Statistics | None, int]:
    drafts.require_writable(path, "`checkpoint`")
    digests = work.value  # found now, or the first write would seem slow and put off the next
    if not path.exists():
        return None, wanted.start
    origin = (stored := storage.load(path)).origin
    if origin is None or origin.work.value != digests:
        raise ValueError(
            f"{path} is from other work: its key, precision, loss, settings, data or functions "
            "differ. Pass another `checkpoint`, or remove that file."
        )
    done = wanted.start + sum(stop - first for first, stop in origin.spans)
    if (origin.spans[0][0], origin.spans[-1][1]) != (wanted.start, done) or done > wanted.stop:
        raise ValueError(
            f"{path} holds replicates from {origin.spans[0][0]:,} up to {origin.spans[-1][1]:,}, "
            "which are not the first of those asked for. Match `first`, ask for more "
            "`replicates`, or pass another `checkpoint`."
        )
    is_stacked = stored.failed.ndim > 0
    return jax.tree.map(lambda leaf: leaf if is_stacked else leaf[None], stored._statistics), done
