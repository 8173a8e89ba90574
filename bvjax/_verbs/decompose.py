"""`decompose`, `sweep` and `compare`: one run of several learners, told three ways."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import as_count, is_traced
from bvjax._base.namespace import xp
from bvjax._core.functions import current
from bvjax._families.family import Family
from bvjax._host.messages import suggestion
from bvjax._kernels.compiling import is_transformed, numpy_if_small
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, as_learner
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition, pick, summarize
from bvjax._results.sweep import Sweep
from bvjax._results.terms import Statistics
from bvjax._sources.source import Source, as_source
from bvjax._verbs import one_fit
from bvjax._verbs.plan import RunOptions, Streams, loss_of
from bvjax._verbs.study import Study, shared_among_cores, statistics_of

_MOST_SETTINGS = 20_000
_MOST_SEEDS = 10_000
_STUDIES_AT_ONCE = 4  # between which old programs may be dropped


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
    """
    pairs = [(as_learner(learner, "learner"), as_source(source, "source"))]
    stacked = run_pairs(pairs, key, RunOptions(replicates, chunk, devices), loss, seeds)
    result = summarize(pick(stacked, 0))
    describe.warn_of_failures(result)
    return result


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
    stacked = summarize(run_pairs(pairs, key, RunOptions(replicates, chunk, devices), loss, seeds))
    result = Sweep.of(stacked, pairs, settings)
    describe.warn_of_failures(result)
    return result


@entry_point
def compare(
    learners: Mapping[str, Learner],
    source: Source,
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    seeds: int = 1,
) -> Sweep:
    """`decompose` for each of several named learners, on the same training sets."""
    if not isinstance(learners, Mapping) or not learners:
        raise ValueError('`learners` must map names to learners, as in {"line": bv.Polynomial()}.')
    source = as_source(source, "source")
    _require_few(len(learners))
    pairs = [(as_learner(one, f"learners[{name!r}]"), source) for name, one in learners.items()]
    stacked = summarize(run_pairs(pairs, key, RunOptions(replicates, chunk, devices), loss, seeds))
    result = Sweep.of(stacked, pairs, [{"name": name} for name in learners])
    describe.warn_of_failures(result)
    return result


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


def run_pairs(
    pairs: Sequence[tuple[Learner, Source]],
    key: Array,
    options: RunOptions,
    loss: Family | None,
    seeds: int,
) -> Statistics:
    """The statistics of each pair, stacked. Learners that can share work run together."""
    streams, loss = Streams.of(key), loss_of(pairs, loss)
    seeds = as_count(seeds, "seeds", least=1, most=_MOST_SEEDS)
    fitted = current([learner for learner, _ in pairs])
    sources = {id(source): source for _, source in pairs}
    samplers = {tag: source.sampler(streams.test_key) for tag, source in sources.items()}
    if all(own.takes_padding for own in fitted) and not is_transformed((fitted, samplers, key)):
        first, *_ = each = list(samplers.values())
        samplers = dict(zip(samplers, first.alike(each, options.count(first, 2)), strict=True))
    if any(sampler.criterion for sampler in samplers.values()):
        each = [samplers[id(source)] for _, source in pairs]
        parts = [one_fit.statistics(*own, loss, seeds) for own in zip(fitted, each, strict=True)]
        return _interleave(parts, [[place] for place in range(len(parts))])
    paths: dict[tuple[int, Hashable], list[int]] = {}
    for place, (learner, (_, source)) in enumerate(zip(fitted, pairs, strict=True)):
        paths.setdefault((id(source), learner.path_key()), []).append(place)
    shares = [
        (samplers[tag], share)
        for (tag, _), places in paths.items()
        for share in shared_among_cores(places, fitted[places[0]], samplers[tag], options)
    ]
    studies = [
        Study.of([fitted[i] for i in places], sampler, loss, streams, options, seeds)
        for sampler, places in shares
    ]
    batches = itertools.batched(studies, _STUDIES_AT_ONCE, strict=False)
    parts = [part for batch in batches for part in statistics_of(batch)]
    return parts[0] if len(parts) == 1 else _interleave(parts, [places for _, places in shares])


def _interleave(parts: list[Statistics], places: list[list[int]]) -> Statistics:
    shapes = (tuple(leaf.shape[1:] for leaf in jax.tree.leaves(part)) for part in parts)
    if len(set(zip(map(jax.tree.structure, parts), shapes, strict=True))) > 1:
        raise ValueError(
            "These settings differ in their scored points or in which terms can be known. "
            "Give them one `test`, or pass loss=bv.Gaussian()."
        )
    return _in_order(parts, np.unique(np.concatenate(places), return_index=True)[1])


@numpy_if_small
def _in_order(parts: list[Statistics], order: Array) -> Statistics:
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves)[order], *parts)
