"""From predictors to the columns that a linear learner fits, and from settings to each column."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import as_floats, float_type
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._core.design import Design, Points, schema_of, values_of
from bvjax._host.messages import listing, suggestion
from bvjax._host.schema import CredTerm, Schema
from bvjax._solvers.inputs import Inputs, crossing_of

# The Hessian has a column for each level of the smaller `cred` factors, up to so many in all.
_MOST_LEVELS_TO_EXPAND = 320
_MOST_LEVELS_TO_EXPAND_ALL = 64  # past which the largest factor is quicker to eliminate

Setting = Array | Mapping[str, Array]


class Features(Pytree):
    """The columns of a linear model: those of `x`, some terms of a design, or a basis of `x`.

    The levels of `cred` factors follow them: first the `expanded` ones, and then the `coded`.
    """

    basis: Callable[[Array], Array] | None
    schema: Schema | None = static()
    picked: tuple[int, ...] | None = static(default=None)
    is_shifted: bool = static(default=False)  # by the schema's origin, which the intercept absorbs
    names: tuple[str, ...] = static(default=())
    terms: tuple[str, ...] = static(default=())
    expanded: tuple[CredTerm, ...] = static(default=())
    coded: tuple[CredTerm, ...] = static(default=())

    @classmethod
    def of(
        cls,
        x: Points,
        basis: Callable[[Array], Array] | None,
        terms: Sequence[str] | None,
        intercept: bool,
    ) -> Features:
        self = cls(basis, schema := schema_of(x))
        if schema is not None:
            self = self._picking(schema, terms, is_shifted=intercept and basis is None)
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

    def _picking(self, schema: Schema, terms: Sequence[str] | None, is_shifted: bool) -> Features:
        known = (*schema.terms, *(factor.term for factor in schema.factors))
        _require_known(terms or (), known, "terms", "term")
        wanted = known if terms is None else terms
        picked = tuple(i for i, term in enumerate(schema.terms) if term in wanted)
        factors = sorted((factor for factor in schema.factors if factor.term in wanted), key=len)
        sizes = list(itertools.accumulate(map(len, factors)))
        small = sum(size <= _MOST_LEVELS_TO_EXPAND for size in sizes[:-1])
        small += bool(sizes) and sizes[-1] <= _MOST_LEVELS_TO_EXPAND_ALL
        return evolve(
            self,
            picked=None if terms is None else picked,
            is_shifted=is_shifted,
            names=tuple(schema.names[i] for i in picked),
            terms=tuple(schema.terms[i] for i in picked),
            expanded=tuple(factors[:small]),
            coded=tuple(reversed(factors[small:])),
        )

    @property
    def factors(self) -> tuple[CredTerm, ...]:
        return self.expanded + self.coded

    @property
    def size(self) -> int:
        """The number of columns and levels."""
        return len(self.names) + sum(map(len, self.factors))

    def inputs(self, x: Points) -> Inputs:
        if not isinstance(x, Design):
            return Inputs(self._matrix(x))
        dummies: dict[range, Array] = {}
        if self.basis is None:
            picked = list(range(len(x.names)) if self.picked is None else self.picked)
            for number, run in enumerate(x.schema.runs):
                if run[0] in picked:
                    first = picked.index(run[0])
                    dummies[range(first, first + len(run))] = x.codes[:, number] - 1
            coded = {place for own in dummies for place in own}
            rest = [column for place, column in enumerate(picked) if place not in coded]
            loose = values_of(x, self._origin(), rest)
        else:
            loose = self._matrix(x)
        ends = itertools.accumulate(map(len, self.expanded), initial=len(self.names))
        for factor, places in zip(self.expanded, itertools.pairwise(ends), strict=True):
            dummies[range(*places)] = x.codes_of(factor)
        levels = tuple(map(len, self.coded))
        codes = [*dummies.values(), *map(x.codes_of, self.coded)]
        inputs = Inputs(
            loose,
            tuple(map(_code_or_none, codes, (*map(len, dummies), *levels), strict=True)),
            tuple(dummies),
            levels,
            has_dummies=bool(x.schema.levels),
        )
        return evolve(inputs, crossing=crossing_of(inputs))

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

    def dense_origin(self) -> np.ndarray:
        """What `inputs` takes off each of its dense columns."""
        origin = np.zeros(len(self.names) + sum(map(len, self.expanded)), float_type())
        if self.schema and self.is_shifted:
            picked = slice(None) if self.picked is None else list(self.picked)
            origin[: len(self.names)] = self.schema.origin[picked]
        return origin

    def by_factor(self, values: Array) -> dict[str, Array]:
        """Part values for the columns and levels, along the last axis, among the factors."""
        ends = np.cumsum([len(self.names), *map(len, self.factors)])
        parts = dict(zip(self.factors, jnp.split(values, ends, axis=-1)[1:], strict=False))
        return {
            f.name: parts[f] for f in (self.schema.factors if self.schema else ()) if f in parts
        }

    def per_column(self, setting: Setting, name: str) -> Array:
        """Spread a scalar, an array or a dict by term over the columns. Other terms get 0."""
        setting = jax.tree.map(lambda leaf: as_floats(leaf, name), setting)  # x64 may have changed
        if isinstance(setting, Mapping):
            known = self.schema.terms if self.schema and self.basis is None else self.terms
            _require_known(list(setting), known, name, "ordinary term")
            values = jnp.stack([*setting.values(), jnp.zeros(())])
            place = {term: i for i, term in enumerate(setting)}
            return values[np.array([place.get(term, -1) for term in self.terms], int)]
        if setting.shape not in [(), (len(self.names),)]:
            raise ValueError(
                f"`{name}` has shape {setting.shape}, but there are {len(self.names)} columns "
                "besides the intercept. Pass one value, one for each column, or a dict by term."
            )
        return jnp.broadcast_to(setting, len(self.names))

    def per_level(self, k: Setting | None) -> list[Array]:
        """Spread a scalar or a dict by factor over the levels of each factor."""
        if not isinstance(k, Mapping):
            k = {} if k is None else {factor.name: k for factor in self.factors}
        known = [factor.name for factor in self.schema.factors] if self.schema else []
        _require_known(list(k), known, "k", "cred() factor")
        if missing := [factor.term for factor in self.factors if factor.name not in k]:
            raise ValueError(
                f"There is no `k` for {listing(missing)}. Give each factor one, or "
                'tune it: bv.tune(learner, bv.KFold(data), over="k", key=key).'
            )
        return [jnp.full(len(factor), as_floats(k[factor.name], "k")) for factor in self.factors]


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
