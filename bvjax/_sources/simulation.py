"""A simulation around a truth that the user writes down."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bvjax._base.arrays import (
    NON_NEGATIVE,
    REAL,
    Numbers,
    as_column,
    as_count,
    as_floats,
    as_outcomes,
    as_points,
    as_scalar,
    is_integer,
    require,
    to_device,
)
from bvjax._base.pytree import evolve, static
from bvjax._core.data import Data
from bvjax._core.design import Design, Points, as_design_or_points, values_of
from bvjax._core.functions import as_pytree
from bvjax._core.layout import Layout, require_same_columns
from bvjax._core.model import Model
from bvjax._families.classes import OfClasses
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_family
from bvjax._host.frame_type import column_names
from bvjax._kernels.bits import fold_in
from bvjax._kernels.compiling import bare_jit
from bvjax._kernels.entry import entry_point
from bvjax._kernels.sums import once
from bvjax._sources.fitted import FittedSimulation
from bvjax._sources.outcomes import Outcomes
from bvjax._sources.simulated import SimulatedSampler
from bvjax._sources.snapshot import Snapshot
from bvjax._sources.source import Sampler, Source

_MOST_ROWS = 100_000_000
_DRAWN_TEST_POINTS = 1000
_TEST_CALLS = 50  # of `x`, since the rows of one call may depend on each other


class Simulation(Source):
    """New outcomes around the mean `truth(x)`.

    Args:
        truth: a pure function from the `(n, ...)` predictors to their means, `(n,)` or `(n, m)`.
        x: an array, for a fixed design, or a function `x(key, n)`, redrawn for each replicate.
        n: the number of rows to draw.
        family: how outcomes scatter, with variance `dispersion * variance(mean) / weight`.
        dispersion: that scale.
        weight: prior weights of the training rows.
        offset: offsets of the training rows, for the learner. `truth` includes their effect.
        test: the scored points, or a `Data` for its weights and offsets too. By default the fixed
            design, or 1,000 rows from 50 calls of `x(key, 1000)`.
    """

    truth: Callable[[Any], Array]
    x: Points | Callable[[Array, int], Array]
    n: int | None = static()
    family: Family = static()
    dispersion: Array
    weight: Array | None
    offset: Array | None
    test: Points | Data | None

    @entry_point
    def __init__(
        self,
        truth: Callable[[Any], Array],
        x: Numbers,
        *,
        n: int | None = None,
        family: Family = Gaussian(),
        dispersion: Numbers = 1.0,
        weight: Numbers = None,
        offset: Numbers = None,
        test: Numbers = None,
    ) -> None:
        if callable(x) and n is None:
            raise ValueError("`x` is a function, so pass `n`, the number of rows to draw.")
        names = test.column_names if isinstance(test, Data) else column_names(test)
        require_same_columns(column_names(x), names, "test")
        x = as_pytree(x, "x") if callable(x) else _as_given(x, "x")
        rows = len(x) if n is None else as_count(n, "n", least=1, most=_MOST_ROWS)
        if not callable(x) and rows != len(x):
            raise ValueError(
                f"`n` is {n}, but the fixed design `x` has {len(x):,} rows. "
                "To choose `n`, make `x` a function x(key, n)."
            )
        if test is not None and not isinstance(test, Data):
            test = _as_given(test, "test")
        self._set(
            truth=as_pytree(truth, "truth"),
            x=x,
            n=None if n is None else rows,
            family=as_family(family, "family", takes_classes=True),
            dispersion=as_scalar(dispersion, "dispersion", NON_NEGATIVE),
            weight=_scalar_or_column(weight, "weight", rows),
            offset=_scalar_or_column(offset, "offset", rows),
            test=test,
        )
        self._check()

    @staticmethod
    def from_model(
        model: Model, data: Data, *, dispersion: Numbers = None, test: Data | None = None
    ) -> FittedSimulation:
        """Simulate on the rows and weights of `data`, with a fitted `model` as the truth.

        The dispersion is by default that of `model.summary(data)`, except that Gamma, Tweedie and
        InverseGaussian outcomes then resample the ratios y / μ among rows of similar weight.
        """
        return FittedSimulation(model, data, dispersion=dispersion, test=test)

    @property
    def loss(self) -> Family:
        return self.family

    def sampler(self, key: Array) -> Sampler:
        outcomes = Outcomes(self.family, self.dispersion)
        if not callable(self.x):
            design = self._rows(self.x, self.weight, self.offset, "x")
            test = design if self.test is None else self._given_test(design.x)
            return SimulatedSampler(
                test.scrubbed(), design, outcomes, None, None, False, test is design
            ).resolved()

        are_integers: list[bool] = []
        redraw = Snapshot.of(functools.partial(self._draw_design, are_integers), key)
        shape = redraw.shapes[0]
        blank = Data(
            np.zeros((shape[0], 0), int if any(are_integers) else float),
            np.zeros(shape[0]),
            self.weight,
            self.offset,
        )
        if self.test is None:
            # The scored points take the training rows' weights and offsets in turn.
            turn = blank.take(np.arange(_DRAWN_TEST_POINTS) % shape[0])
            draw = Snapshot.of(lambda key: (self._draw_x(key, _DRAWN_TEST_POINTS),), key)
            x, calls = _from_many_calls(draw, key)
            test = evolve(self._rows(x, turn.weight, turn.offset, "x"), groups=calls)
        else:
            test = self._given_test(jax.ShapeDtypeStruct(shape, float))
        return SimulatedSampler(
            test.scrubbed(), None, outcomes, redraw, blank, self.test is None, False
        ).resolved()

    def _check(self) -> None:
        for name, values in {"x": self.x, "offset": self.offset, "test": self.test}.items():
            if isinstance(values, Array):
                is_by_row = name != "test" and self.weight is not None and self.weight.ndim
                require(values, name, REAL, weight=self.weight if is_by_row else None)
        self.family.require_scale(self.dispersion, 1.0 if self.weight is None else self.weight)

    def _draw_x(self, key: Array, rows: int) -> Any:
        assert callable(self.x)
        if len(x := _as_given(self.x(key, rows), "x(key, n)")) != rows:
            raise ValueError(f"`x(key, {rows})` gave shape {x.shape}. It must give n rows.")
        return x

    def _draw_design(self, are_integers: list[bool], key: Array) -> tuple[Array, Array]:
        """It notes whether `x` gave integers."""
        are_integers.append(is_integer(x := self._draw_x(key, self.n or 0)))
        x = as_points(x, "x(key, n)")
        x = once(x.ravel()).reshape(x.shape)  # XLA leaves a short row unvectorized
        return x, once(self._means(x, "x"))

    def _means(self, x: Points, name: str) -> Array:
        means = as_outcomes(
            self.truth(values_of(as_design_or_points(x, name))), f"truth({name})", len(x)
        )
        if means.ndim > 1 and self.family != Gaussian() and not isinstance(self.family, OfClasses):
            raise ValueError(
                f"`truth({name})` has shape {means.shape}, but under {self.family} a mean is one "
                "number. Rows are for Gaussian and Categorical."
            )
        return means

    def _rows(self, x: Points, weight: Numbers, offset: Numbers, name: str) -> Data:
        means = self._means(x, name)
        rows = Data(x, np.zeros(len(x)), weight, offset)
        self.family.require_means(means, f"truth({name})", rows.weight)
        return evolve(rows, y=means)

    def _given_test(self, design: Any) -> Data:
        test: Any = self.test
        x, weight, offset = (
            (test.x, test.weight, test.offset) if isinstance(test, Data) else (test, None, None)
        )
        if x.shape[1:] != design.shape[1:]:
            raise ValueError(
                f"`test` has shape {x.shape}, but `x` has shape {design.shape}. "
                "Pass the same columns."
            )
        Layout.of(design).accept(x, "test")
        if offset is None and (offset := self.offset) is not None and offset.ndim:
            raise ValueError(
                "The training rows have offsets, but `test` has none. Pass it as "
                "bv.Data(x, y, offset=...), whose `y` is not read."
            )
        self.family.require_scale(self.dispersion, 1.0 if weight is None else weight)
        return self._rows(x, weight, offset, "test")


@bare_jit
def _from_many_calls(draw: Snapshot, key: Array) -> tuple[Array, Array]:
    """Point i is row i of call i mod 50, so that a grid stays whole. Also each point's call."""

    def share_of(call: Array) -> Array:
        (x,) = draw(fold_in(key, call))
        return x.reshape(len(x) // _TEST_CALLS, _TEST_CALLS, *x.shape[1:])[:, call]

    shares = lax.map(share_of, jnp.arange(_TEST_CALLS))
    x = lax.collapse(shares.swapaxes(0, 1), 0, 2)
    return x, jnp.arange(len(x), dtype=jnp.int32) % _TEST_CALLS


def _as_given(x: Numbers, name: str) -> Points:
    """Checked, with integers left as they are."""
    points = as_design_or_points(x, name)
    if isinstance(points, Design) or column_names(x) is not None or not is_integer(x):
        return points
    return x if isinstance(x, Array) else to_device(np.asarray(x))


def _scalar_or_column(values: Numbers, name: str, rows: int) -> Array | None:
    """A scalar stays one, so that `n` can change."""
    if values is None:
        return None
    array = as_floats(values, name)
    return array if array.ndim == 0 else as_column(array, name, rows)
