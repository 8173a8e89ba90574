"""A learner from the user's own JAX code."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import Numbers, aligned, finite_or_zero, float_type, is_integer, is_traced
from bvjax._base.pytree import brief, evolve, static, with_leaves
from bvjax._base.status import Status, unless_invalid
from bvjax._core.data import Data, as_data, refuse_offset
from bvjax._core.design import Points, refuse_factors, values_of
from bvjax._core.functions import watched
from bvjax._core.layout import Layout
from bvjax._core.model import Model
from bvjax._core.settings import Partitioned, WithOwnSettings, as_settings
from bvjax._families.classes import ANY_CLASSES, sums_to_one
from bvjax._families.families import Binomial, Gaussian
from bvjax._families.family import Family
from bvjax._families.links import LINKS
from bvjax._host.messages import suggestion
from bvjax._kernels.tangents import with_absent_rows
from bvjax._learners.learner import Learner
from bvjax._learners.search_space import SearchSpace

_LINKS = ("log", "logit", "softmax")


class CustomModel(Model):
    _trained: Partitioned
    _apply: Callable[[PyTree, Array], Array]
    _link: str | None = static()
    _is_integer: bool = static()

    @property
    def trained(self) -> PyTree:
        """What `train` gave."""
        return self._trained.joined()

    def for_predicting(self, x: Numbers) -> CustomModel:
        if not self._is_integer or is_integer(x):
            return self
        is_whole = not is_traced(x) and bool(np.all(np.asarray(x) % 1 == 0))
        return evolve(self, _is_integer=is_whole)

    def mean(self, x: Points, offset: Array | None) -> Array:
        found = self._predictor(x, offset)
        if self._link == "softmax":
            return jax.nn.softmax(found)
        return found if self._link is None else LINKS[self._link].inverse(found)

    def log_probabilities(self, x: Points, offset: Array | None) -> Array | None:
        if self._link not in ("logit", "softmax"):
            return None
        logits = self._predictor(x, offset)
        return jax.nn.log_softmax(
            jnp.stack([0 * logits, logits], 1) if logits.ndim == 1 else logits
        )

    def _predictor(self, x: Points, offset: Array | None) -> Array:
        if self._link is None:
            refuse_offset(offset, "Custom")
        values = values_of(x).reshape(len(x), *(self._layout.row_shape or ()))
        found = self._apply(self.trained, values.astype(int) if self._is_integer else values)
        shape = getattr(found, "shape", None)
        ranks = {"softmax": [2], "logit": [1]}.get(self._link or "", [1, 2])
        if shape is None or shape[:1] != (len(x),) or len(shape) not in ranks or shape[1:] == (1,):
            wanted = " or ".join(f"({len(x)},{' outputs' * (rank - 1)})" for rank in ranks)
            raise ValueError(
                f"`apply` gave {type(found).__name__ if shape is None else f'shape {shape}'} for "
                f"{len(x):,} rows. It must give one mean for each row, in shape {wanted}."
            )
        found = found.astype(float_type())
        if self._is_integer:  # a fraction must never pass for the integer below it
            is_whole = (values % 1 == 0).reshape(len(x), -1).all(axis=1)
            is_whole, found = aligned(is_whole, found.T)
            found = jnp.where(is_whole, found, jnp.nan).T
        return found if offset is None else jnp.add(*aligned(found.T, offset)).T

    def explanation(self) -> str:
        if self.status != Status.NOT_CONVERGED:
            return ""
        return " `apply` gave NaN or infinity on the training rows."


class Custom(WithOwnSettings, Learner):
    """Any pure JAX code.

    Args:
        train: `train(data, key, **settings)` gives any pytree. `data` holds the drawn rows
            themselves. Where their number varies, some are repeated at weight 0 to fill it out.
        apply: `apply(that, x)` gives one mean, or one row of them, for each row of `x`.
        link: "log", "logit" or "softmax", if `apply` gives the linear predictor instead.
        settings: floats and arrays are leaves, which `tune` can turn. The rest are static.
    """

    named: ClassVar[tuple[str, ...]] = ("train", "apply", "link")

    train: Callable[..., Any]
    apply: Callable[[PyTree, Array], Array]
    link: str | None = static()
    _settings: dict[str, Partitioned]

    def __init__(
        self,
        train: Callable[..., PyTree],
        apply: Callable[[PyTree, Array], Array],
        *,
        link: str | None = None,
        **settings: Any,
    ) -> None:
        if link is not None and link not in _LINKS:
            raise ValueError(f"Custom has no `link` {link!r}. {suggestion(link, _LINKS)}")
        self._set(
            train=watched(train, "train"),
            apply=watched(apply, "apply"),
            link=link,
            _settings=as_settings(settings),
        )

    @property
    def loss(self) -> Family | None:
        return {"logit": Binomial(), "softmax": ANY_CLASSES}.get(self.link or "")

    @property
    def takes_vectors(self) -> bool:
        return True

    @property
    def gives_logits(self) -> bool:
        return self.link == "logit"

    @property
    def is_random(self) -> bool:
        return True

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

    def fit(self, data: Data, key: Array | None = None) -> Model:
        if not is_traced(weight := as_data(data, "data").weight) and not np.asarray(weight).all():
            data = data.take(np.flatnonzero(weight))
        model = super().fit(data, key)
        if data.y.ndim == 1 and self.loss is None and not is_traced((model, data)):
            _require_one_mean_or_chances(model, data)
        return model

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> CustomModel:
        refuse_factors(data.x, "Custom")
        if self.link is None:
            refuse_offset(data.offset, "Custom")
        rows = _drawn_rows(data)
        try:
            trained = Partitioned.of(self.train(_as_given(rows), key, **self.settings))
        except TypeError as error:
            if key is None:
                error.add_note("`fit` was given no key. If `train` uses one, call fit(data, key).")
            raise
        if data.count is None and data.most_rows is None:
            trained = _with_absent_rows(trained, self, data, key)
        statics = self.link, data.is_integer
        model = CustomModel(
            jnp.int32(Status.OK), trained, self.apply, *statics, _layout=Layout.of(data.x)
        )
        fitted = model._predictor(rows.x, None)
        if data.y.ndim > 1 and fitted.shape != rows.y.shape:
            raise ValueError(
                f"`apply` gave shape {fitted.shape}, but `y` has shape {rows.y.shape}."
            )
        status = jnp.where(jnp.isfinite(fitted).all(), Status.OK, Status.NOT_CONVERGED)
        status = unless_invalid(data.is_valid(Gaussian()), status)
        return evolve(model, status=status)

    def __repr__(self) -> str:
        link = f", link={self.link!r}" * (self.link is not None)
        return f"Custom({brief(self.train)}, {brief(self.apply)}{link}{self._shown_settings()})"


def _require_one_mean_or_chances(model: Model, data: Data) -> None:
    """For one outcome, only a classifier may predict several numbers."""
    shape = jax.eval_shape(lambda: model.mean(data.x, data.offset)).shape
    if len(shape) > 1 and not sums_to_one(model.mean(data.x, data.offset)).all():
        raise ValueError(
            f"`apply` gave shape {shape} for {len(data):,} rows. It must give one mean for each "
            f"row, in shape ({len(data)},), or probabilities that sum to 1. For logits, pass "
            'link="softmax".'
        )


def _with_absent_rows(
    trained: Partitioned, learner: Custom, data: Data, key: Array | None
) -> Partitioned:
    """`train` never sees the rows of weight 0, except to find the derivative in their weights."""

    def floats_of(tree: Partitioned) -> dict[int, Array]:
        leaves = enumerate(jax.tree.leaves(tree))
        return {i: leaf for i, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}

    def on_all_rows(given: tuple[Custom, Data, Array | None], weight: Array) -> dict[int, Array]:
        learner, data, key = given
        rows = evolve(data, x=values_of(data.x), prior_weight=weight)
        rows = jax.tree.map(finite_or_zero, rows)
        return floats_of(Partitioned.of(learner.train(_as_given(rows), key, **learner.settings)))

    given = learner, data, key
    return with_leaves(
        trained, with_absent_rows(on_all_rows, floats_of(trained), given, data.weight)
    )


def _as_given(rows: Data) -> Data:
    return evolve(rows, x=rows.x.astype(int)) if rows.is_integer else rows  # type: ignore[union-attr]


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
    plain = evolve(data, x=values_of(data.x), count=None, most_rows=None, most_distinct=None)
    taken = jax.tree.map(lambda leaf: finite_or_zero(leaf)[rows], plain)
    return evolve(taken, prior_weight=taken.prior_weight * (places < size))
