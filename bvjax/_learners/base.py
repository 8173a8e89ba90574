"""A learner's `solve`, and the optional methods that save it work."""

from collections.abc import Hashable, Sequence
from typing import Self

from jax import Array
from jaxtyping import PyTree

from bvjax._base.pytree import Configurable
from bvjax._core.data import Data
from bvjax._core.design import Points
from bvjax._core.model import Model
from bvjax._learners.path import Copies, Path


class BaseLearner(Configurable):
    """`solve`, and its shortcuts. A subclass that overrides a learner's `solve` loses them."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # The last two `solve`s are the abstract one and a learner's own.
        first, *later = (base for base in cls.__mro__ if "solve" in vars(base))
        if len(later) > 1:
            own = cls.__mro__[: cls.__mro__.index(first) + 1]
            names = {name for name in vars(BaseLearner) if not name.startswith("_")} - {"solve"}
            for name in names.difference(*map(vars, own)):
                setattr(cls, name, vars(BaseLearner)[name])

    def solve(self, data: Data, key: Array | None, warm_start: PyTree = None) -> Model:
        """Fit without raising on traced values.

        `warm_start` is passed only to a learner whose `init_warm_start` gives one.
        """
        raise NotImplementedError

    def init_warm_start(
        self, data: Data, key: Array | None, earlier: PyTree = None
    ) -> tuple[Model, PyTree]:
        """Fit typical data, and keep whatever speeds up later fits to the same `x`.

        `earlier` is what this gave for the same data under other continuous settings.
        """
        return self.solve(data, key), None

    def blank_start(self, data: Data) -> PyTree:
        """An `earlier` for the first warm start, so that all of them compile as one."""
        return None

    def specialized(self, x: Points | None = None) -> Self:
        """A copy that compiles only what its settings, and any predictors `x`, call for.

        Those must not change afterwards.
        """
        return self

    def lean(self) -> Self:
        """A copy without safeguards, whose fits fail where they would need one."""
        return self

    def rough(self) -> Self:
        """A copy whose fits need only be good enough for `init_warm_start`."""
        return self

    def for_one_fit(self, x: Points, is_reml: bool) -> Self:
        """A copy whose models have `leave_one_out`, or `reml`."""
        raise ValueError(
            f"{'REML' if is_reml else 'Leaving one out'} needs a model that is linear on the link "
            f"scale, unlike {type(self).__name__}. Use bv.KFold, or in bv.Tuned a number of folds."
        )

    def path_key(self) -> Hashable:
        """Learners with equal keys are fitted together, by the first one's `as_path`."""
        return id(self)

    def as_path(self, learners: Sequence[Self]) -> Path:
        return Copies(self, len(learners))

    def most_parameters(self, data: Data) -> float | None:
        """A bound on its models' `effective_parameters`, if they can count them."""
        return None

    @property
    def is_linear(self) -> bool | Array:
        """Whether predictions are an affine function of `y`."""
        return False

    @property
    def merges_ties(self) -> bool:
        """Whether rows with equal `x` and offset count only by their total weight and mean."""
        return False

    @property
    def takes_padding(self) -> bool:
        """Whether spare replicates and rows of weight 0 may be added, so as to reuse a program."""
        return False
