"""Modules that need optional packages, imported when first used."""

import importlib
from typing import Any


def load(name: str, extra: str = "frames") -> Any:
    """A package of an extra, or, with a leading dot, a module here that needs one."""
    try:
        return importlib.import_module(name, __package__)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}, which is not installed. "
            f'In a clone of bvjax, run: pip install ".[{extra}]"'
        ) from None
