"""Runs in parts: `first`, `merge`, files and checkpoints."""

import errno
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import cases, close, figures, trees_close

import bvjax as bv
from bvjax._core.digest import digest
from bvjax._verbs import checkpoint

STORED = Path(__file__).with_name("stored")
X = np.linspace(-1, 1, 12)
WORLD = bv.Simulation(jnp.sin, X)


def curve(key, replicates, **keywords):
    return bv.sweep(
        bv.Polynomial(), WORLD, {"degree": [0, 2]}, key=key, replicates=replicates, **keywords
    )


def noisy(link):
    def train(data, key):
        mean = jnp.where(data.y.sum() < 8, jnp.nan, data.y.mean())
        return mean * jax.random.normal(key, (3,) if link == "softmax" else ())

    return bv.Custom(train, lambda level, x: jnp.multiply.outer(x, level), link=link)


def test_parts_merge_into_the_single_run(key):
    parts = [
        curve(key, stop - first, first=first) for first, stop in [(45, 100), (0, 43), (43, 45)]
    ]
    whole, merged = curve(key, 100), bv.merge(parts)
    trees_close((figures(merged), merged.se_vs_best), (figures(whole), whole.se_vs_best))
    assert merged.best_learner.degree == whole.best_learner.degree
    close(bv.merge(part[1] for part in parts).variance, whole.variance[1])
    later, every = (
        bv.replicate(bv.Polynomial(), WORLD, key=key, replicates=5 - own, first=own)
        for own in (3, 0)
    )
    close(later.coef, every.coef[3:])


@pytest.mark.filterwarnings("ignore:.*replicates failed")
@pytest.mark.parametrize(
    ("link", "loss"),
    cases([("softmax", None)], thorough=[("log", bv.Poisson()), ("softmax", bv.ZeroOne())]),
)
def test_resamples_with_seeds_and_failures_merge_through_files(link, loss, key, tmp_path):
    data = bv.Data(X, np.arange(12) % 3)

    def run(first, stop):
        keywords = {"key": key, "loss": loss, "replicates": stop - first, "first": first}
        return bv.decompose(noisy(link), bv.Bootstrap(data, data), seeds=2, **keywords)

    bv.save(tmp_path / "part", run(0, 20))
    merged, whole = bv.merge([run(20, 70), bv.load(tmp_path / "part")]), run(0, 70)
    assert merged.failed == whole.failed > 0
    trees_close(figures(merged.drop_failed()), figures(whole.drop_failed()))


def test_overlap_and_other_work_are_refused(key):
    def run(first, learner=None, source=WORLD, key=key):
        learner = learner or bv.Ridge(basis=lambda x: x * scale)
        return bv.decompose(learner, source, key=key, replicates=4, first=first)

    scale = 1.0
    part = pickle.loads(pickle.dumps(run(0)))
    assert bv.merge([part, run(4)]).replicates == 8
    with pytest.raises(ValueError, match="Replicate 3 is in two"):
        bv.merge([part, run(3)])
    others = [run(4, key=jax.random.key(1)), run(4, source=WORLD.replace(truth=jnp.cos))]
    for other in [*others, run(4, bv.Ridge(2, basis=lambda x: x * scale))]:
        with pytest.raises(ValueError, match="other work"):
            bv.merge([part, other])
    stale, scale = run(4), 2.0
    with pytest.raises(ValueError, match="other work"):
        bv.merge([part, run(4)])
    with pytest.raises(ValueError, match="cannot be merged"):
        bv.merge([part, stale])
    with pytest.raises(ValueError, match="no `first`"):
        run(1, source=bv.KFold(bv.Data(X, X)))


SCALE = 1


def test_a_digest_sees_inside_an_estimators_parameters(monkeypatch):
    def search(high):
        return RandomizedSearchCV(Ridge(), {"alpha": stats.loguniform(1, high)})

    first = digest(search(10))
    np.random.random()
    assert digest(clone(search(10))) == first != digest(search(20))
    assert digest("10x20") != digest("10x30")
    assert digest(pd.Series(range(999))) != digest(pd.Series(range(999)).replace(500, 0))
    before = digest(step := FunctionTransformer(lambda x: x * SCALE))
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert digest(step) != before


def test_estimators_merge_unless_a_variable_changed_between_their_runs(key, monkeypatch):
    learner = bv.Sklearn(make_pipeline(FunctionTransformer(lambda x: x * SCALE), Ridge()))
    run = functools.partial(bv.decompose, learner, WORLD, key=key, replicates=2)
    parts = [run(), run(first=2)]
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert bv.merge(parts).replicates == 4
    with pytest.raises(ValueError, match="other work"):
        bv.merge([*parts, run(first=4)])


