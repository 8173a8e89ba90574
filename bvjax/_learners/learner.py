"""What every learner offers, and all that the verbs know of one."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import POSITIVE, as_key, is_traced, to_host
from bvjax._base.namespace import xp
from bvjax._base.pytree import Configurable, Pytree, evolve, static
from bvjax._base.status import CAUSES, FitError, Status
from bvjax._core.data import Data, as_data, count_classes
from bvjax._core.design import Points
from bvjax._core.functions import current
from bvjax._core.model import Model
from bvjax._families.classes import OfClasses
from bvjax._families.family import Family
from bvjax._kernels.compiling import bare_jit
from bvjax._kernels.entry import entry_point
from bvjax._learners.lean import lean_first
from bvjax._learners.search_space import SearchSpace, no_gradient
from bvjax._learners.tariff import with_base

_SHORTCUTS = {"init_warm_start", "blank_start", "path_key", "as_path"}
_SHORTCUTS |= {"specialized", "for_design", "lean", "rough", "for_one_fit"}
_SHORTCUTS |= {"merges_ties", "takes_padding", "is_linear", "most_parameters", "drawing_columns"}


class Learner(Configurable):
    """Turns data into a model. A new learner needs only `solve`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        solvers = [base for base in cls.__mro__ if "solve" in vars(base) and base is not Learner]
        if len(solvers) > 1:
            # The shortcuts of later bases would bypass the first `solve`, or presume what it does.
            own = cls.__mro__[: cls.__mro__.index(solvers[0]) + 1]
            for name in _SHORTCUTS.difference(*map(vars, own)):
                setattr(cls, name, vars(Learner)[name])

    @entry_point
    def fit(self, data: Data, key: Array | None = None) -> Model:
        """Fit a model.

        A failure raises `FitError`. Under `jit` or `vmap` it sets the model's `status` instead.
        """
        self.check_outputs(as_data(data, "data").y)
        self.check(data)
        if isinstance(self.loss, OfClasses) and self.loss.classes is None:
            self = self.for_classes(count_classes([data.y]))
        self.check_settings(data.x)
        work = (
            current(self).specialized().for_design(data.x),
            data,
            None if key is None else as_key(key),
        )
        model = lean_first(_solve, work, lambda model: model.status)
        if not is_traced(model.status) and (status := Status(int(model.status))) != Status.OK:
            cause, remedy = CAUSES[status]
            raise FitError(f"The fit is {cause}.{model.explanation()} {remedy}", status)
        return with_base(model, data)

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> Model:
        """Fit without raising on traced values.

        `warm_start` is passed only to a learner whose `init_warm_start` gives one.
        """
        raise NotImplementedError

    def solve_from(self, warm_start: PyTree, data: Data, key: Array | None) -> Model:
        return self.solve(data, key) if warm_start is None else self.solve(data, key, warm_start)

    def init_warm_start(
        self, data: Data, key: Array | None, earlier: PyTree = None
    ) -> tuple[Model, PyTree]:
        """Fit typical data, and keep whatever speeds up later fits to the same `x`.

        `earlier` is what this gave for the same data under other continuous settings.
        """
        return self.solve(data, key), None

    @property
    def has_warm_start(self) -> bool:
        return type(self).init_warm_start is not Learner.init_warm_start

    def blank_start(self, data: Data) -> PyTree:
        """An `earlier` for the first warm start, so that all of them compile as one."""
        return None

    def specialized(self) -> Learner:
        """A copy that does not compile what its settings leave unused, so they must not change."""
        return self

    def for_design(self, x: Points) -> Learner:
        """A copy that may use what concrete predictors show, and must then be fitted to those."""
        return self

    def for_classes(self, classes: int | None) -> Learner:
        """A classifier that knows how many there are, if that can be known."""
        return self

    def lean(self) -> Learner:
        """A copy without safeguards, whose fits fail where they would need one."""
        return self

    def rough(self) -> Learner:
        """A copy whose fits need only be good enough for `init_warm_start`."""
        return self

    def for_one_fit(self, x: Points, is_reml: bool) -> Learner:
        """A copy whose models have `leave_one_out`, or `reml`."""
        raise ValueError(
            f"{'REML' if is_reml else 'Leaving one out'} needs a model that is linear on the link "
            f"scale, unlike {type(self).__name__}. Use bv.KFold, or in bv.Tuned a number of folds."
        )

    def setting(self, name: str) -> PyTree:
        self.require_settings([name])
        return getattr(self, name)

    def with_setting(self, name: str, value: PyTree) -> Learner:
        """`replace`, unchecked."""
        return evolve(self, **{name: value})

    def search_space(self, name: str, data: Data) -> SearchSpace:
        """How `tune` may turn a setting, for training sets like `data`."""
        leaves = jax.tree.leaves(value := self.setting(name))
        if not leaves or not all(map(_is_float, leaves)):
            raise no_gradient(name)
        is_free = ~xp.all(xp.stack([xp.all(leaf > 0) for leaf in to_host(leaves)]))
        return SearchSpace(value, POSITIVE, breadth=9 * ~is_free, is_free=is_free)

    def check(self, data: Data) -> None:
        """Raise if concrete `data` does not suit this learner."""

    def check_outputs(self, y: Array) -> None:
        if y.ndim > 1 and not self.takes_vectors:
            raise ValueError(
                f"{self} takes one outcome for each row, but `y` has shape {y.shape}. Use Ridge, "
                "Custom or Sklearn, or for probabilities GLM(Categorical(classes))."
            )

    def check_settings(self, x: Points) -> None:
        """Raise if a setting would have no effect on predictors like `x`."""

    @property
    def loss(self) -> Family | None:
        """The family that this learner asks to be scored by, if any."""
        return None

    @property
    def is_linear(self) -> bool | Array:
        """Whether predictions are an affine function of `y`."""
        return False

    @property
    def takes_vectors(self) -> bool:
        """Whether `y` may be `(n, m)`."""
        return False

    @property
    def gives_logits(self) -> bool:
        """Whether its probabilities must be scored through `Model.log_chances`."""
        return False

    @property
    def merges_ties(self) -> bool:
        """Whether rows with equal `x` and offset count only by their total weight and mean."""
        return False

    @property
    def takes_padding(self) -> bool:
        """Whether spare replicates and rows of weight 0 may be added, so as to reuse a program."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether a fit may depend on its key."""
        return False

    @property
    def batch_size(self) -> int | None:
        """How many fits should run at once, if not as many as possible."""
        return None

    def most_parameters(self, data: Data) -> float | None:
        """A bound on its models' `effective_parameters`, if they can count them."""
        return None

    def drawing_columns(self, share: float) -> Learner | None:
        """A learner that draws a random `share` of the columns for itself, if there is one."""
        return None

    def path_key(self) -> Hashable:
        """Learners with equal keys are fitted together, by the first one's `as_path`."""
        return id(self)

    def as_path(self, learners: Sequence[Self]) -> Path:
        return _Copies(self.specialized(), len(learners))


