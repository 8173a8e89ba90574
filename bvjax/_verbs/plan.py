"""From the keywords of a verb to the plan of its run."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from bvjax._base.arrays import as_count
from bvjax._core.moments import GROUPS
from bvjax._engine import devices, shards
from bvjax._engine.chunks import Workload, plan_run
from bvjax._engine.reducer import Plan
from bvjax._families.family import Family
from bvjax._families.scales import Votes
from bvjax._kernels.compiling import is_transformed
from bvjax._learners.learner import Learner
from bvjax._sources.source import Sampler
from bvjax._verbs.streams import Streams

MOST_REPLICATES = 10**8  # beyond it, float32 sums would stop growing
_LEAST_CHUNKS_TO_CHECKPOINT = 16


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The caller's keywords on the size of a run, as yet unchecked."""

    replicates: int
    chunk: int | None
    devices: Sequence[jax.Device] | None
    first: int = 0
    is_checkpointed: bool = False

    def count(self, sampler: Sampler, least: int = 1) -> int:
        as_count(self.first, "first", least=0, most=10 * MOST_REPLICATES)
        if sampler.partitions is not None:
            if self.first:
                raise ValueError(
                    "Folds are all run at once, so they take no `first`. Use `repeats`."
                )
            return math.prod(sampler.partitions)
        return as_count(self.replicates, "replicates", least)

    def plan(
        self,
        learner: Learner,
        sampler: Sampler,
        streams: Streams,
        loss: Family | None,
        predictions: int = 0,
    ) -> Plan:
        """For replicates that each keep so many `predictions` until their chunk is summed."""
        if (count := self.count(sampler)) > MOST_REPLICATES:
            raise ValueError(f"`replicates` can be at most {MOST_REPLICATES:,}, not {count:,}.")
        chosen, inputs = devices.as_devices(self.devices), (learner, sampler, streams)
        # Spare replicates pay only where a bare study may be run again with another count.
        count_may_change = (
            predictions > 0 and sampler.partitions is None and not is_transformed(inputs)
        )
        work = Workload(
            sampler.drawn_floats,
            predictions,
            columns=math.prod(sampler.test.x.shape[1:]),
            shares_design=sampler.pooled is not None,
            is_simulated=sampler.knows_truth,
            batch_size=learner.batch_size,
            may_pad=learner.takes_padding and count_may_change,
        )
        chunk = None if self.chunk is None else as_count(self.chunk, "chunk", least=1)
        plan = plan_run(work, count, chunk, chosen)
        if self.is_checkpointed and chunk is None and not learner.takes_padding:
            # Its fits may be slow, and nothing is saved within a chunk.
            most = math.ceil(count / (_LEAST_CHUNKS_TO_CHECKPOINT * shards.count(chosen)))
            plan = dataclasses.replace(plan, chunk=min(plan.chunk, most))
        if devices.spans_hosts(chosen) and not is_transformed(inputs):
            devices.require_same_on_all_hosts(inputs, f"{learner} {loss} {count} {plan.chunk}")
        return plan


def has_reference(sampler: Sampler, loss: Family) -> bool:
    """0-1 loss has no additive variance to take off, so its total is the replicates' own."""
    return sampler.has_reference and not isinstance(loss, Votes)


def reference_plan(learner: Learner, plan: Plan, first: int = 0) -> Plan:
    """That of the fits to the real data which give a bootstrap's total, each with its own key."""
    if not learner.is_random:
        return Plan(1, 1, is_short=True)
    return Plan(min(first + plan.replicates, GROUPS), 1, plan.devices)
