"""A learner that tunes itself on each training set."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from bvjax._base.arrays import Numbers, as_count
from bvjax._base.pytree import evolve, signature, static
from bvjax._base.status import Status
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._core.summary import Summary
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._kernels import backend, tangents
from bvjax._learners.composite import Composite
from bvjax._learners.learner import Learner, as_learner
from bvjax._learners.ridge import Ridge
from bvjax._learners.tariff import inheriting
from bvjax._solvers.factor import factorize
from bvjax._sources.kfold import KFold
from bvjax._sources.one_fit import REML, LeaveOneOut, refuse_lasso
from bvjax._tuning.angles import Angles, flattened, shaped_like
from bvjax._tuning.objective import as_names, with_settings
from bvjax._tuning.traced_search import Evaluate, Minimum, minimize
from bvjax._verbs.one_fit import OneFit
from bvjax._verbs.risk import Risk
from bvjax._verbs.scaled import on_one_scale
from bvjax._verbs.streams import Streams

_SOURCES = {"loo": LeaveOneOut, "reml": REML}
_BREADTH_OF_RIDGE = 2  # powers of ten, which its spectrum makes cheap
_only_once = tangents.refusing_derivatives(
    "Tuned has first derivatives only. For more, fit at its model's `settings`."
)


class TunedModel(Model):
    """The fit at the chosen `settings`. It has the attributes of that `model` too."""

    model: Model
    settings: dict[str, PyTree]

    @property
    def family(self) -> Family:
        return self.model.family

    def trained_on(self, data: Data) -> Model:
        return evolve(super().trained_on(data), model=self.model.trained_on(data))

    def predict(self, x: Numbers, offset: Numbers = None) -> Array:
        return evolve(self.model, status=self.status).predict(x, offset)

    def accept(self, x: Any, name: str) -> Points:
        return self.model.accept(x, name)

    def mean(self, x: Points, offset: Array | None) -> Array:
        return self.model.mean(x, offset)

    def log_probabilities(self, x: Points, offset: Array | None) -> Array | None:
        return self.model.log_probabilities(x, offset)

    def summarize(self, data: Data) -> Summary:
        return self.model.summarize(data)

    def ratings(self, data: Data) -> dict[str, Rating]:
        return inheriting(self.model, self).ratings(data)

    def explanation(self) -> str:
        if self.model.status == Status.OK:
            return " The search found no minimum, as when a row has a level to itself."
        return self.model.explanation()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(inheriting(self.model, self), name)


class Tuned(Composite):
    """Tunes `learner` on each training set, and then fits it.

    Args:
        over: a setting's name, or several, as for `tune`.
        by: "loo", "reml" or a number of folds. Copies of one row are left out together.
    """

    learner: Learner
    over: tuple[str, ...] = static()
    by: str | int = static()
    _is_lean: bool = static()

    def __init__(
        self, learner: Learner, over: str | Sequence[str] = "penalty", *, by: str | int = "loo"
    ) -> None:
        over = as_names(over)
        if isinstance(by, str):
            refuse_lasso(over)
        as_learner(learner, "learner").require_settings(over)
        if isinstance(by, str) and by not in _SOURCES:
            raise ValueError(f'`by` must be "loo", "reml" or a number of folds, not {by!r}.')
        by = by if isinstance(by, str) else as_count(by, "by", least=2)
        self._set(learner=learner, over=over, by=by, _is_lean=False)

    @property
    def loss(self) -> Family | None:
        return self.learner.loss

    @property
    def takes_vectors(self) -> bool:
        return self.learner.takes_vectors and not isinstance(self.by, str)

    @property
    def gives_logits(self) -> bool:
        return self.learner.gives_logits

    @property
    def is_random(self) -> bool:
        return not isinstance(self.by, str) or self.learner.is_random

    @property
    def batch_size(self) -> int | None:
        """Searches in a batch all last as long as its longest."""
        return None if self._ridge else backend.batch_size(on_cpu=1)

    def most_parameters(self, data: Data) -> float | None:
        return self.learner.most_parameters(data)

    def setting_names(self) -> list[str]:
        tuned = {*self.over, *(f"learner.{name}" for name in self.over)}
        return [name for name in super().setting_names() if name not in tuned]

    def check(self, data: Data) -> None:
        self.learner.check(data)
        if not isinstance(self.by, str):
            KFold(data, self.by).check_tunable(self.over)

    def check_settings(self, x: Points) -> None:
        self.learner.check_settings(x)
        if isinstance(self.by, str):
            self.learner.for_one_fit(x, self.by == "reml")

    def specialized(self, x: Points | None = None) -> Tuned:
        if any(name.rpartition(".")[2] == "l1" for name in self.over):
            return self  # a lasso that starts at 0 must still be compiled
        return super().specialized(x)

    def lean(self) -> Tuned:
        lean = self.learner.lean()
        return evolve(self, learner=lean, _is_lean=signature(lean) != signature(self.learner))

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> TunedModel:
        self.check_settings(data.x)
        if self.by == "loo":
            LeaveOneOut(data)  # refuses groups
        fixed = lax.stop_gradient((self.learner, data))
        spaces = [fixed[0].search_space(name, fixed[1]) for name in self.over]
        starts = [jax.tree.map(jnp.asarray, space.value) for space in spaces]
        breadth = functools.reduce(jnp.maximum, (space.breadth for space in spaces))
        coordinates = jax.tree.map(jnp.asarray, Angles.of(spaces))
        best = _search((self, data, key), starts, coordinates, breadth)
        values = shaped_like(starts, best.coordinates.values(best.angles))
        learner = with_settings(self.learner, self.over, values)
        model = learner.solve(data, key)
        # A lean fit may fail where a careful one would not, and so turn the search aside.
        is_void = ~jnp.isfinite(best.value) | best.is_cut_short | best.has_failed & self._is_lean
        status = jnp.where(
            (model.status == Status.OK) & is_void, Status.NOT_CONVERGED, model.status
        )
        settings = {name: learner.setting(name) for name in self.over}
        return TunedModel(status.astype(jnp.int32), model, settings)

    @property
    def _ridge(self) -> Ridge | None:
        """The learner, if one decomposition gives its criterion at every penalty."""
        has_spectrum = self.over == ("penalty",) and isinstance(self.by, str)
        return self.learner if has_spectrum and isinstance(self.learner, Ridge) else None


_Work = tuple[Tuned, Data, Array | None]


def _criterion(work: _Work, like: list[PyTree]) -> tuple[Evaluate, PyTree]:
    """As a function of the tuned numbers, and its first warm start."""
    tuned, data, key = work
    streams, loss = Streams.of(jax.random.key(0) if key is None else key), tuned.loss or Gaussian()

    def learner_at(values: Array) -> Learner:
        return with_settings(tuned.learner, tuned.over, shaped_like(like, values))

    if isinstance(by := tuned.by, str):
        sampler = _SOURCES[by](data).sampler(streams.test_key)

        def of_one_fit(values: Array, warm_start: PyTree) -> tuple[Array, PyTree]:
            own = evolve(OneFit.of(learner_at(values), sampler, loss), warm_start=warm_start)
            value, (status_counts, warm_start) = own.evaluate()
            return jnp.where(status_counts[Status.OK] > 0, value, jnp.nan), warm_start

        first = OneFit.of(learner_at(flattened(like)), sampler, loss)
        return of_one_fit, first.learner.blank_start(first.data)

    folds = KFold(data, by).sampler(streams.test_key)

    def of_folds(values: Array, _: None) -> tuple[Array, None]:
        (learner,), scale = on_one_scale([learner_at(values)], folds, loss)
        reducer = Risk(learner, None, folds, streams, scale)
        total, status_counts = reducer.summand(jnp.arange(by), jnp.ones(by, bool))
        return jnp.where(status_counts[Status.OK] == by, total, jnp.nan), None

    return of_folds, None


@jax.custom_jvp
def _search(work: _Work, starts: list[PyTree], coordinates: Angles, breadth: Array) -> Minimum:
    tuned, data, key = work
    if tuned._ridge is None:
        rough = evolve(tuned, learner=tuned.learner.rough()) if isinstance(tuned.by, str) else tuned
        evaluate, warm_start = _criterion((rough, data, key), starts)
        return minimize(evaluate, coordinates, flattened(starts), breadth, 1, warm_start)
    spectrum = tuned._ridge.spectrum(data)
    criterion = spectrum.reml if tuned.by == "reml" else spectrum.leave_one_out
    return minimize(
        lambda values, _: (criterion(values[0]), None),
        coordinates,
        flattened(starts),
        jnp.maximum(breadth, _BREADTH_OF_RIDGE),
        0.5,
        None,
    )


@functools.partial(_search.defjvp, symbolic_zeros=True)
def _search_jvp(primals: PyTree, changes: PyTree) -> tuple[PyTree, PyTree]:
    """The angles move so that the criterion's gradient stays 0."""
    found = _search(*primals)
    still = jax.tree.map(tangents.zero_tangent, found)
    if not (moving := tangents.moving(changes[0])):
        return found, still
    (work, starts), best = _only_once(primals[:2]), lax.stop_gradient(found)

    def gradient(angles: Array, work: _Work) -> Array:
        evaluate = _criterion(work, starts)[0]
        return jax.grad(lambda angles: evaluate(best.coordinates.values(angles), None)[0])(angles)

    # Masking the tangents keeps a failed search's NaN from what it shares with its neighbours.
    ok = jnp.isfinite(best.value)
    moving = {leaf: jnp.where(ok, change, 0) for leaf, change in moving.items()}
    push = tangents.change_in(functools.partial(gradient, best.angles), work, moving)
    factor = factorize(jax.jacfwd(gradient)(best.angles, work))
    factor = evolve(factor, whitening=jnp.where(factor.clear[None], factor.whitening, 0))
    change = -jnp.where(ok, factor.solve(push), 0)
    return found, still._replace(angles=change)
