"""Scoring classifiers, and learners whose outcomes are vectors."""

from collections.abc import Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bvjax._base.pytree import static
from bvjax._core.data import Data, count_classes
from bvjax._core.design import Points
from bvjax._core.model import Model
from bvjax._families.classes import Categorical, OfClasses, as_rows, classes_of
from bvjax._families.families import Binomial
from bvjax._families.family import Family
from bvjax._families.scales import LogProbabilities, Scale, Votes, scale_of
from bvjax._kernels.tangents import refusing_derivatives
from bvjax._learners.composite import Composite
from bvjax._learners.learner import Learner
from bvjax._learners.path import solve_from
from bvjax._sources.source import Sampler

_without_derivative = refusing_derivatives(
    "ZeroOne has no gradient. Use bv.sweep, or score by bv.Categorical."
)


def on_one_scale(
    learners: Sequence[Learner], sampler: Sampler, loss: Family
) -> tuple[list[Learner], Family]:
    """The learners and the loss, ready to be summed. Those of plain numbers stay as they are."""
    learners = [for_classes(learner, sampler, loss) for learner in learners]
    has_classes = any(isinstance(own, OfClasses) for own in (loss, *(one.loss for one in learners)))
    is_confident = loss == Binomial() and any(learner.gives_logits for learner in learners)
    if not (has_classes or is_confident or sampler.test.y.ndim > 1):
        return learners, loss
    y = sampler.test.y
    width = y.shape[1] if y.ndim > 1 else classes_of(loss)
    scale = scale_of(loss, width or _width(learners[0], sampler))
    _require_labels(sampler, scale)
    return [_OnScale(learner, scale) for learner in learners], scale


def for_classes(learner: Learner, sampler: Sampler, loss: Family | None) -> Learner:
    if not isinstance(learner.loss, OfClasses) or learner.loss.classes is not None:
        return learner
    outcomes = [rows.y for rows in (sampler.test, sampler.pooled) if rows is not None]
    is_binary = sampler.knows_truth and sampler.test.y.ndim == 1
    return learner.for_classes(classes_of(loss) or (2 if is_binary else count_classes(outcomes)))


def first_predictions(learner: Learner, sampler: Sampler, key: Array) -> Array:
    """Those of a fit to the first training set, for callers that only trace them."""
    model = learner.solve(sampler.draw(key, jnp.int32(0)), key)
    return model.mean(sampler.test.x, sampler.test.offset)


def _width(learner: Learner, sampler: Sampler) -> int:
    shape = jax.eval_shape(first_predictions, learner, sampler, jax.random.key(0)).shape
    return shape[1] if len(shape) > 1 else 2


def _require_labels(sampler: Sampler, scale: Scale) -> None:
    family = Binomial() if scale.width <= 2 else Categorical(scale.width)
    for name, rows in {"test.y": sampler.test, "data.y": sampler.pooled}.items():
        if rows is not None and rows.y.ndim == 1:
            family.require_outcomes(rows.y, name, rows.weight)


class _ScaledModel(Model):
    model: Model
    scale: Scale = static()

    def mean(self, x: Points, offset: Array | None) -> Array:
        logs = (
            self.model.log_probabilities(x, offset)
            if isinstance(self.scale, LogProbabilities)
            else None
        )
        found = self.model.mean(x, offset) if logs is None else logs
        if found.shape[1:] != (self.scale.width,) and (found.ndim, self.scale.width) != (1, 2):
            raise ValueError(
                f"The model predicts shape {found.shape} for {len(x):,} rows, but "
                f"{self.scale.public} needs {self.scale.width} numbers for each."
            )
        if isinstance(self.scale, Votes):
            found = _without_derivative(found)
        return found if logs is not None else self.scale.from_means(as_rows(found, 2))


class _OnScale(Composite):
    """Its models predict on the scale, and not means."""

    learner: Learner
    _scale: Scale = static()  # a plain name would hide the learner's own setting

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> Model:
        return self._scaled(solve_from(self.learner, warm_start, data, key))

    def init_warm_start(
        self, data: Data, key: Array | None, earlier: PyTree = None
    ) -> tuple[Model, PyTree]:
        model, warm_start = self.learner.init_warm_start(data, key, earlier)
        return self._scaled(model), warm_start

    def _scaled(self, model: Model) -> Model:
        return _ScaledModel(model.status, model, self._scale)

    def for_one_fit(self, x: Points, is_reml: bool) -> NoReturn:
        raise ValueError("One fit cannot score classes or vectors. Use bv.KFold.")

    def lean(self) -> Self:
        return self.with_each(lambda part: part.lean())

    def check(self, data: Data) -> None:
        self.learner.check(data)

    @property
    def is_random(self) -> bool:
        return self.learner.is_random

    @property
    def takes_vectors(self) -> bool:
        return self.learner.takes_vectors

    @property
    def batch_size(self) -> int | None:
        return self.learner.batch_size

    def __repr__(self) -> str:
        return repr(self.learner)
