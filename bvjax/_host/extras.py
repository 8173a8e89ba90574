"""Modules that need optional packages, imported when first used."""

import importlib
from typing import Any


def load(name: str) -> Any:
    """A package of the `frames` extra, or, with a leading dot, a module here that needs one."""
    try:
        return importlib.import_module(name, __package__)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Frames and files need {error.name}, which is not installed. "
            'In a clone of bvjax, run: pip install ".[frames]"'
        ) from None
