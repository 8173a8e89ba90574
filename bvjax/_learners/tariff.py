"""A fit to a formula as a tariff: a base rate, and a table for each term."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from bvjax._base.arrays import is_traced
from bvjax._base.deferred import Deferred
from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._core.summary import Summary
from bvjax._host import extras
from bvjax._host.frame_type import Frame
from bvjax._host.messages import warn
from bvjax._host.schema import Schema
from bvjax._learners.features import Features


def with_base[M: Model](model: M, data: Data) -> M:
    """The model, knowing the base row of its training data, if that came from a frame."""
    if data.source is None or is_traced((model, data)):
        return model
    return evolve(model, _base=Deferred(functools.partial(_base_row_of, data)))


def inheriting[M: Model](part: M, whole: Model) -> M:
    """A model inside another, with the same base."""
    return evolve(part, _base=vars(whole)["_base"]) if "_base" in vars(whole) else part


def base_row(model: Model) -> tuple[Frame, np.ndarray] | None:
    """As a frame, and as columns."""
    return vars(model)["_base"].value if "_base" in vars(model) else None


def plain_tables(
    model: Model, features: Features, summary: Summary, data: Data, unit: str
) -> dict[str, Rating]:
    """Those of all but the `cred` terms, with rows for the values in `data`."""
    if features.basis is not None or (found := base_row(model) or _base_row_of(data)) is None:
        return {}
    if (tariff := _tariff(data)) is None:
        return {}
    picked = features.positions
    slopes = slice(len(summary.names) - len(picked), None)
    coef = np.asarray(summary.coef, float)[slopes]
    covariance = summary._covariance[slopes, slopes] * float(summary.overdispersion)
    tables, groups = {}, tariff.groups(dict.fromkeys(features.terms))
    for names in groups:
        try:
            rows = tariff.rows(names, groups, found[0])
        except ValueError as cause:
            warn(f"Only cred() terms are tabled: {':'.join(names)} cannot leave its base. {cause}")
            return {}
        contrasts = rows.contrasts[:, picked]
        error = np.sqrt(np.maximum(np.sum(contrasts @ covariance * contrasts, axis=1), 0))
        # A level that is aliased, or that `l1` holds at 0, has a value but no interval.
        error = np.where((error == 0) & (np.abs(contrasts).max(axis=1) > 1e-9), np.nan, error)
        figures = {"weight": rows.weight, "estimate": contrasts @ coef, "error": error}
        rating = Rating.of(names, rows.levels, unit, complement=0, **figures)
        tables[rating.name] = dataclasses.replace(rating, is_curve=rows.is_curve)
    return tables


def is_whole(model: Model, tables: dict[str, Rating]) -> bool:
    """Whether the model has a base and each term a table, so that they give its predictions."""
    tabled = {frozenset(), *(frozenset(own.columns) for own in tables.values())}
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Features))
    return base_row(model) is not None and all(
        own.schema is not None
        and own.basis is None
        and all(frozenset(own.schema.reads[term]) in tabled for term in own.terms)
        for own in nodes
        if isinstance(own, Features)
    )


def base_of(model: Any, is_log: bool) -> float:
    """What the entries of its tables multiply, or else add to."""
    return float(model.base_rate if is_log else model.base_level)


def combined(first: dict[str, Rating], second: dict[str, Rating]) -> dict[str, Rating]:
    """With one table for those of the same columns."""
    tables = {frozenset(own.columns): own for own in first.values()}
    for own in second.values():
        names = frozenset(own.columns)
        tables[names] = tables[names].plus(own) if names in tables else own
    return {own.name: own for own in tables.values()}


def _base_row_of(data: Data) -> tuple[Frame, np.ndarray] | None:
    try:
        return (tariff := _tariff(data)) and (tariff.base, tariff.origin(tariff.base))
    except ValueError:  # a term such as log(a − b) may have no value at the medians
        return None


def _tariff(data: Data) -> Any:
    if data.source is None or not isinstance(data.x, Design) or not data.x.schema.is_rowwise:
        return None
    weight, schema = np.asarray(data.weight, float), data.x.schema
    frame = data.source.frame.iloc[data.source.positions[weight > 0]]
    design = functools.partial(_columns_of, schema)
    return extras.load(".tariff").Tariff(schema, design, frame, weight[weight > 0])


def _columns_of(schema: Schema, frame: Frame) -> np.ndarray:
    with jax.enable_x64(True):  # so that the differences of large numbers keep their digits
        return np.asarray(Design.from_frame(frame, schema))
