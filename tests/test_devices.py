"""Several devices and hosts. Each needs processes of its own, which run `spread.py`."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import spread
from support import close, trees_close

import bvjax as bv
from bvjax._engine import memory
from bvjax._kernels import backend


@contextlib.contextmanager
def processes(task, count):
    # Gloo, which joins CPU processes, listens on the address of the host's own name.
    if count > 1 and socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("this host's name is not 127.0.0.1, and the tests listen nowhere else")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, Path(spread.__file__), task, str(port), str(count)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [subprocess.Popen([*command, str(number)], **pipes) for number in range(count)]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.communicate()


def output_of(process):
    output, errors = process.communicate(timeout=250)
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("task", "hosts"), [("values", 1), ("gradients", 1), ("across_hosts", 2)], ids=str
)
def test_devices_give_the_same_answers(task, hosts):
    with processes(task, hosts) as started:
        expected = spread.plain(getattr(spread, task)(None))
        for process in started:
            found = output_of(process)
            assert found.keys() == expected.keys()
            for name in expected:
                close(found[name], expected[name], 1e-7, 1e-10)


@pytest.mark.thorough
def test_hosts_refuse_unlike_work_and_give_no_answer_if_one_dies():
    with processes("mishaps", 2) as (survivor, _):
        output, _ = survivor.communicate(timeout=120)
    assert survivor.returncode != 0
    assert "The processes differ" in output
    assert "running" in output
    assert "answer" not in output


@pytest.mark.thorough
def test_one_device_is_the_usual_run(key):
    def run(**options):
        return bv.decompose(bv.Polynomial(2), spread.world(), key=key, replicates=50, **options)

    trees_close(run(devices=jax.devices()[:1]).se, run().se)


@pytest.mark.parametrize("devices", [[], 2, ["gpu"], "twice"])
def test_bad_devices_are_named(devices, key):
    devices = jax.devices()[:1] * 2 if devices == "twice" else devices
    with pytest.raises(ValueError, match="`devices` must be"):
        bv.risk(bv.Polynomial(), spread.world(), key=key, devices=devices)


def test_a_billion_models_are_refused_with_their_size(key):
    with pytest.raises(ValueError, match=r"1,000,000,000 replicates would take [\d.]+ GB.*keep"):
        bv.replicate(bv.Polynomial(9), spread.world(), key=key, replicates=10**9)


def test_sums_that_cannot_be_held_are_refused(key, monkeypatch):
    monkeypatch.setattr(backend, "memory", lambda device=None: 10**8)
    world = spread.world().replace(test=np.linspace(-1, 1, 50_000))
    with pytest.raises(ValueError, match=r"4 settings at 50,000 points would take 102\.4 MB"):
        bv.sweep(bv.Polynomial(), world, {"degree": range(4)}, key=key)


def test_a_chunk_shrinks_to_fit_in_memory(key, monkeypatch):
    def greedy(model, data):
        return jax.numpy.sort(jax.numpy.sin(data.y[0] * np.arange(10_000)))[5000]

    def run():
        return bv.replicate(bv.Polynomial(), spread.world(), greedy, key=key, replicates=64)

    expected, needs, found = run(), memory.needs, []
    monkeypatch.setattr(memory, "needs", lambda *all: found.append(needs(*all)) or found[-1])
    monkeypatch.setattr(backend, "memory", lambda device=None: 2 * 10**6)
    close(run(), expected)
    assert found[0].own > 2 * 10**6 > 2 * found[-1].own
    monkeypatch.setattr(backend, "memory", lambda device=None: 10**4)
    with pytest.raises(ValueError, match="Even with one replicate at a time"):
        run()
