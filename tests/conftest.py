import contextlib
import gc
import os
import re
from pathlib import Path

import hypothesis
import jax
import pytest

from bvjax._kernels import entry

# Most of a test's time is compilation, and this halves it. Set XLA_FLAGS to run optimized code.
_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
_QUICK += " --xla_disable_hlo_passes=while-loop-invariant-code-motion"
if jax.__version_info__ < (0, 11):
    _QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK)
os.environ["MPLBACKEND"] = "agg"
os.environ["BVJAX_CACHE"] = "off"
gc.set_threshold(200_000, 50, 100)  # tracing makes objects faster than the default expects
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: (
        event.endswith("backend_compile_duration") and _compilations.append(event)
    )
)


# Slow variants of tests whose other variants, or a notebook, run every time.
_THOROUGH = [
    # By learner, family or link.
    r"test_contract.py.*[\[-](robust|gamma)",
    r"(neighbours_alone|chunk_size_does_not_matter|equal_finite_differences)\[(boosting|bagging)",
    r"equal_statsmodels\[(?!Poisson..-None|Tweedie|Gamma..-identity|Binomial..-log-)",
    r"test_reference.py::test_fits_equal_rs\[(1|2|4|6|8|10|12|14|16|18|19)\]",
    r"deviance_of_fresh_outcomes\[(?!Poisson)",
    r"least_squares_on_a_fixed_design\[GLM",
    r"not_canonical\[(probit|cloglog)",
    r"beats_a_fine_grid\[(Tweedie|Gamma)",
    r"very_different_size\[glm",
    r"gradients_equal_penalized_dummies\[several",
    # By verb, source or command.
    r"keep_second_derivatives\[sweep",
    r"total_and_has_two_derivatives\[(kfold|bootstrap)",
    r"two_derivatives_in_either_mode\[(exact|decompose)",
    r"l1_and_a_penalty_for_each_column|workers_compensation_needs",
    r"_reports_too|k_is_given_swept_or_tuned",
    r"large_batched_fits_in_one_program",
    r"descends_twice",
    # By precision.
    r"test_fits_equal_penalized_dummies\[float32-(several|small)",
    r"skip_the_safeguards\[float32-(Binomial|Gaussian)",
    r"n_over_n_plus_k\[float32",
]


def pytest_itemcollected(item):
    if any(re.search(pattern, item.nodeid) for pattern in _THOROUGH):
        item.add_marker("thorough")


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
    if entry.load() > 18_000:
        jax.clear_caches()
        gc.collect()
