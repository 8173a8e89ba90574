"""A linear model's design in its own units: loose columns, and factors held as codes."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bvjax._base.arrays import Numbers
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, static
from bvjax._host.schema import CodeTable
from bvjax._kernels import backend
from bvjax._kernels.codes import crossable
from bvjax._kernels.compiling import worth_compiling
from bvjax._kernels.sums import inner

_ROWS_TO_SAMPLE = 2**14
_LEAST_WORK_FOR_TABLES = 2**25  # in a Hessian, below which they save less than they take to compile
_LEAST_ROWS_PER_COLUMN = 16
_MOST_DUMMIES_TO_SPELL_OUT = 32
_MOST_CELLS = 256
_MOST_CELLS_BY_LEVELS = 2**18


class Inputs(Pytree):
    """The factors with `dummies` come first among the `codes`, and then those with `levels`.

    A code numbers its factor's columns or levels. One past the last stands for none of them: the
    base level, or an unseen one. Where it has a table, it numbers the rows of that. Of the
    factors with `levels`, the largest comes first.
    """

    loose: Float[Array, "n q"]
    codes: tuple[Int[Array, " n"], ...] = ()
    dummies: tuple[range, ...] = static(default=())  # where each factor's columns stand
    levels: tuple[int, ...] = static(default=())
    crossing: tuple[tuple[int, ...], ...] = static(default=())  # see `crossing_of`
    has_dummies: bool = static(default=False)  # among the loose columns too
    tables: tuple[CodeTable | None, ...] = static(default=())  # for each of the `dummies`

    @property
    def width(self) -> int:
        return self.loose.shape[-1] + sum(map(len, self.dummies))

    @property
    def loose_places(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.width), [i for own in self.dummies for i in own])

    @property
    def sizes(self) -> list[int]:
        """How many values the code of each of the `dummies` can take."""
        pairs = zip(self.dummies, self.tables, strict=True)
        return [len(places if table is None else table.rows) + 1 for places, table in pairs]

    @property
    def level_codes(self) -> tuple[Array, ...]:
        return self.codes[len(self.dummies) :]

    def dense(self, rows: Array | slice = slice(None)) -> Float[Array, "rows p"]:
        """Every column, dummies too."""
        loose, parts, done, used = self.loose[rows], [], 0, 0
        for factor, places in enumerate(self.dummies):
            parts.append(loose[:, used : (used := used + places.start - done)])
            parts.append(self._columns_at(factor, self.codes[factor][rows]))
            done = places.stop
        return jnp.concatenate([*parts, loose[:, used:]], axis=1)

    def for_one_reading(self) -> Inputs:
        """With its dummies as columns if they are few, which takes fewer kernels."""
        if self.width - self.loose.shape[-1] > _MOST_DUMMIES_TO_SPELL_OUT:
            return self
        return Inputs(self.dense(), self.level_codes, levels=self.levels)

    def sample(self, weight: Array) -> tuple[Array, Array]:
        """Enough rows to show each column's size. The heaviest of a run stands for it."""
        if (every := len(weight) // _ROWS_TO_SAMPLE) < 2:
            return self.dense(), weight
        runs = weight[: every * _ROWS_TO_SAMPLE].reshape(-1, every)
        return self.dense(runs.argmax(axis=1) + every * jnp.arange(len(runs))), runs.sum(axis=1)

    def cells(self) -> tuple[tuple[Array, ...], tuple[int, ...]]:
        """For each group of the `crossing`, every row's cell; and the numbers of cells."""

        def finer(cell: Array | int, factor: int) -> Array:
            return cell * self.sizes[factor] + self.codes[factor]

        codes = tuple(functools.reduce(finer, group, jnp.int32(0)) for group in self.crossing)
        return codes, tuple(math.prod(self._shape(group)) for group in self.crossing)

    def table(self) -> np.ndarray:
        """Each cell's columns, with NaN in those of other groups."""
        tables = []
        for group in self.crossing:
            codes = np.indices(self._shape(group)).reshape(len(group), -1)
            tables.append(table := np.full((codes.shape[1], self.width), np.nan, self.loose.dtype))
            for factor, code in zip(group, codes, strict=True):
                table[:, self.dummies[factor]] = self._columns_at(factor, code)
        return np.vstack(tables)

    def effects(self, slopes: Array) -> list[Array]:
        """What each value of each code of the `dummies` adds, along the last axis."""
        found = [slopes[..., own.start : own.stop] for own in self.dummies]
        pairs = zip(found, self.tables, strict=True)
        return [
            own if t is None else inner(own, jnp.asarray(t.rows, own.dtype)) for own, t in pairs
        ]

    def _columns_at(self, factor: int, code: Numbers) -> Numbers:
        if (table := self.tables[factor]) is None:
            return code[:, None] == np.arange(len(self.dummies[factor]), dtype=np.int32)[None]
        rows = np.pad(table.rows, ((0, 1), (0, 0))).astype(self.loose.dtype)
        return xp.take(rows, code, axis=0, mode="clip")

    def _shape(self, group: tuple[int, ...]) -> list[int]:
        return [self.sizes[factor] for factor in group]


def crossing_of(x: Inputs) -> tuple[tuple[int, ...], ...]:
    """Groups of factors, each to be read as one code; or none, where dense columns are quicker."""
    rows, sizes = len(x.loose), x.sizes
    is_large = rows * x.width**2 >= worth_compiling(_LEAST_WORK_FOR_TABLES)
    if not is_large or rows < _LEAST_ROWS_PER_COLUMN * x.width or x.width < 2 * x.loose.shape[1]:
        return ()
    # A Hessian cross-tabulates each pair of codes, and no such table should dwarf the rows.
    most = min(_MOST_CELLS, 2 * math.isqrt(rows), _MOST_CELLS_BY_LEVELS // max((1, *x.levels)))
    groups = crossable(sizes, most)
    pays = x.width - x.loose.shape[1] >= backend.columns_per_code() * len(groups)
    return groups if pays else ()
