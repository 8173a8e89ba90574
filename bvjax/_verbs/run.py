"""One run of several learners, each on its source."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from itertools import batched

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import float_type
from bvjax._base.deferred import Deferred
from bvjax._base.namespace import xp
from bvjax._core import functions
from bvjax._core.digest import digest
from bvjax._engine import devices, shards
from bvjax._families.family import Family
from bvjax._kernels.compiling import is_transformed, numpy_if_small
from bvjax._learners.learner import Learner
from bvjax._results import failures, storage
from bvjax._results.decomposition import Origin, Result
from bvjax._results.terms import Repeats, Statistics
from bvjax._sources.source import Sampler, Source
from bvjax._verbs import one_fit
from bvjax._verbs.checkpoint import run_with_checkpoints
from bvjax._verbs.checks import loss_of
from bvjax._verbs.plan import RunOptions
from bvjax._verbs.scaled import first_predictions, on_one_scale
from bvjax._verbs.streams import Streams
from bvjax._verbs.study import Study, shared_among_cores, statistics_of

_STUDIES_AT_ONCE = 4  # between which old programs may be dropped


class Run:
    """Learners that can share work run together."""

    def __init__(
        self,
        pairs: Sequence[tuple[Learner, Source]],
        key: Array,
        options: RunOptions,
        loss: Family | None,
        repeats: Repeats,
    ) -> None:
        self.options, self.repeats, self.streams = options, repeats.checked(), Streams.of(key)
        sources = {id(source): source for _, source in pairs}
        samplers = {tag: source.sampler(self.streams.test_key) for tag, source in sources.items()}
        self.samplers = [samplers[id(source)] for _, source in pairs]
        learners, loss = functions.current([learner for learner, _ in pairs]), loss_of(pairs, loss)
        self.learners, self.loss = on_one_scale(learners, self.samplers[0], loss)
        self.is_bare = not is_transformed((self.learners, samplers, key))

    def result[R: Result](
        self, present: Callable[[Statistics], R], checkpoint: str | os.PathLike[str] | None = None
    ) -> R:
        """`present` makes it from the statistics of each pair, stacked."""
        first, has_folds = self.options.first, any(own.partitions for own in self.samplers)
        wanted = range(first, first + self.options.count(self.samplers[0], least=2))
        parts = self.learners, self.samplers, self.streams.data_key, self.loss, self.repeats
        early = [_early_digest(own) if self.is_bare else None for own in self.learners]
        work = Deferred(functools.partial(_work, early, *parts))
        if checkpoint is None:
            origin = Origin(work, ((wanted.start, wanted.stop),))
            result = present(self.statistics()).made_by(
                origin if self.is_bare and not has_folds else None
            )
        else:
            self._require_resumable(has_folds)
            self.options = dataclasses.replace(self.options, is_checkpointed=True)
            unit = 2 * shards.count(self._studies[0][0].plan.devices)
            unit *= max(study.plan.chunk for study, _ in self._studies)
            result = run_with_checkpoints(checkpoint, self.statistics, present, work, wanted, unit)
        failures.warn_of_failures(result)
        return result

    def statistics(self, first: int | None = None, count: int | None = None) -> Statistics:
        """Of all the replicates, or else of `count` from the `first`."""
        if any(sampler.criterion for sampler in self.samplers):
            pairs = zip(self.learners, self.samplers, strict=True)
            parts = [one_fit.statistics(*pair, self.loss, self.repeats) for pair in pairs]
            return _interleave(parts, [[place] for place in range(len(parts))])
        studies, places = zip(*self._studies, strict=True)
        batches = batched(studies, _STUDIES_AT_ONCE, strict=False)
        parts = [part for batch in batches for part in statistics_of(batch, first, count)]
        return parts[0] if len(parts) == 1 else _interleave(parts, places)

    @functools.cached_property
    def _studies(self) -> list[tuple[Study, list[int]]]:
        """With the places of their learners."""
        learners, options = self.learners, self.options
        samplers = {id(sampler): sampler for sampler in self.samplers}
        if self.is_bare and all(own.takes_padding for own in learners):
            first, *_ = each = list(samplers.values())
            samplers = dict(zip(samplers, first.alike(each, options.count(first, 2)), strict=True))
        paths: dict[tuple[int, Hashable], list[int]] = {}
        for place, (learner, sampler) in enumerate(zip(learners, self.samplers, strict=True)):
            paths.setdefault((id(sampler), learner.path_key()), []).append(place)
        common = self.loss, self.streams, options, self.repeats
        return [
            (Study.of([learners[i] for i in share], samplers[tag], *common), share)
            for (tag, _), places in paths.items()
            for share in shared_among_cores(places, learners[places[0]], samplers[tag], options)
        ]

    def _require_resumable(self, has_folds: bool) -> None:
        storage.encoded(self.loss, [])  # raises for a loss that a file cannot hold
        if has_folds or not self.is_bare:
            raise ValueError("`checkpoint` needs a bare call, on a source other than folds.")
        if devices.spans_hosts(devices.as_devices(self.options.devices)):
            raise ValueError(
                "`checkpoint` is for one process. Give each host its own `first` and file, and "
                "join them with bv.merge."
            )


def _early_digest(learner: Learner) -> str | None:
    """For one that may run Python on the host: no later trace would show what that has read."""
    return None if learner.takes_padding or functions.are_in(learner) else digest(learner)


def _work(
    early: list[str | None],
    learners: list[Learner],
    samplers: list[Sampler],
    key: Array,
    *rest: object,
) -> list[str] | None:
    """For each learner, a digest of all that decides its replicates."""
    if functions.have_changed(learners):
        return None
    distinct = {id(own): own for own in samplers}
    shared = {tag: digest((own, key, rest, float_type())) for tag, own in distinct.items()}

    def of_pair(known: str | None, learner: Learner, sampler: Sampler) -> str:
        use = functools.partial(first_predictions, sampler=sampler, key=key)
        return digest((known or functions.traced_afresh(learner, use), shared[id(sampler)]))

    return list(map(of_pair, early, learners, samplers, strict=True))


def _interleave(parts: list[Statistics], places: Sequence[list[int]]) -> Statistics:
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
