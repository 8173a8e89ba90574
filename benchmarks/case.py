"""What a benchmark row is made of."""

import dataclasses
import importlib
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.timing import seconds

KEY = jax.random.key(0)


@dataclasses.dataclass
class Case:
    """`ours` runs `replicates`.

    `peers` maps names to functions that check the peer's answers, and then give a function to time
    and its number of replicates. They run after `ours`, so that it has memory to itself. A name in
    brackets is reported, but the target does not refer to it.
    """

    ours: Callable
    replicates: int
    peers: dict[str, Callable]


def agree(ours, theirs):
    tolerance = 1e-6 if jax.config.jax_enable_x64 else 5e-3
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def on_cpu():
    return jax.default_backend() == "cpu"


def batched_peers(prepare, cells, replicates):
    """Plain `vmap` and PyTorch, for replicates that each take this many `cells` of memory.

    `prepare(module, tensor, replicates, chunk)` gives a function to time, and one that checks it.
    """
    chunk = min(max((2**19 if on_cpu() else 2**29) // cells, 1), replicates)
    count = min(replicates // chunk, 8 if on_cpu() else replicates) * chunk

    def peer(name):
        module = importlib.import_module(f"benchmarks.peers.{name}")
        run, check = prepare(module, module.tensor, count, chunk)
        print(f"  {name[3:]}'s first call: {seconds(run):.2f} s")
        check()
        return run, count

    return {"plain vmap": lambda: peer("by_vmap"), "PyTorch": lambda: peer("by_torch")}


def host_peers(peers):
    """On an accelerator, the peers that run on the host are only reported."""
    return {name if on_cpu() or "(" in name else f"({name})": own for name, own in peers.items()}


def model_and_data(model, data):
    return model, data


def model_and_weight(model, data):
    return model, data.weight
