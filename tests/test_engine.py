import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, figures, trees_close

import bvjax as bv
from bvjax._host import machine

GRID = np.linspace(-1, 1, 30)
WORLD = bv.Simulation(jnp.exp, GRID)


@pytest.mark.thorough
@pytest.mark.parametrize("shards", [1, 3])
def test_shards_do_not_matter(shards, key, monkeypatch):
    def run():
        return bv.decompose(bv.Polynomial(2), WORLD, key=key, replicates=100, chunk=16)

    traced = jax.jit(run)()
    monkeypatch.setattr(machine, "workers", lambda: shards)
    trees_close(figures(run()), figures(traced))


@pytest.mark.thorough
def test_shards_see_the_callers_settings(key):
    with jax.threefry_partitionable(False):
        few, many = (
            bv.risk(bv.Polynomial(), WORLD, key=key, replicates=9, chunk=c) for c in (9, 2)
        )
    close(few, many)


@pytest.mark.thorough
def test_many_points_are_scored_in_blocks(key):
    test = np.linspace(-1, 1, 70_001)
    result = bv.decompose(bv.Polynomial(2), WORLD.replace(test=test), key=key, replicates=20)
    predictions = bv.replicate(bv.Polynomial(2), WORLD, key=key, replicates=20).predict(test)
    close(result.pointwise.variance, predictions.var(axis=0, ddof=1))


@pytest.mark.thorough
def test_memory_does_not_grow_with_replicates(key):
    def scratch(replicates):
        run = jax.jit(
            lambda key: bv.decompose(bv.Polynomial(2), WORLD, key=key, replicates=replicates).total
        )
        return run.lower(key).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10**8) < 1.1 * scratch(10**5)


def solve_something(model, data):
    z = data.x[:, :12]
    return jnp.linalg.svd(z.T @ z)[1].sum() + jnp.linalg.solve(z.T @ z, z.T @ data.y).sum()


@pytest.mark.thorough
@pytest.mark.parametrize("keep", [None, solve_something], ids=["ours", "the user's"])
def test_linear_algebra_in_shards_does_not_deadlock(keep, key):
    world = bv.Simulation(lambda x: x[:, 0], lambda key, n: jax.random.normal(key, (n, 20)), n=200)
    kept = bv.replicate(bv.Ridge(), world, keep, key=key, replicates=3000, chunk=500)
    assert np.isfinite(kept if keep else kept.coef).all()


@pytest.mark.thorough
def test_several_large_batched_fits_in_one_program_do_not_deadlock(key):
    """The shape that hangs LAPACK: 8,000 systems of 12 unknowns, several times over."""
    world = bv.Simulation(lambda x: x[:, 0], lambda key, n: jax.random.normal(key, (n, 12)), n=20)
    many = {"key": key, "replicates": 8000, "chunk": 8000}

    def totals(penalty):
        learners = {"ridge": bv.Ridge(penalty), "glm": bv.GLM(bv.Gaussian(), penalty=penalty)}
        swept = bv.sweep(bv.Ridge(penalty), world, {"intercept": [False, True]}, **many)
        return jnp.append(bv.compare(learners, world, **many).total, swept.total[1])

    world = world.replace(test=np.eye(12))
    values, slopes = jax.jit(lambda p: jax.jvp(totals, (p,), (1.0,)))(2.0)
    close(values, values[0])
    close(slopes, jax.jit(jax.grad(lambda p: totals(p).mean()))(2.0), 1e-7)


def test_the_bar_counts_every_replicate(key, monkeypatch):
    counts = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda self, count: counts.append(count))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True, raising=False)
    bv.decompose(bv.Polynomial(2), WORLD, key=key, replicates=100, chunk=16)
    assert sum(counts) == 100


def test_there_is_no_bar_without_a_terminal(key, capfd):
    bv.decompose(bv.Polynomial(2), WORLD, key=key, replicates=100, chunk=16)
    assert capfd.readouterr() == ("", "")


@pytest.mark.thorough
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_long_run_shows_progress_and_stops_on_ctrl_c():
    script = (
        "import signal, jax, bvjax as bv\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "assert not jax.config.jax_enable_x64\n"
        "world = bv.Simulation(abs, range(500))\n"
        "bv.decompose(bv.Polynomial(), world, key=jax.random.key(0), replicates=10**8)"
    )
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with subprocess.Popen([sys.executable, "-c", script], stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"replicates/s" not in shown:
                shown += os.read(screen, 1000)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
            os.close(screen)
