"""From predictors to the matrix that a linear learner fits."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.arrays import as_floats, float_type
from bvjax._core.design import Points, schema_of, values_of
from bvjax._core.pytree import Pytree, static
from bvjax._host.messages import suggestion


class Features(Pytree):
    """The columns of a linear model: those of `x`, some terms of a design, or a basis of `x`."""

    basis: Callable[[Array], Array] | None
    picked: tuple[int, ...] | None = static()
    origin: tuple[float, ...] = static()  # taken off the columns of `x`; the intercept absorbs it
    names: tuple[str, ...] = static()
    terms: tuple[str, ...] = static()

    @classmethod
    def of(
        cls,
        x: Points,
        basis: Callable[[Array], Array] | None,
        terms: Sequence[str] | None,
        intercept: bool,
    ) -> "Features":
        schema, picked = schema_of(x), None
        if terms is not None:
            if schema is None:
                raise ValueError("`terms` picks terms of a formula. Use Data.from_frame.")
            _require_terms(terms, schema.terms, "terms")
            picked = tuple(i for i, term in enumerate(schema.terms) if term in terms)
        if schema is None or basis is not None:
            width = jax.eval_shape(cls(basis, picked, (), (), ()).matrix, x).shape[1]
            names = tuple(f"x{i}" for i in range(width))
            return cls(basis, picked, (), names, names)
        kept = range(len(schema.names)) if picked is None else picked
        names, terms = (tuple(each[i] for i in kept) for each in (schema.names, schema.terms))
        return cls(None, picked, tuple(schema.origin.tolist()) if intercept else (), names, terms)

    def matrix(self, x: Points) -> Array:
        values = values_of(x, np.array(self.origin or 0.0))
        if self.picked is not None:
            values = values[:, np.array(self.picked, int)]
        if self.basis is not None:
            values = as_floats(self.basis(values), "basis(x)")
            if values.shape[:1] != (len(x),):
                raise ValueError(
                    f"`basis` gave shape {values.shape} for {len(x):,} rows. "
                    "It must give one row for each row of `x`."
                )
        return values.reshape(len(x), np.prod(values.shape[1:], dtype=int))

    def column_origin(self) -> np.ndarray:
        """What `matrix` takes off each of its columns."""
        if not self.origin:
            return np.zeros(len(self.names), float_type())
        origin = np.array(self.origin, float_type())
        return origin if self.picked is None else origin[list(self.picked)]

    def per_column(self, setting: Array | Mapping[str, Array], name: str) -> Array:
        """Spread a scalar, an array or a dict by term over the columns. Other terms get 0."""
        setting = jax.tree.map(lambda leaf: as_floats(leaf, name), setting)  # x64 may have changed
        if isinstance(setting, Mapping):
            _require_terms(list(setting), self.terms, name)
            values = jnp.stack([*setting.values(), jnp.zeros(())])
            place = {term: i for i, term in enumerate(setting)}
            return values[np.array([place.get(term, -1) for term in self.terms], int)]
        if setting.shape not in [(), (len(self.names),)]:
            raise ValueError(
                f"`{name}` has shape {setting.shape}, but there are {len(self.names)} columns "
                "besides the intercept. Pass one value, one for each column, or a dict by term."
            )
        return jnp.broadcast_to(setting, len(self.names))


def _require_terms(wanted: Sequence[str], known: Sequence[str], name: str) -> None:
    for term in wanted:
        if term not in known:
            raise ValueError(
                f"`{name}` names {term!r}, which is no term. {suggestion(term, known)}"
            )
