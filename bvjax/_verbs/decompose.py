"""`decompose`, `sweep` and `compare`: one run of several learners, told three ways."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import is_traced
from bvjax._base.pytree import signature
from bvjax._families.family import Family
from bvjax._host.messages import suggestion
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, as_learner
from bvjax._results.decomposition import Decomposition, pick, summarize
from bvjax._results.sweep import Sweep
from bvjax._results.terms import Repeats
from bvjax._sources.source import Sampler, Source, as_source
from bvjax._verbs.plan import RunOptions
from bvjax._verbs.run import Run

_MOST_SETTINGS = 20_000


@entry_point
def decompose(
    learner: Learner,
    source: Source,
    seeds: int = 1,
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    draws: int = 1,
    first: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Decomposition:
    """Split a learner's expected error into noise, bias² and variance.

    Args:
        learner: what is fitted to each training set.
        source: where training sets and scored points come from.
        seeds: fits to each training set. Several part the variance into that of each.
        key: the only source of randomness.
        replicates: the number of training sets.
        loss: the family whose deviance is split. By default the simulation's, else the
            learner's, else Gaussian.
        chunk: the most replicates that are fitted at once. It changes results only by rounding.
        devices: such as `jax.devices()`, to share out the replicates, across hosts too.
        draws: sets of outcomes on each redrawn design. Several part the variance into that of each.
        first: the number of the first replicate, for runs that `merge` will join.
        checkpoint: a file that is saved as the run goes, and from which the same call resumes.
    """
    pairs = [(as_learner(learner, "learner"), as_source(source, "source"))]
    run = Run(
        pairs, key, RunOptions(replicates, chunk, devices, first), loss, Repeats(seeds, draws)
    )
    return run.result(lambda stacked: summarize(pick(stacked, 0)), checkpoint)


@entry_point
def sweep(
    learner: Learner,
    source: Source,
    over: Mapping[str, Iterable[Any]],
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    seeds: int = 1,
    draws: int = 1,
    first: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Sweep:
    """`decompose` at each setting of the learner or the source, on the same training sets.

    `over` maps names to values. Several names make a grid, in which the last varies fastest.
    """
    learner, source = as_learner(learner, "learner"), as_source(source, "source")
    own, others = _grid_axes(over, learner, source)
    axes = {name: own.get(name) or others[name] for name in over}
    _require_few(math.prod(map(len, axes.values())))
    settings, pairs, sources = [], [], {}
    for place in itertools.product(*(range(len(values)) for values in axes.values())):
        setting = {name: axes[name][i] for name, i in zip(axes, place, strict=True)}
        where = tuple(i for name, i in zip(axes, place, strict=True) if name in others)
        if where not in sources:
            changes = {name: setting[name] for name in others}
            sources[where] = source.replace(**changes) if changes else source
        settings.append(setting)
        pairs.append((learner.replace(**{name: setting[name] for name in own}), sources[where]))
    run = Run(
        pairs, key, RunOptions(replicates, chunk, devices, first), loss, Repeats(seeds, draws)
    )
    return run.result(lambda stacked: Sweep.of(summarize(stacked), pairs, settings), checkpoint)


@entry_point
def compare(
    learners: Mapping[str, Learner | tuple[Learner, Source]],
    source: Source | None = None,
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    seeds: int = 1,
    draws: int = 1,
    first: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Sweep:
    """`decompose` for each of several named learners, on the same training sets.

    For models that read the same rows through different formulas, pass (learner, source) pairs
    as the values, and no `source`.
    """
    if not isinstance(learners, Mapping) or not learners:
        raise ValueError('`learners` must map names to learners, as in {"line": bv.Polynomial()}.')
    _require_few(len(learners))
    pairs = [_pair(one, source, f"learners[{name!r}]") for name, one in learners.items()]
    run = Run(
        pairs, key, RunOptions(replicates, chunk, devices, first), loss, Repeats(seeds, draws)
    )
    _require_same_rows(dict(zip(learners, run.samplers, strict=True)))
    settings = [{"name": name} for name in learners]
    pairs = [(own, pairs[0][1]) for own, _ in pairs]
    return run.result(lambda stacked: Sweep.of(summarize(stacked), pairs, settings), checkpoint)


def _pair(value: object, source: Source | None, name: str) -> tuple[Learner, Source]:
    if isinstance(value, tuple) and len(value) == 2 and source is None:
        return as_learner(value[0], f"{name}[0]"), as_source(value[1], f"{name}[1]")
    if isinstance(value, tuple) or source is None:
        raise ValueError(f"Pass one `source` for all, or else a (learner, source) pair as {name}.")
    return as_learner(value, name), as_source(source, "source")


def _require_same_rows(samplers: Mapping[str, Sampler]) -> None:
    """Differences are paired only if the sources draw and score the same rows."""
    (name, first), *others = samplers.items()
    for other, sampler in (each for each in others if each[1] is not first):
        rows = [own.rows_drawn() for own in (first, sampler)]
        is_same = type(first) is type(sampler) and signature(rows[0]) == signature(rows[1])
        if is_same and not is_traced(rows):
            leaves = zip(*map(jax.tree.leaves, rows), strict=True)
            is_same = all(np.array_equal(a, b, equal_nan=True) for a, b in leaves)
        if not is_same:
            raise ValueError(
                f"The sources of {name!r} and {other!r} differ in their kind, folds or rows: `y`, "
                "`weight` and `groups` must be equal. Make both from one frame, split by one key."
            )


def _grid_axes(
    over: Mapping[str, Iterable[Any]], learner: Learner, source: Source
) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
    """The values to try for settings of the learner, and for those of the source."""
    if not isinstance(over, Mapping) or not over:
        raise ValueError('`over` must map settings to values, as in {"degree": range(1, 11)}.')
    own, others = learner.setting_names(), source.setting_names()
    axes: tuple[dict[str, list[Any]], dict[str, list[Any]]] = ({}, {})
    for name, values in over.items():
        if name not in own + others:
            raise ValueError(
                f"Neither {type(learner).__name__} nor the source has a setting {name!r}. "
                + suggestion(name, own + others)
            )
        if isinstance(values, str) or not np.iterable(values) or not (values := _listed(values)):
            raise ValueError(f"`over[{name!r}]` must be a list of one or more values.")
        axes[name not in own][name] = values
    return axes


def _listed(values: Any) -> list[Any]:
    is_plain = isinstance(values, np.ndarray | Array) and values.ndim == 1
    values = values[: _MOST_SETTINGS + 1].tolist() if is_plain and not is_traced(values) else values
    return list(itertools.islice(values, _MOST_SETTINGS + 1))


def _require_few(settings: int) -> None:
    if settings > _MOST_SETTINGS:
        raise ValueError(
            f"A sweep takes at most {_MOST_SETTINGS:,} settings. Use a coarser grid, or bv.tune."
        )
