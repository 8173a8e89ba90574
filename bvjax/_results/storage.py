"""Results in files: a zip archive of NumPy arrays and one JSON header, which runs no code."""

import json
import numbers
import os
import zipfile
from typing import Any

import jax
import numpy as np

from bvjax._base.arrays import is_traced
from bvjax._base.deferred import Deferred
from bvjax._base.pytree import Pytree, brief
from bvjax._core.estimates import Estimate, Estimates
from bvjax._families import classes, families, scales
from bvjax._host import drafts
from bvjax._kernels.entry import entry_point
from bvjax._results import terms
from bvjax._results.decomposition import Decomposition, Origin, Result, summarize
from bvjax._results.sweep import Grid, Sweep
from bvjax._results.votes import VoteStatistics

_FORMAT, _VERSION = "bvjax result", 1
_HEADER = "header.json"
# The names of these types and of their fields are the format: a change needs a new version, and a
# migration. `_IN_FILE` gives the stored names of those that the code calls otherwise.
_IN_FILE = {"status_counts": "outcomes", "LogProbabilities": "LogChances"}
_IN_CODE = {stored: name for name, stored in _IN_FILE.items()}
_TYPES = {
    kind.__name__: kind
    for kind in (
        *(terms.Statistics, terms.Validation, VoteStatistics, terms.Scoring, terms.Sample),
        *(Estimates, Estimate, scales.Scale, scales.Votes, scales.LogProbabilities),
        *(families.Gaussian, families.Poisson, families.Gamma, families.InverseGaussian),
        *(families.Tweedie, families.Binomial, families.NegativeBinomial),
        *(classes.Categorical, classes.ZeroOne),
    )
}


@entry_point
def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a `Decomposition` or a `Sweep`. If that fails, any earlier file stays as it was."""
    if not isinstance(result, Result) or is_traced(result):
        raise ValueError("`result` must be a Decomposition or a Sweep, outside jit, vmap and grad.")
    arrays: list[np.ndarray] = []
    origin, grid = result.origin, result._grid if isinstance(result, Sweep) else None
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "statistics": encoded(result._statistics, arrays),
        "conditional": result._conditional,
        "work": origin and origin.work.value,
        "spans": origin and origin.spans,
        "settings": grid and [{k: _plain(v) for k, v in row.items()} for row in grid.settings],
        "sources": grid and grid.sources.tolist(),
    }
    with drafts.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@entry_point
def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote. It prints, plots and merges, but has no `best_learner`."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            if header["format"] != _FORMAT:
                raise ValueError("its header names another format")
            is_later = header["version"] > _VERSION
            statistics = None if is_later else _decoded(header["statistics"], archive)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole bvjax result ({error}). It may be cut short, or another kind "
            "of file. Use another path, or restore it."
        ) from None
    if statistics is None:
        raise ValueError(
            f"{path} has version {header['version']} of the format, and this bvjax reads up to "
            f"{_VERSION}. Upgrade it."
        )
    result: Decomposition | Sweep = summarize(statistics, conditional=header["conditional"])
    if header["settings"] is not None:
        result = Sweep(
            **vars(result),
            _learners=(),
            _grid=Grid(header["settings"], np.array(header["sources"])),
        )
    spans = tuple(map(tuple, header["spans"] or ()))
    return result.made_by(Origin(Deferred(None, header["work"]), spans) if spans else None)


def encoded(value: object, arrays: list[np.ndarray]) -> Any:
    """As JSON, in which an array is its number among the `arrays`."""
    if isinstance(value, Pytree):
        if _TYPES.get(name := type(value).__name__) is not type(value):
            raise ValueError(f"A file holds no code, and so cannot hold your own loss {value}.")
        return {"type": _IN_FILE.get(name, name), "fields": encoded(vars(value), arrays)}
    if isinstance(value, dict):
        return {_IN_FILE.get(name, name): encoded(own, arrays) for name, own in value.items()}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        arrays.append(np.asarray(value))
        return {"array": len(arrays) - 1}
    return value


def _decoded(value: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(value, dict):
        return value
    if "array" in value:
        with archive.open(f"{value['array']}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # the checksum is tested at the end
        return array
    if "type" not in value:
        return {_IN_CODE.get(name, name): _decoded(own, archive) for name, own in value.items()}
    name: str = value["type"]
    found = object.__new__(_TYPES[_IN_CODE.get(name, name)])
    vars(found).update(_decoded(value["fields"], archive))
    return found


def _plain(setting: object) -> object:
    """A number, text or flag as it is, and anything else as it is printed."""
    if isinstance(setting, jax.Array | np.ndarray | np.generic) and setting.ndim == 0:
        setting = setting.item()
    return setting if isinstance(setting, numbers.Real | str | None) else brief(setting)
