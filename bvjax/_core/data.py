"""Rows to train or score on."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import (
    NON_NEGATIVE,
    POSITIVE,
    REAL,
    Numbers,
    aligned,
    as_column,
    as_floats,
    as_key,
    as_resolved,
    finite_or_zero,
    float_type,
    is_integer,
    is_traced,
    require,
    to_device,
    to_host,
)
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._core.design import Design, Points, as_design_or_points, stored_values
from bvjax._core.groups import group_codes, numbered_units
from bvjax._core.sizes import marked_if_out_of_range, require_in_range
from bvjax._families.family import Family
from bvjax._host import extras
from bvjax._host.frame_type import Frame, column_names
from bvjax._host.labels import Labels
from bvjax._host.messages import refuse_rows
from bvjax._kernels.bits import draw_lots
from bvjax._kernels.blocks import sum_short_blocks
from bvjax._kernels.entry import entry_point
from bvjax._kernels.sums import dot, in_any_row


class FrameRows(NamedTuple):
    """The columns that a formula read, and the position there of each row."""

    frame: Frame
    positions: np.ndarray


class Data[X = Points](Pytree):
    """Predictors and outcomes.

    Args:
        x: `(n, ...)` predictors; `(n, 0)` leaves only the intercept.
        y: outcomes, per unit of weight: `(n,)`, or `(n, m)` for vectors or probabilities.
        weight: prior weights, such as exposures. A row of weight 0 counts for nothing.
        offset: a known part of the prediction, on the link scale.
        groups: labels. Rows that share one stay together in splits and resamples.
        claims: the number of claims in each row, for `FrequencySeverity`.

    A resample keeps every row, so that replicates share `x`. Its `count` says how often each row
    was drawn, and its `weight` is `prior_weight * count`.
    """

    x: X
    y: Array
    prior_weight: Array
    offset: Array | None
    groups: Array | None
    claims: Array | None
    _exposure: Array | None  # kept with `claims` when the weight is exposure × another weight
    count: Array | None
    most_rows: int | None = static()  # room for the rows that `count` draws
    most_distinct: int | None = static()  # a bound on the distinct rows among them
    column_names: tuple[Hashable, ...] | None = static()  # of an `x` that was a frame
    offset_name: str | None = static()
    is_integer: bool = static()  # whether `x` was given as integers

    @entry_point
    def __init__(
        self,
        x: Numbers,
        y: Numbers,
        weight: Numbers = None,
        offset: Numbers = None,
        groups: Labels = None,
        claims: Numbers = None,
    ) -> None:
        self._set(column_names=column_names(given := x), offset_name=None, most_distinct=None)
        x, y = as_design_or_points(x, "x"), as_resolved(y, "y")
        is_array = self.column_names is None and not isinstance(x, Design)
        self._set(is_integer=is_array and is_integer(given))
        if y.shape[:1] != (len(x),) or y.ndim > 2 or y.shape[1:] in [(0,), (1,)]:
            raise ValueError(
                f"`x` has {len(x):,} rows, but `y` has shape {y.shape}. "
                f"Pass one outcome for each row, in shape ({len(x)},), or a row of several."
            )
        if len(y) == 0:
            raise ValueError("The data has no rows. Pass at least one.")
        weight = as_column(1 if weight is None else weight, "weight", len(y))
        offset = None if offset is None else as_column(offset, "offset", len(y))
        y, weight = marked_if_out_of_range(y, weight)
        groups = None if groups is None else group_codes(groups, len(y))
        self._set(
            x=x, y=y, prior_weight=weight, offset=offset, groups=groups, count=None, most_rows=None
        )
        self._set(
            _exposure=None, claims=None if claims is None else as_column(claims, "claims", len(y))
        )
        self._check()

    @classmethod
    @entry_point
    def from_frame(
        cls,
        frame: Frame,
        formula: str,
        *,
        weight: str | None = None,
        exposure: str | None = None,
        offset: str | None = None,
        groups: str | None = None,
        claims: str | None = None,
    ) -> Self:
        """Build data from a pandas, polars or Arrow table, a formulaic formula and column names.

        With `exposure`, the response is a total: it becomes `y / exposure`, of weight `exposure`.
        """
        roles = weight, exposure, offset, groups, claims
        table = extras.load(".frames").read_table(frame, formula, *roles, float_type())
        design = Design.of(table.x, table.codes, table.schema)
        data = cls(design, table.y, table.weight, table.offset, table.groups, table.claims)
        if claims is not None and weight is not None:
            data = evolve(data, _exposure=as_floats(table.exposure, "exposure"))
        source = FrameRows(table.predictors, np.arange(len(data), dtype=np.int32))
        return evolve(data, offset_name=offset, _source=source)

    @property
    def source(self) -> FrameRows | None:
        """Where these rows came from. It is no field, so it does not pass through `jit`."""
        return vars(self).get("_source")

    @property
    def exposure(self) -> Array:
        return self.prior_weight if self._exposure is None else self._exposure

    def frequencies(self) -> Self:
        """With claims over exposure as the outcome."""
        claims, exposure = to_host((self._known_claims(), self.exposure))
        y = to_device(claims / xp.where(exposure > 0, exposure, 1))
        return evolve(self, y=y, claims=None, _exposure=None)

    def severities(self) -> Self:
        """With the mean claim as the outcome, weighted by the claims, and without any offset."""
        claims, exposure, y, weight = to_host(
            (self._known_claims(), self.exposure, self.y, self.prior_weight)
        )
        has_claims = (weight > 0) & (claims != 0)
        y = xp.where(has_claims, y * exposure / xp.where(has_claims, claims, 1), 1)
        weight = xp.where(has_claims, claims * (weight / xp.where(has_claims, exposure, 1)), 0)
        y, weight = to_device((y, weight))
        return evolve(
            self,
            y=y,
            prior_weight=weight,
            offset=None,
            offset_name=None,
            claims=None,
            _exposure=None,
        )

    def _known_claims(self) -> Array:
        if self.claims is None:
            raise ValueError(
                "The data has no `claims`. Pass each row's number of them to Data or from_frame; "
                "a Simulation has them only from a FrequencySeverity model."
            )
        return self.claims

    @property
    def weight(self) -> Array:
        if self.count is None:
            return self.prior_weight
        return xp.multiply(*aligned(self.prior_weight, self.count))

    @property
    def copies(self) -> Array:
        """How many rows each one stands for."""
        live = (self.prior_weight > 0).astype(jnp.int32)
        return live if self.count is None else live * self.count.astype(jnp.int32)

    @property
    def share(self) -> Array:
        return self.weight / self.weight.sum()

    @property
    def y_less_offset(self) -> Array:
        """What a smoother fits, finite in every row. It leaves the weights out, which may vary."""
        return finite_or_zero(self.y if self.offset is None else self.y - self.offset)

    def __len__(self) -> int:
        return len(self.y)

    @entry_point
    def split(self, key: Array, test: float = 0.2) -> tuple[Self, Self]:
        """Hold out a random share of the rows, or of the groups, giving `(train, test)`."""
        kept, held = self.split_rows(key, test)
        return self.take(kept), self.take(held)

    def split_rows(self, key: Array, test: float = 0.2) -> tuple[Numbers, Numbers]:
        """The positions of the rows on each side of `split`."""
        if is_traced(self.groups) or (self.groups is not None and is_traced(key)):
            raise ValueError("The sizes of a split by groups depend on `key`. Split outside jit.")
        unit = np.arange(len(self))
        if self.groups is not None:
            unit = np.unique(np.asarray(self.groups), return_inverse=True)[1]
        units = int(unit.max()) + 1
        held = round(test * units) if 0 < test < 1 else 0
        if not 0 < held < units:
            raise ValueError(
                f"`test`={test!r} leaves one side of the split empty: there are {units:,} "
                f"{'rows' if self.groups is None else 'groups'}. Pass a share between 0 and 1."
            )
        with jax.ensure_compile_time_eval():
            lots = draw_lots(as_key(key), units)
        order: Numbers = xp.argsort(lots, stable=True)
        if self.groups is not None:
            is_held = np.isin(unit, order[:held])
            order, held = np.argsort(~is_held), int(is_held.sum())
        return xp.sort(order[held:]), xp.sort(order[:held])

    @entry_point
    def take(self, rows: Numbers) -> Self:
        """The rows at these positions, or where this mask holds, on the same columns and levels."""
        if is_traced((self, rows)):
            return jax.tree.map(lambda leaf: leaf[rows], self)
        try:
            rows = np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)]
        except IndexError as error:
            raise ValueError(
                f"`rows` must be positions below {len(self):,}, or a flag for each row ({error})."
            ) from None
        if rows.ndim != 1 or not rows.size:
            raise ValueError("`rows` must pick one or more rows, as a list or a mask does.")
        taken = to_device(jax.tree.map(lambda leaf: np.asarray(leaf)[rows], self))
        source = self.source and self.source._replace(positions=self.source.positions[rows])
        return evolve(taken, _source=source)

    def with_x[Other](self, x: Other) -> Data[Other]:
        """The same rows with their predictors in another form, unchecked."""
        return cast("Data[Other]", evolve(self, x=x))

    def for_scoring_on(self, test: Data) -> Self:
        """A model may read `x` as integers only if the rows that it predicts have them too."""
        return evolve(self, is_integer=self.is_integer and test.is_integer)

    def padded(self, rows: int) -> Self:
        """The data, filled out to so many rows by copies of the last one at weight 0."""
        if rows == len(self):
            return self
        longer = self.take(np.minimum(np.arange(rows), len(self) - 1))
        weight = xp.pad(to_host(self.prior_weight), (0, rows - len(self)))
        return evolve(longer, prior_weight=to_device(weight))

    def counted(self, count: Array, most_rows: int | None = None) -> Self:
        """With each row taken `count` times."""
        count = count if self.count is None else count * self.count.astype(int)
        return evolve(self, count=count, most_rows=most_rows)

    def drawn_only(self) -> Self:
        """The drawn rows in order, filled out to their static bound by rows of weight 0.

        If they should pass that bound, the weights are NaN.
        """
        room = min(own or len(self) for own in (self.most_rows, self.most_distinct))
        if self.count is None or room >= len(self):
            return self
        is_drawn = self.weight != 0
        (rows,), drawn = jnp.nonzero(is_drawn, size=room), is_drawn.sum()
        taken = evolve(self.take(rows), most_rows=self.most_rows or len(self))
        weight = jnp.where(jnp.arange(room) < drawn, taken.prior_weight, 0)
        return evolve(taken, prior_weight=weight * jnp.where(drawn <= room, 1, jnp.nan))

    def units(self) -> Numbers:
        """Each row's number among the rows, or groups, that have any weight; or else −1."""
        with jax.ensure_compile_time_eval():
            if is_traced(parts := (self.weight, self.groups)):
                return numbered_units(*parts)
            if self.groups is None and np.asarray(self.weight).all():
                return np.arange(len(self))
            return np.asarray(numbered_units(*parts))

    def unit_sizes(self) -> np.ndarray | None:
        """How many rows each of `units` stands for, if that is concrete."""
        if is_traced((self.prior_weight, self.count, self.groups)):
            return None
        copies = (np.asarray(self.prior_weight) > 0) * np.asarray(
            1 if self.count is None else self.count
        )
        return np.bincount(self.units() + 1, copies)[1:].astype(int)

    def scrubbed(self) -> Self:
        """With `x` and `offset` finite in rows of weight 0, whose NaN would reach gradients."""
        if not is_traced(self.weight) and np.asarray(self.weight).all():
            return self

        def scrub(leaf: Array) -> Array:
            return jnp.where(self.weight == 0, finite_or_zero(leaf.T), leaf.T).T

        x, offset = jax.tree.map(scrub, (self.x, self.offset))
        return evolve(self, x=x, offset=offset)

    def sum_blocks[T](self, summand: Callable[[Self], T], most: int, axis: int = 0) -> T:
        """Sum `summand` over blocks of at most `most` rows. It must ignore rows of weight 0."""

        def masked(block: Self, fresh: Array) -> T:
            weight = jnp.where(fresh, block.prior_weight, 0)
            return summand(evolve(block, prior_weight=weight))

        return sum_short_blocks(masked, self, most, axis)

    def is_safe_zero_weight(self, family: Family) -> Array:
        """The rows of weight 0 that can stay in a sum, so that their weights have a derivative."""
        is_mild = (self.prior_weight == 0) & family.outcomes.holds_without_overflow(self.y)
        if self.offset is None or family.means == REAL:
            return is_mild & (self.offset is None or REAL.holds_without_overflow(self.offset))
        return is_mild & POSITIVE.holds_without_overflow(
            jnp.exp(jax.lax.stop_gradient(self.offset))
        )

    def is_valid(self, family: Family, *, with_x: bool = True) -> Array:
        """The traced counterpart of the checks on entry. Resampling does not change it."""
        weight = self.prior_weight
        sound = POSITIVE.holds(weight) & family.takes(self.y)
        if self.offset is not None:
            sound &= jnp.isfinite(self.offset)
        if with_x:
            x = stored_values(self.x).reshape(len(self), -1)
            # One product finds NaN or infinity in any column. Its factor prevents overflow.
            sound &= jnp.isfinite(dot(x, jnp.full(x.shape[1], 0.5 / max(x.shape[1], 1))))
        return ~in_any_row(~sound & (weight != 0)) & in_any_row(weight > 0)

    def _check(self) -> None:
        weight = self.prior_weight
        require(weight, "weight", NON_NEGATIVE)
        if not is_traced(weight) and not np.asarray(weight).any():
            raise ValueError("`weight` is 0 in every row. Give some row a positive weight.")
        fix = "Fill in or remove those rows, or give them weight 0."
        for name, values in {
            "x": stored_values(self.x),
            "y": self.y,
            "offset": self.offset,
        }.items():
            if values is not None:
                require(values, name, REAL, weight=weight, fix=fix)
        if self.claims is not None:
            require(self.claims, "claims", NON_NEGATIVE, weight=weight)
        if self.claims is not None and not is_traced(parts := (self.claims, self.y, weight)):
            claims, y, live = map(np.asarray, parts)
            bad = (live > 0) & (claims == 0) & (y != 0).reshape(len(y), -1).any(axis=1)
            refuse_rows(bad, "There is a loss but no claim", "Correct or remove those rows.")
        require_in_range(self.y, weight, "outcome")


def as_data(value: object, name: str) -> Data:
    if not isinstance(value, Data):
        raise ValueError(f"`{name}` must be a bv.Data(x, y), not {type(value).__name__}.")
    return value


def count_classes(outcomes: Sequence[Array]) -> int | None:
    """How many these labels or rows of probabilities show, if that can be known."""
    if outcomes[0].ndim > 1:
        return outcomes[0].shape[1]
    if is_traced(outcomes):
        return None
    return max(2, *(int(np.nan_to_num(own, posinf=0).max()) + 1 for own in outcomes))


def refuse_offset(offset: Array | None, learner: str) -> None:
    if offset is not None:
        raise ValueError(
            f"{learner} has no link for an offset. Pass a rate, and exposure as weight."
        )
