"""Modules that need optional packages, imported when first used."""

import importlib
from typing import Any


def load(name: str) -> Any:
    """One of this layer's modules that needs the `frames` extra, or else a package in it."""
    try:
        return importlib.import_module(f"bvjax._host.{name}" if name == "frames" else name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Frames and files need {error.name}, which is not installed. "
            'In a clone of bvjax, run: pip install ".[frames]"'
        ) from None
