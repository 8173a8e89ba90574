"""A learner from the user's own JAX code."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import as_floats, finite_or_zero, float_type, is_traced
from bvjax._base.pytree import Pytree, brief, evolve, static, with_leaves
from bvjax._base.status import Status
from bvjax._core.data import Data, as_data, refuse_offset
from bvjax._core.design import Points, refuse_factors, values_of
from bvjax._core.functions import watched
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._families.families import Gaussian
from bvjax._kernels.tangents import with_absent_rows
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """Anything at all, as a static field."""

    value: PyTree = dataclasses.field(hash=False)


class _Parted(Pytree):
    """A user's tree, whose leaves that are not arrays, such as activations, are static."""

    arrays: list[PyTree]
    rest: _Fixed = static()

    @classmethod
    def of(cls, tree: PyTree) -> _Parted:
        leaves, structure = jax.tree.flatten(tree)
        arrays = [
            leaf if isinstance(leaf, Array | np.ndarray | np.generic) else None for leaf in leaves
        ]
        others = [
            leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
        ]
        return cls(arrays, _Fixed((structure, others)))

    def joined(self) -> PyTree:
        structure, others = self.rest.value
        pairs = zip(self.arrays, others, strict=True)
        return structure.unflatten([other if array is None else array for array, other in pairs])


class CustomModel(Model):
    _trained: _Parted
    _apply: Callable[[PyTree, Array], Array]

    @property
    def trained(self) -> PyTree:
        """What `train` gave."""
        return self._trained.joined()

    def mean(self, x: Points, offset: Array | None) -> Array:
        refuse_offset(offset, "Custom")
        values = values_of(x).reshape(len(x), *(self._layout.row_shape or ()))
        means = self._apply(self.trained, values)
        if getattr(means, "shape", None) != (len(x),):
            given = f"shape {means.shape}" if hasattr(means, "shape") else type(means).__name__
            raise ValueError(
                f"`apply` gave {given} for {len(x):,} rows. "
                f"It must give one mean for each row, in shape ({len(x)},)."
            )
        return means.astype(float_type())

    def explanation(self) -> str:
        return " `apply` gave NaN or infinity on the training rows." * int(
            self.status == Status.NOT_CONVERGED
        )


class Custom(Learner):
    """Any pure JAX code.

    Args:
        train: `train(data, key, **settings)` gives any pytree. `data` holds the drawn rows
            themselves. Where their number varies, some are repeated at weight 0 to fill it out.
        apply: `apply(that, x)` gives one mean for each row of `x`.
        settings: floats and arrays are leaves, which `tune` can turn. The rest are static.
    """

    train: Callable[..., Any]
    apply: Callable[[PyTree, Array], Array]
    _settings: dict[str, _Parted]

    def __init__(
        self, train: Callable[..., PyTree], apply: Callable[[PyTree, Array], Array], **settings: Any
    ) -> None:
        self._set(
            train=watched(train, "train"),
            apply=watched(apply, "apply"),
            _settings={name: _as_setting(value, name) for name, value in settings.items()},
        )

    @property
    def settings(self) -> dict[str, PyTree]:
        return {name: value.joined() for name, value in self._settings.items()}

    @property
    def is_random(self) -> bool:
        return True

    def setting_names(self) -> list[str]:
        return ["train", "apply", *self._settings]

    def setting(self, name: str) -> PyTree:
        return self.settings[name] if name in self._settings else super().setting(name)

    def with_setting(self, name: str, value: PyTree) -> Learner:
        if name not in self._settings:
            return super().with_setting(name, value)
        own = evolve(self._settings[name], arrays=jax.tree.leaves(value))
        return evolve(self, _settings=self._settings | {name: own})

    def search_space(self, name: str, data: Data) -> SearchSpace:
        if type(value := self.setting(name)) is int:
            raise ValueError(
                f"`{name}` is an integer, so it is static. Write {float(value)} to tune it, or try "
                "values with bv.sweep."
            )
        return super().search_space(name, data)

    def replace(self, **settings: Any) -> Self:
        for name, value in settings.items():  # a float stays a leaf, even if typed as 1
            if isinstance(self.setting(name), Array) and isinstance(value, int):
                settings[name] = float(value)
        return type(self)(**{"train": self.train, "apply": self.apply} | self.settings | settings)

    def fit(self, data: Data, key: Array | None = None) -> Model:
        if not is_traced(weight := as_data(data, "data").weight) and not np.asarray(weight).all():
            data = data.take(np.flatnonzero(weight))
        return super().fit(data, key)

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> CustomModel:
        refuse_factors(data.x, "Custom")
        refuse_offset(data.offset, "Custom")
        rows = _drawn_rows(data)
        try:
            trained = _Parted.of(self.train(rows, key, **self.settings))
        except TypeError as error:
            if key is None:
                error.add_note("`fit` was given no key. If `train` uses one, call fit(data, key).")
            raise
        if data.count is None and data.most_rows is None:
            trained = _with_absent_rows(trained, self, data, key)
        model = CustomModel(jnp.int32(Status.OK), trained, self.apply, _layout=Layout.of(data.x))
        status = jnp.where(
            jnp.isfinite(model.mean(rows.x, None)).all(), Status.OK, Status.NOT_CONVERGED
        )
        status = jnp.where(data.is_valid(Gaussian()), status, Status.INVALID)
        return evolve(model, status=status.astype(jnp.int32))

    def __repr__(self) -> str:
        settings = "".join(f", {name}={brief(value)}" for name, value in self.settings.items())
        return f"Custom({brief(self.train)}, {brief(self.apply)}{settings})"


