"""From predictors to the columns that a linear learner fits, and from settings to each column."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import as_floats, float_type
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._core.design import Design, Points, schema_of, values_of
from bvjax._host.messages import listing, suggestion
from bvjax._host.schema import CredTerm, Curve, Schema
from bvjax._kernels.sums import dot
from bvjax._learners.penalty_matrix import Rotation
from bvjax._solvers.inputs import Inputs, crossing_of

# The Hessian has a column for each level of the smaller `cred` factors, up to so many in all.
_MOST_LEVELS_TO_EXPAND = 320
_MOST_LEVELS_TO_EXPAND_ALL = 64  # past which the largest factor is quicker to eliminate
_MOST_LEVELS_TO_INVERT = 2000  # for a criterion, which needs all but the largest factor expanded

Setting = Array | Mapping[str, Array]


class Features(Pytree):
    """The columns of a linear model: those of `x`, some terms of a design, or a basis of `x`.

    Those of `curves` are the last. The levels of `cred` factors follow them: first the
    `expanded` ones, and then the `coded`.
    """

    basis: Callable[[Array], Array] | None
    schema: Schema | None = static()
    picked: tuple[int, ...] | None = static(default=None)
    is_shifted: bool = static(default=False)  # by the schema's origin, which the intercept absorbs
    names: tuple[str, ...] = static(default=())
    terms: tuple[str, ...] = static(default=())
    expanded: tuple[CredTerm, ...] = static(default=())
    coded: tuple[CredTerm, ...] = static(default=())
    curves: tuple[Curve, ...] = static(default=())
    rotation: Rotation | None = None  # of the columns, under a penalty that is a matrix

    @classmethod
    def of(
        cls,
        x: Points,
        basis: Callable[[Array], Array] | None,
        terms: Sequence[str] | None,
        intercept: bool,
        is_inverted: bool = False,
    ) -> Features:
        self = cls(basis, schema := schema_of(x))
        if schema is not None:
            self = self._picking(schema, terms, intercept and basis is None, is_inverted)
            if self.curves and (basis is not None or not intercept):
                raise ValueError(
                    f"{self.curves[0].term} needs the intercept, which holds its level, and "
                    "cannot go through a `basis`."
                )
            if basis is None:
                _require_margins(schema, self.terms, intercept)
        elif terms is not None:
            raise ValueError("`terms` picks terms of a formula. Use Data.from_frame.")
        if schema is None or basis is not None:
            names = tuple(
                f"x{i}" for i in range(jax.eval_shape(Features._matrix, self, x).shape[1])
            )
            return evolve(self, names=names, terms=names)
        return self

    def _picking(
        self, schema: Schema, terms: Sequence[str] | None, is_shifted: bool, is_inverted: bool
    ) -> Features:
        known = (*schema.terms, *(factor.term for factor in schema.factors))
        wanted = known if terms is None else [spelled(term, known) for term in terms]
        _require_known(wanted, known, "terms", "term")
        picked = tuple(i for i, term in enumerate(schema.terms) if term in wanted)
        factors = sorted((factor for factor in schema.factors if factor.term in wanted), key=len)
        sizes = list(itertools.accumulate(map(len, factors)))
        most = _MOST_LEVELS_TO_INVERT if is_inverted else _MOST_LEVELS_TO_EXPAND
        small = sum(size <= most for size in sizes[:-1])
        if is_inverted and small < len(sizes) - 1:
            raise ValueError(
                f"A criterion from one fit takes at most {most:,} levels outside the largest "
                f"cred() factor, not {sizes[-2]:,}. Use bv.KFold."
            )
        small += bool(sizes) and sizes[-1] <= _MOST_LEVELS_TO_EXPAND_ALL
        return evolve(
            self,
            picked=None if terms is None else picked,
            is_shifted=is_shifted,
            names=tuple(schema.names[i] for i in picked),
            terms=tuple(schema.terms[i] for i in picked),
            expanded=tuple(factors[:small]),
            coded=tuple(reversed(factors[small:])),
            curves=tuple(curve for curve in schema.curves if curve.term in wanted),
        )

    @property
    def factors(self) -> tuple[CredTerm, ...]:
        return self.expanded + self.coded

    @property
    def size(self) -> int:
        """The number of columns and levels."""
        return len(self.names) + sum(map(len, self.factors))

    @property
    def plain(self) -> int:
        """The number of columns that belong to no curve."""
        return len(self.names) - sum(map(len, self.curves))

    @property
    def labels(self) -> tuple[str, ...]:
        """What a dict of settings calls each column."""
        return *self.terms[: self.plain], *(
            own.name if own.levels else own.term for own in self.curves for _ in own.roughness
        )

    def inputs(self, x: Points) -> Inputs:
        if self.rotation is not None:
            return Inputs(dot(self._matrix(x), self.rotation.matrix))
        if not isinstance(x, Design):
            return Inputs(self._matrix(x))
        dummies: dict[range, Array] = {}
        tables = {}
        if self.basis is None:
            picked = self.positions
            for number, run in enumerate(x.schema.runs):
                if run[0] in picked:
                    first = picked.index(run[0])
                    dummies[places := range(first, first + len(run))] = x.codes[:, number] - 1
                    tables[places] = x.schema.tables[number]
            coded = {place for own in dummies for place in own}
            rest = [column for place, column in enumerate(picked) if place not in coded]
            loose = values_of(x, self._origin(), rest)
        else:
            loose = self._matrix(x)
        ends = itertools.accumulate(map(len, self.expanded), initial=len(self.names))
        for factor, span in zip(self.expanded, itertools.pairwise(ends), strict=True):
            dummies[range(*span)] = x.codes_of(factor)
        inputs = Inputs(
            loose,
            dummies=tuple(dummies),
            levels=tuple(map(len, self.coded)),
            has_dummies=bool(x.schema.levels),
            tables=tuple(map(tables.get, dummies)),
        )
        codes = [*dummies.values(), *map(x.codes_of, self.coded)]
        nones = [*(size - 1 for size in inputs.sizes), *inputs.levels]
        found = tuple(map(_code_or_none, codes, nones, strict=True))
        return evolve(inputs, codes=found, crossing=crossing_of(inputs))

    def _matrix(self, x: Points) -> Array:
        values = values_of(x, self._origin(), self.picked)
        if self.basis is not None:
            values = as_floats(self.basis(values), "basis(x)")
            if values.shape[:1] != (len(x),):
                raise ValueError(
                    f"`basis` gave shape {values.shape} for {len(x):,} rows. "
                    "It must give one row for each row of `x`."
                )
        return values.reshape(len(x), np.prod(values.shape[1:], dtype=int))

    def _origin(self) -> np.ndarray | float:
        return self.schema.origin if self.schema and self.is_shifted else 0.0

    @property
    def positions(self) -> list[int]:
        """Of its columns, among the design's."""
        return list(range(len(self.names)) if self.picked is None else self.picked)

    def dense_origin(self) -> np.ndarray:
        """What `inputs` takes off each of its dense columns."""
        origin = np.zeros(len(self.names) + sum(map(len, self.expanded)), float_type())
        if self.schema and self.is_shifted:
            origin[: len(self.names)] = self.schema.origin[self.positions]
        return origin

    def by_factor(self, values: Array) -> dict[str, Array]:
        """Part values for the columns and levels, along the last axis, among the factors."""
        ends = np.cumsum([len(self.names), *map(len, self.factors)])
        parts = dict(zip(self.factors, xp.split(values, ends.tolist(), axis=-1)[1:], strict=False))
        return {
            f.name: parts[f] for f in (self.schema.factors if self.schema else ()) if f in parts
        }

    def by_curve(self, values: Array) -> dict[Curve, Array]:
        ends = list(itertools.accumulate(map(len, self.curves), initial=self.plain))
        return dict(zip(self.curves, xp.split(values, ends, axis=-1)[1:], strict=False))

    def per_column(self, setting: Setting, name: str) -> Array:
        """Spread a scalar or an array over the plain columns, or a dict by term. Others get 0."""
        setting = jax.tree.map(lambda leaf: as_floats(leaf, name), setting)  # x64 may have changed
        if isinstance(setting, Mapping):
            _require_known(list(setting), self._plain_terms(name), name, "ordinary term")
            values = jnp.stack([*setting.values(), jnp.zeros(())])
            place = {term: i for i, term in enumerate(setting)}
            labels = self.labels if name == "l1" else self.terms
            return values[np.array([place.get(term, -1) for term in labels], int)]
        if setting.shape not in [(), (self.plain,)]:
            raise ValueError(
                f"`{name}` has shape {setting.shape}, but there are {self.plain} columns "
                "besides the intercept. Pass one value, one for each column, or a dict by term."
            )
        return jnp.pad(jnp.broadcast_to(setting, self.plain), (0, len(self.names) - self.plain))

    def _plain_terms(self, name: str) -> list[str]:
        """Those that a dict may name, picked or not. `l1` takes the steps of `ordered` too."""
        if self.schema is None or self.basis is not None:
            return list(self.terms)
        curves = self.schema.curves
        ordered = [own.name for own in curves if own.levels and name == "l1"]
        return [*self.schema.terms[: curves[0].first if curves else None], *ordered]

    def strengths(self, k: Setting | None, l1: Setting) -> Array:
        """Spread a scalar or a dict by name over the columns and levels. Plain columns get 0."""
        terms: list[Curve | CredTerm] = [*self.curves, *self.factors]
        if not isinstance(k, Mapping):
            k = {} if k is None else {own.name: k for own in terms}
        known = [own.name for own in self.schema.with_strength] if self.schema else []
        _require_known(list(k), known, "k", "cred() factor, ordered() or smooth()")
        fused = [
            own.name
            for own in self.curves
            if isinstance(l1, Mapping) and own.levels and own.name in l1
        ]
        if missing := [own.term for own in terms if own.name not in (*k, *fused)]:
            raise ValueError(
                f"There is no `k` for {listing(missing)}. Give each one, or "
                'tune it: bv.tune(learner, bv.KFold(data), over="k", key=key).'
            )
        parts = [jnp.zeros(self.plain)]
        for own in terms:
            value = as_floats(k.get(own.name, 0), "k")
            value = jnp.where(value > 0, value, jnp.nan) if own.name in k else value
            roughness = own.roughness if isinstance(own, Curve) else [1] * len(own)
            parts.append(value * np.array(roughness, value.dtype))
        return jnp.concatenate(parts)


