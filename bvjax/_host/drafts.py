"""Writing a file whole, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def require_writable(path: Path, name: str, *suffixes: str) -> None:
    """Raise before the work is done, if its file could not be written."""
    if (suffixes and path.suffix.lower() not in suffixes) or path.is_dir():
        ending = f" that ends in {suffixes[0]}" if suffixes else ""
        raise ValueError(f"{name} must name a file{ending}, not {str(path)!r}.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {name} in {str(path.parent)!r}. Choose another folder.")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft, which takes the place of any file at `path` once it is complete and on the disk."""
    path = Path(path).resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
