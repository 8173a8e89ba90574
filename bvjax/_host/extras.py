"""Modules that need optional packages, imported when first used."""

import importlib
import importlib.metadata
import json
from typing import Any
from urllib.parse import unquote, urlparse


def load(name: str, extra: str = "frames") -> Any:
    """A package of an extra, or, with a leading dot, a module here that needs one."""
    try:
        return importlib.import_module(name, __package__)
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        raise ImportError(
            f"This needs {missing}, which is not installed. {_remedy(extra)}"
        ) from None


def _remedy(extra: str) -> str:
    """By where bvjax came from: its name alone would find nothing, or a stranger's package."""
    installed = next(iter(importlib.metadata.distributions(name="bvjax")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if "url" not in origin:
        return f'In a clone of bvjax, run: pip install ".[{extra}]"'
    url = origin["url"]
    if repository := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # older pips insist on a host
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"

    if origin.get("dir_info", {}).get("editable"):
        return f'Run: pip install --editable "{unquote(urlparse(url).path)}[{extra}]"'
    return f'Run: pip install "bvjax[{extra}] @ {url}"'