class Fits(NamedTuple):
    """A path's models of one training set, with the learners along the first axis."""

    status: Array
    mean: Callable[[Points, Array | None], Array]
    squared_error: Array | None = None  # the mean on the training set, if fitting found it anyway


class Path[L: Learner](Pytree):
    """Learners that differ in a setting, as on a regularization path, and so can share work."""

    learner: L
    size: int = static()

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        raise NotImplementedError

    def init_warm_start(self, data: Data, key: Array) -> tuple[Fits, PyTree]:
        return self.fit(data, key, None), None


class _Copies(Path):
    """Identical learners, which are fitted once."""

    def fit(self, data: Data, key: Array, warm_start: PyTree) -> Fits:
        return self._fits(self.learner.solve_from(warm_start, data, key))

    def init_warm_start(self, data: Data, key: Array) -> tuple[Fits, PyTree]:
        model, warm_start = self.learner.init_warm_start(data, key)
        return self._fits(model), warm_start

    def _fits(self, model: Model) -> Fits:
        def mean(x: Points, offset: Array | None) -> Array:
            return jnp.broadcast_to(means := model.mean(x, offset), (self.size, *means.shape))

        return Fits(jnp.broadcast_to(model.status, self.size), mean)


def _is_float(leaf: object) -> bool:
    if isinstance(leaf, np.number | np.ndarray | Array):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, float)


def columns_drawn(share: float, width: int) -> int:
    """Rounded up, but not by the rounding of `share` itself."""
    return math.ceil(share * width - 1e-9)


def as_learner(value: object, name: str) -> Learner:
    if not isinstance(value, Learner):
        raise ValueError(f"`{name}` must be a learner, such as bv.Ridge(), not {value!r}.")
    return value


@bare_jit
def _solve(work: tuple[Learner, Data, Array | None]) -> Model:
    learner, data, key = work
    return learner.solve(data, key).trained_on(data)