def spelled(term: str, known: Sequence[str]) -> str:
    """The one of the `known` terms that differs from it in no more than spacing, if any."""
    alike = (own for own in known if own.replace(" ", "") == term.replace(" ", ""))
    return term if term in known else next(alike, term)


def _code_or_none(code: Array, size: int) -> Array:
    return jnp.where(code < 0, size, code).astype(jnp.int32)


def _require_margins(schema: Schema, terms: Sequence[str], intercept: bool) -> None:
    """Without the terms that it is coded against, a factor's base level would be held at 0."""
    present = {*terms, *(set(schema.coded_against) - set(schema.terms) - {"1"})}
    for term in dict.fromkeys(terms):
        for needed in schema.coded_against.get(term, ()):
            if needed == "1" and not intercept:
                raise ValueError(
                    f"{term!r} has no column for its base level, which the intercept stands for. "
                    "Keep the intercept: the predictions are those of a column for every level."
                )
            if needed != "1" and needed not in present:
                raise ValueError(
                    f"`terms` has {term!r} without {needed!r}, which holds some of its columns. "
                    "Add that term, or write a formula without it."
                )


def _require_known(wanted: Sequence[str], known: Sequence[str], name: str, kind: str) -> None:
    for term in wanted:
        if term not in known:
            hint = suggestion(term, known) if known else "The data has none."
            raise ValueError(f"`{name}` names {term!r}, which is no {kind}. {hint}")