def _as_setting(value: PyTree, name: str) -> _Parted:
    def convert(leaf: Any) -> PyTree:
        is_float = (
            isinstance(leaf, float | np.ndarray | np.floating)
            and np.asarray(leaf).dtype.kind == "f"
        )
        return as_floats(leaf, name) if is_float else leaf

    return _Parted.of(jax.tree.map(convert, value))


def _with_absent_rows(trained: _Parted, learner: Custom, data: Data, key: Array | None) -> _Parted:
    """`train` never sees the rows of weight 0, except to find the derivative in their weights."""

    def floats_of(tree: _Parted) -> dict[int, Array]:
        leaves = enumerate(jax.tree.leaves(tree))
        return {i: leaf for i, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}

    def on_all_rows(given: tuple[Custom, Data, Array | None], weight: Array) -> dict[int, Array]:
        learner, data, key = given
        rows = evolve(data, x=values_of(data.x), prior_weight=weight)
        rows = jax.tree.map(finite_or_zero, rows)
        return floats_of(_Parted.of(learner.train(rows, key, **learner.settings)))

    given = learner, data, key
    return with_leaves(
        trained, with_absent_rows(on_all_rows, floats_of(trained), given, data.weight)
    )


def _drawn_rows(data: Data) -> Data:
    """Each row as often as it was drawn. Copies for which there is no room become weight."""
    wanted, most = data.copies, data.most_rows or len(data)
    is_drawn = wanted > 0
    room = jnp.clip((most - is_drawn.sum()) / jnp.maximum(jnp.sum(wanted - is_drawn), 1), 0, 1)
    copies = jnp.where(
        wanted.sum() <= most, wanted, is_drawn + ((wanted - is_drawn) * room).astype(int)
    )
    data = evolve(data, prior_weight=data.prior_weight * wanted / jnp.maximum(copies, 1))
    size, places = copies.sum(), jnp.arange(most)
    drawn = jnp.repeat(jnp.arange(len(data)), copies, total_repeat_length=most)
    # Padding is spread evenly over the rows, so that code which ignores weights is hardly moved.
    spare = (places - size + 0.5) * size / jnp.maximum(most - size, 1)
    rows = drawn[jnp.where(places < size, places, spare.astype(int))]
    plain = evolve(data, x=values_of(data.x), count=None, most_rows=None)
    taken = jax.tree.map(lambda leaf: finite_or_zero(leaf)[rows], plain)
    return evolve(taken, prior_weight=taken.prior_weight * (places < size))