def test_a_comparison_of_own_models_is_saved_as_it_goes(key, tmp_path, monkeypatch):
    mean = bv.Custom(lambda data, key: data.y.mean(), lambda mean, x: mean + 0 * x)
    source = bv.Generator(lambda key: bv.Data(X, jax.random.normal(key, (12,))), bv.Data(X, X))
    counts, save = [], checkpoint.storage.save

    def counting(path, result):
        counts.append(int(result.replicates[0]))
        save(path, result)

    monkeypatch.setattr(checkpoint.storage, "save", counting)
    run = functools.partial(bv.compare, {"mean": mean}, source, key=key)
    parts = [run(replicates=640, first=own, checkpoint=tmp_path / str(own)) for own in (0, 640)]
    assert counts[0] <= 640 / 6
    trees_close(figures(bv.merge(parts)), figures(run(replicates=1280)))


@pytest.mark.parametrize("path", sorted(STORED.glob("*.bvjax")), ids=lambda path: path.stem)
def test_files_of_every_version_still_open(path, tmp_path):
    """These were written by the release that brought each version. Never write them again."""
    stored = bv.load(path)
    assert str(stored) == path.with_suffix(".txt").read_text("utf-8")
    bv.save(tmp_path / "again", stored)
    assert str(bv.merge([bv.load(tmp_path / "again")])) == str(stored)


def test_a_loaded_sweep_plots_but_has_no_learner(key, tmp_path):
    bv.save(path := tmp_path / "curve", result := curve(key, 100))
    loaded = bv.load(path)
    assert str(loaded) == str(result)
    assert loaded.settings == result.settings
    assert bv.plot.tradeoff(loaded).lines
    with pytest.raises(ValueError, match="holds no learners"):
        _ = loaded.best_learner


def test_bad_files_are_refused_and_left_alone(key, tmp_path):
    curve(key, 100, checkpoint=(path := tmp_path / "run"))
    whole = path.read_bytes()
    with zipfile.ZipFile(later := tmp_path / "later", "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "bvjax result", "version": 99}))
    flipped = whole.replace(np.sin(X).tobytes()[:7], bytes(7))
    damaged = {"whole bvjax": [whole[:-9], b"", flipped], "version 99": [later.read_bytes()]}
    for message, contents in (damaged | {"other work": [whole]}).items():
        for own in contents:
            path.write_bytes(own)
            with pytest.raises(ValueError, match=message):
                curve(jax.random.key(1), 100, checkpoint=path)
            assert path.read_bytes() == own
    with pytest.raises(ValueError, match="ask for more"):
        curve(key, 50, checkpoint=path)


def test_a_checkpoint_outlives_a_full_disk_and_ctrl_c(key, tmp_path, monkeypatch):
    def fail(error):
        def call(*_):
            raise error

        return call

    curve(key, 100, chunk=8, checkpoint=(path := tmp_path / "run"))
    with monkeypatch.context() as patch, pytest.warns(match="No space"):
        patch.setattr(os, "fsync", fail(OSError(errno.ENOSPC, "No space left on device")))
        assert curve(key, 200, chunk=8, checkpoint=path).replicates[0] == 200
    assert list(tmp_path.iterdir()) == [path]
    assert bv.load(path).replicates[0] == 100

    joins = iter([checkpoint.joined] * 2 + [fail(KeyboardInterrupt)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "joined", lambda parts: next(joins)(parts))
        curve(key, 90_000, chunk=8, checkpoint=path)
    assert 132 < bv.load(path).replicates[0] < 90_000
    trees_close(*(figures(curve(key, 90_000, chunk=8, checkpoint=own)) for own in (path, None)))


_KILLED = """
import sys, jax, jax.numpy as jnp, bvjax as bv
from bvjax._verbs import checkpoint
jax.config.update("jax_enable_x64", True)
checkpoint._LEAST_SECONDS = checkpoint._WORK_PER_OVERHEAD = 0  # so that it is mostly writing
world = bv.Simulation(jnp.sin, lambda key, n: jax.random.normal(key, (n,)), n=9, test=[0.0, 1.0])
learner = bv.Custom(lambda data, key: data.y.mean(), lambda mean, x: mean + 0 * x)
def run(**more):
    return bv.decompose(learner, world, key=jax.random.key(0), chunk=4, **more)
"""


@pytest.mark.thorough
def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path):
    """BVJAX_KILLS=20 kills it that often."""
    path, rng = tmp_path / "run", np.random.default_rng(0)
    script = f"{_KILLED}run(replicates=10**6, checkpoint=sys.argv[1])"
    for _ in range(int(os.environ.get("BVJAX_KILLS", 2))):
        before = path.exists() and path.stat().st_mtime_ns
        with subprocess.Popen([sys.executable, "-c", script, path]) as process:
            while process.poll() is None and before == (path.exists() and path.stat().st_mtime_ns):
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.2))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    exec(_KILLED.replace("checkpoint._LEAST", "# "), scope := {})
    count = int(bv.load(path).replicates) + 100
    trees_close(*(figures(scope["run"](replicates=count, checkpoint=own)) for own in (path, None)))
