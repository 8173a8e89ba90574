"""Keeping compiled programs from one run of the command to the next."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

MOST_BYTES = 200_000_000
_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w*)")


@contextlib.contextmanager
def kept_programs(is_wanted: bool) -> Iterator[None]:
    """Use the cache within this block. If it cannot be used, programs are merely compiled."""
    if not is_wanted or (folder := _private_folder()) is None:
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": -1,  # JAX's own limit needs a lock, which can go stale
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: getattr(jax.config, name) for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)
        _trim(folder)


def mends(warning: str) -> bool:
    """Whether a warning is about the cache. A damaged entry is removed, and so written anew."""
    if (trouble := _TROUBLE.match(warning)) and trouble[1] == "reading":
        with contextlib.suppress(OSError):
            for entry in _folder().glob(f"{trouble[2]}-*-cache"):
                entry.unlink()
    return trouble is not None


def _folder() -> Path:
    return Path(os.environ.get("BVJAX_CACHE") or platformdirs.user_cache_path("bvjax"), "programs")


def _private_folder() -> Path | None:
    """Whoever can write a program there can run code as this user, so no one else may."""
    if os.environ.get("BVJAX_CACHE") == "off":
        return None
    try:
        (folder := _folder()).mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError, RuntimeError:  # the second if there is no home
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077)
    return None if is_shared else folder


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def _trim(folder: Path) -> None:
    """Remove the entries used longest ago, until the rest fit. Another run may be doing so too."""
    with contextlib.suppress(OSError):
        entries, kept = {entry: entry.stat() for entry in folder.glob("*-cache")}, 0
        for entry in sorted(entries, key=lambda entry: -entries[entry].st_atime):
            if (kept := kept + entries[entry].st_size) > MOST_BYTES:
                entry.unlink(missing_ok=True)
