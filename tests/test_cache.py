"""The command's cache of compiled programs."""

import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

from bvjax._cli import cache
from bvjax._cli.main import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BVJAX_CACHE", str(tmp_path))
    return tmp_path / "programs"


def compile_something(is_wanted=True):
    with cache.kept_programs(is_wanted), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert jax.jit(lambda x: x + 1)(jnp.float32(1)) == 2
    return [str(own.message) for own in caught]


@pytest.mark.thorough
def test_later_runs_reuse_it_and_mend_it(folder, tmp_path):
    (tmp_path / "t.csv").write_text("y,x\n" + "".join(f"{i % 7},{i}\n" for i in range(60)))
    command = [sys.executable, "-m", "bvjax", "decompose", tmp_path / "t.csv", "y ~ x"]

    def entries():
        return {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}

    def start():
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    first, beside = (run.communicate() for run in [start(), start()])
    assert first == beside
    assert b"variance" in first[0]
    (damaged := max(entries(), key=os.path.getsize)).write_bytes(b"not a program")
    assert start().communicate() == first
    assert damaged.stat().st_size > 1000
    before = entries()
    assert start().communicate() == first
    assert entries() == before


def test_it_is_private_and_changes_no_setting_for_good(folder):
    before = dict(jax.config.values)
    assert compile_something() == []
    assert any(folder.iterdir())
    assert os.name != "posix" or folder.stat().st_mode & 0o077 == 0
    assert jax.config.values == before


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_a_folder_that_others_can_write_to_is_not_used(folder):
    folder.mkdir()
    folder.chmod(0o777)
    compile_something()
    assert not any(folder.iterdir())


def test_a_folder_that_cannot_be_made_is_harmless(folder):
    folder.write_text("a file")
    assert compile_something() == []


def test_it_can_be_turned_off(folder, tmp_path, monkeypatch):
    main(["decompose", "absent.csv", "y ~ x", "--no-cache"])
    monkeypatch.setenv("BVJAX_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    compile_something()
    assert not any(tmp_path.iterdir())


def test_the_oldest_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    folder.mkdir(0o700)
    for age in range(4):
        (entry := folder / f"{age}-cache").write_bytes(bytes(100))
        os.utime(entry, (1000 - age, 1000 - age))
    with cache.kept_programs(True):
        pass
    assert sorted(entry.name for entry in folder.iterdir()) == ["0-cache", "1-cache"]
