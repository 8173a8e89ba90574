"""How many replicates to take at once."""

from typing import NamedTuple

from bvjax._core.moments import GROUPS
from bvjax._engine import devices, memory, shards
from bvjax._engine.devices import Devices
from bvjax._engine.reducer import Plan
from bvjax._kernels import backend
from bvjax._kernels.blocks import even_size

_WIDE_ENOUGH = 100  # replicates, for a product with a shared design to run at full speed
_MOST_AT_ONCE = 2**19
_FLOATS_IN_CACHE = 2**17
_FLOATS_IN_MEMORY = 2**26
_FLOATS_IF_SHORT = 2**28
_BYTES_PER_FLOAT = 64  # on an accelerator, where few temporaries are cut into blocks
_MEMORY_ON_ANY_HOST = 2**33  # hosts must choose one chunk, whatever their own memory


class Workload(NamedTuple):
    """What one replicate takes, with its memory counted in floats."""

    drawn_floats: int
    predictions: int  # that it keeps until its chunk is summed
    columns: int
    shares_design: bool
    is_simulated: bool
    batch_size: int | None  # the learner's `batch_size`
    may_pad: bool  # whether a few replicates that are not wanted cost little

    @property
    def floats(self) -> int:
        hessians = 8 * self.columns * min(self.columns, self.drawn_floats)
        return self.drawn_floats + self.predictions + hessians


def plan_run(work: Workload, count: int, chunk: int | None, chosen: Devices | None) -> Plan:
    """For `count` replicates on the `chosen` devices, at most any given `chunk` at a time."""
    if chunk is not None:
        chunk = min(chunk, -(-count // devices.count(chosen)))
    else:
        chunk = (_on_cpu if backend.is_cpu() else _on_accelerator)(work, count, chosen)
    floats = count * (work.drawn_floats + work.predictions)
    is_short = floats <= backend.block_size(_FLOATS_IF_SHORT)
    return Plan(count, chunk, chosen, is_short and not devices.spans_hosts(chosen))


def _on_accelerator(work: Workload, count: int, chosen: Devices | None) -> int:
    """As many as fit its memory."""
    device = devices.local(chosen)[0] if chosen else None
    size = _MEMORY_ON_ANY_HOST if devices.spans_hosts(chosen) else memory.available(device)
    most = min(size // _BYTES_PER_FLOAT // work.floats, _MOST_AT_ONCE)
    return even_size(-(-count // devices.count(chosen)), most, GROUPS if most >= GROUPS else 1)


def _on_cpu(work: Workload, count: int, chosen: Devices | None) -> int:
    """As many as fit the cache where that is enough, and memory where it is not."""
    most = max(_FLOATS_IN_CACHE // work.floats, work.batch_size or _least_worthwhile(work))
    most = min(most, _FLOATS_IN_MEMORY // (work.floats * shards.count(chosen)))
    if count <= min(most, shards.FEW_REPLICATES) and devices.count(chosen) == 1:
        return count  # shards would each read the design for almost nothing
    per_shard = -(-count // shards.count(chosen))
    # One size serves many counts, and so spares them a compilation each.
    usual = most if most < GROUPS or most == _WIDE_ENOUGH else most // GROUPS * GROUPS
    most_waste = 32 if usual * work.floats <= _FLOATS_IN_CACHE else 2
    if work.may_pad and 0 < usual < most_waste * per_shard:
        return usual
    return even_size(per_shard, most, GROUPS if most >= GROUPS and per_shard > 4 * most else 1)


def _least_worthwhile(work: Workload) -> int:
    if not work.shares_design and work.drawn_floats > 2 * work.predictions:
        # Nothing is shared, and summing the predictions is the lesser work.
        return shards.FEW_REPLICATES
    # A large chunk reads the design once for many replicates. That gains little if their
    # simulated outcomes are as large as the design.
    is_heavy = work.drawn_floats * work.columns > 4 * _FLOATS_IN_CACHE
    return _WIDE_ENOUGH if is_heavy and (work.columns > 64 or not work.is_simulated) else GROUPS
