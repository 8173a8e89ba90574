import contextlib
import gc
import os
from pathlib import Path

import chex
import hypothesis
import jax
import pytest

from bvjax._kernels import entry
from bvjax._solvers import inputs

# Most of a test's time is compilation, and this saves a third. Set XLA_FLAGS for optimized code.
_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
_QUICK += " --xla_disable_hlo_passes=while-loop-invariant-code-motion"
os.environ.setdefault("XLA_FLAGS", _QUICK)
jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's deep stacks slow the compiler
os.environ["MPLBACKEND"] = "agg"
os.environ["BVJAX_CACHE"] = "off"
gc.set_threshold(200_000, 50, 100)  # tracing makes objects faster than the default expects
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")

entry._MOST_MAPS = 50_000  # each time that programs are dropped, `jax.numpy` is traced anew

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: (
        event.endswith("backend_compile_duration") and _compilations.append(event)
    )
)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float64", "float32"])
def precision(request):
    """Run in each precision; the value is a relative tolerance that suits it."""
    with jax.enable_x64(request.param == "float64"):
        yield {"float64": 1e-9, "float32": 1e-4}[request.param]


@pytest.fixture
def by_cell(monkeypatch):
    """Frames of a test's size are read by the cell, as only much larger ones would be."""
    monkeypatch.setattr(inputs, "_LEAST_WORK_FOR_TABLES", 2**20)


@pytest.fixture
def compiles_nothing():
    @contextlib.contextmanager
    def context():
        assert _compilations, "the listener hears nothing"
        before = len(_compilations)
        yield
        assert len(_compilations) == before

    return context


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("BVJAX_DATA"):
        pytest.skip("set BVJAX_DATA to the folder of reference data, which is not distributed")
    return Path(os.environ["BVJAX_DATA"])


@pytest.fixture(autouse=True)
def _spare_memory_maps():
    """Before bvjax would drop its programs, which could happen between a test's two calls."""
    if entry.load() > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _count_traces_afresh():
    chex.clear_trace_counter()
