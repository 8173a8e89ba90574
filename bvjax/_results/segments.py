"""The results of several segments of the scored points."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Self

import jax

from bvjax._host.tables import Table, Tabular
from bvjax._results import describe

if TYPE_CHECKING:
    from bvjax._results.decomposition import Result


@jax.tree_util.register_pytree_node_class
class Segments[R: Result](Tabular, dict[Hashable, R]):
    """A dict by label, which prints as one table."""

    def table(self) -> Table | None:
        tables = {label: table for label in self if (table := self[label]._as_rows())}
        if not tables:
            return None
        first = next(iter(tables.values()))
        rows = [[str(label), *row] for label, table in tables.items() for row in table.rows]
        title = f"{describe.loss_name(next(iter(self.values())).scoring.loss)} by segment"
        notes = dict.fromkeys(note for table in tables.values() for note in table.notes)
        return Table(title, ["segment", *first.header], rows, list(notes))

    def tree_flatten(self) -> tuple[list[R], tuple[Hashable, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, labels: tuple[Hashable, ...], results: list[R]) -> Self:
        return cls(zip(labels, results, strict=True))
