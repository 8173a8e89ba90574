"""What every learner offers, and all that the verbs know of one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bvjax._base.arrays import POSITIVE, as_key, is_traced, to_host
from bvjax._base.namespace import xp
from bvjax._base.pytree import evolve
from bvjax._base.status import CAUSES, FitError, Status
from bvjax._core.data import Data, as_data, count_classes
from bvjax._core.design import Points
from bvjax._core.functions import current
from bvjax._core.model import Model
from bvjax._families.classes import OfClasses
from bvjax._families.family import Family
from bvjax._kernels.compiling import bare_jit
from bvjax._kernels.entry import entry_point
from bvjax._learners.base import BaseLearner
from bvjax._learners.lean import lean_first
from bvjax._learners.search_space import SearchSpace, no_gradient
from bvjax._learners.tariff import with_base


class Learner(BaseLearner):
    """Turns data into a model. A new learner needs only `solve`."""

    @entry_point
    def fit(self, data: Data, key: Array | None = None) -> Model:
        """Fit a model.

        A failure raises `FitError`. Under `jit` or `vmap` it sets the model's `status` instead.
        """
        require_outputs(self, as_data(data, "data").y)
        self.check(data)
        if isinstance(self.loss, OfClasses) and self.loss.classes is None:
            self = self.for_classes(count_classes([data.y]))
        self.check_settings(data.x)
        work = current(self).specialized(data.x), data, None if key is None else as_key(key)
        model = lean_first(_solve, work, lambda model: model.status)
        if not is_traced(model.status) and (status := Status(int(model.status))) != Status.OK:
            cause, remedy = CAUSES[status]
            raise FitError(f"The fit is {cause}.{model.explanation()} {remedy}", status)
        return with_base(model, data)

    def for_classes(self, classes: int | None) -> Learner:
        """A classifier that knows how many there are, if that can be known."""
        return self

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

    def check_settings(self, x: Points) -> None:
        """Raise if a setting would have no effect on predictors like `x`."""

    @property
    def loss(self) -> Family | None:
        """The family that this learner asks to be scored by, if any."""
        return None

    @property
    def takes_vectors(self) -> bool:
        """Whether `y` may be `(n, m)`."""
        return False

    @property
    def gives_logits(self) -> bool:
        """Whether its probabilities must be scored through `Model.log_probabilities`."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether a fit may depend on its key."""
        return False

    @property
    def batch_size(self) -> int | None:
        """How many fits should run at once, if not as many as possible."""
        return None


def has_warm_start(learner: Learner) -> bool:
    """Whether it keeps anything from a fit to typical data. A wrapper does if its parts do."""
    if type(learner).init_warm_start is Learner.init_warm_start:
        return False
    parts = [own for own in vars(learner).values() if isinstance(own, Learner)]
    return not parts or any(map(has_warm_start, parts))


def require_outputs(learner: Learner, y: Array) -> None:
    if y.ndim > 1 and not learner.takes_vectors:
        raise ValueError(
            f"{learner} takes one outcome for each row, but `y` has shape {y.shape}. Use Ridge, "
            "Custom or Sklearn, or for probabilities GLM(Categorical(classes))."
        )


def _is_float(leaf: object) -> bool:
    if isinstance(leaf, np.number | np.ndarray | Array):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, float)


def as_learner(value: object, name: str) -> Learner:
    if not isinstance(value, Learner):
        raise ValueError(f"`{name}` must be a learner, such as bv.Ridge(), not {value!r}.")
    return value


@bare_jit
def _solve(work: tuple[Learner, Data, Array | None]) -> Model:
    learner, data, key = work
    return learner.solve(data, key).trained_on(data)
