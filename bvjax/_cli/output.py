"""Standard output."""

import json
import math
import os
import sys
from typing import Any

import numpy as np
from jax import Array


def show(*paragraphs: object) -> None:
    """Print. If the reader has gone, as `head` does, the run goes on to write its report."""
    try:
        print(*paragraphs, sep="\n\n", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_json(figures: dict[str, Any]) -> None:
    show(json.dumps(_plain(figures), indent=2))


def _plain(value: Any) -> Any:
    """Figures for JSON, which has no NaN or infinity: they become null."""
    value = value.tolist() if isinstance(value, Array | np.ndarray) else value
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
