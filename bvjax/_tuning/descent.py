"""`tune`'s way down from the best point of its grid."""

from collections.abc import Callable, Iterator

import numpy as np

from bvjax._host.progress import progress_bar
from bvjax._tuning.grid_search import Grid, escape, least
from bvjax._tuning.lbfgs import ENOUGH, Descent, Point, size
from bvjax._tuning.objective import Objective

_STOP = ENOUGH / 20
_SHORTEST_STEP = 1e-5


class _Kink:
    """The end of a descent: the risk rises on both sides, as where `l1` drops a column."""


Method = Callable[[Objective, Grid, Point], Iterator[Point | _Kink]]


def descend(
    objective: Objective, grid: Grid, method: Method, steps: int
) -> tuple[list[Point], bool]:
    """The points on the way, and whether the last is a minimum."""

    def is_level(share: float) -> bool:
        return bool(size(path[-1].gradient) <= share * grid.unit)

    path = [least(grid.points)]
    moves = method(objective, grid, path[0])
    with progress_bar(steps, "steps") as report:
        while len(path) <= steps:
            found = None if is_level(_STOP) else next(moves, None)
            if not isinstance(found, Point):
                if (lower := escape(objective, path[-1])) is None:
                    return path, found is not None or is_level(ENOUGH)
                found, moves = lower, method(objective, grid, lower)
            path.append(found)
            report(1)
    return path, is_level(ENOUGH)


def quasi_newton(objective: Objective, grid: Grid, start: Point) -> Iterator[Point | _Kink]:
    """Each better point, until not even the gradient's own direction leads to one."""
    descent, is_fresh = Descent.at(start, grid.curvature), True
    while True:
        descent = descent.after(point := objective.evaluate(descent.trial))
        if descent.has_moved:
            is_fresh = False
            yield point
        elif size(descent.step) < _SHORTEST_STEP:
            if is_fresh:
                break
            descent, is_fresh = Descent.at(descent.best, grid.curvature), True
    if np.isfinite(point.value):
        yield _Kink()
