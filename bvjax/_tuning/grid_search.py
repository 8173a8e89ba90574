"""Finding the scale of each setting, from which a gradient can take over."""

from typing import NamedTuple

import numpy as np

from bvjax._tuning.angles import POWERS
from bvjax._tuning.lbfgs import Point
from bvjax._tuning.objective import Objective

_FARTHEST = 11
_LEAST_CURVATURE = 1e-3


class Grid(NamedTuple):
    points: list[Point]
    unit: float  # a size of gradient that is typical a step away from the best
    curvature: np.ndarray  # in each angle, relative to the most in its group


def grid_search(objective: Objective) -> Grid:
    for group, breadth in objective.groups:
        if breadth > 1:
            _find_scale(objective, group, breadth)
    angles, points, slopes = objective.middle(), [], []
    curvature = np.ones_like(angles)
    for group, _ in objective.groups:
        grid = _scan(objective, angles, group)
        best = grid[place := int(np.argmin([point.value for point in grid]))]
        beside = grid[max(place - 1, 0) : place] + grid[place + 1 : place + 2]
        sizes = [np.abs(point.gradient[group]).max() for point in beside]
        slopes.append(min(filter(None, sizes), default=0.0))
        points += grid
        if group.sum() > 1 and np.isfinite(best.value):
            each, bend = _best_of_each(grid)
            points.append(objective.evaluate(np.where(group, each, best.angles)))
            if (most := bend[group].max()) > 0:
                curvature[group] = np.maximum(bend[group] / most, _LEAST_CURVATURE)
        angles = least(points).angles
    points = _with_own_start(objective, points)
    slopes.append(np.abs(least(points).gradient[objective.angles.is_free]).max(initial=0))
    return Grid(points, max(slopes), curvature)


def escape(objective: Objective, point: Point) -> Point | None:
    """A lower point, found by easing a number that has no gradient, as an `l1` that is too high."""
    best = point
    for number in np.flatnonzero((point.gradient == 0) & ~objective.angles.is_free):
        alone = np.arange(len(point.angles)) == number
        best = least([best, *(_evaluate(objective, best.angles, alone, p) for p in (0, -1, -3))])
    return best if _is_below(best, point) else None


def _find_scale(objective: Objective, group: np.ndarray, breadth: int) -> None:
    """Move a group's scale to the best of a wide grid. Among equals, the nearest wins."""
    scale, grid = objective.angles.scale, {}
    for power in sorted(range(POWERS[0] - breadth, breadth + 2), key=abs):
        objective.rescale(group, scale * 10.0**power)
        grid[power] = objective.evaluate(objective.middle())
    best = least(list(grid.values()))
    power = next(power for power, point in grid.items() if not _is_below(best, point))
    objective.rescale(group, scale * 10.0**power)


def _with_own_start(objective: Objective, points: list[Point]) -> list[Point]:
    """The learner's own values alone, if they beat the grid. On a bound they have no gradient."""
    start, before = objective.start, objective.angles
    if (~before.is_free & ((start == 0) | (before.is_share & (start == 1)))).any():
        return points
    if any(np.allclose(point.angles, before.of_values(start), 1e-6, 0) for point in points):
        return points
    is_far = ~before.is_share & (np.abs(np.sin(2 * before.of_values(start))) < 0.02)
    objective.rescale(is_far & ~before.is_free, start)
    own = objective.evaluate(objective.angles.of_values(start))
    if not points or _is_below(own, least(points)):
        return [own]
    objective.angles = before
    return points


def _is_below(point: Point, other: Point) -> bool:
    """By more than rounding."""
    return point.value + 1e-6 * abs(point.value) < other.value


def least(points: list[Point]) -> Point:
    return min(points, key=lambda point: point.value)


def _evaluate(objective: Objective, angles: np.ndarray, group: np.ndarray, power: float) -> Point:
    return objective.evaluate(np.where(group, np.arctan(10 ** (power / 2)), angles))


def _scan(objective: Objective, angles: np.ndarray, group: np.ndarray) -> list[Point]:
    """Move a group together, over more powers of ten for as long as an end is clearly the best."""
    low, high = POWERS
    stride = 0.5 if len(angles) == 1 else 1
    powers = np.arange(high, low - stride / 2, -stride)
    grid = [_evaluate(objective, angles, group, power) for power in powers][::-1]

    def leads_on(end: Point, before: Point) -> bool:
        return end is least(grid) and _is_below(end, before)

    while low > -_FARTHEST and leads_on(grid[0], grid[1]):
        grid.insert(0, _evaluate(objective, angles, group, low := low - 1))
    while high < _FARTHEST and (leads_on(grid[-1], grid[-2]) or least(grid).value == np.inf):
        grid.append(_evaluate(objective, angles, group, high := high + 1))
    return grid


def _best_of_each(grid: list[Point]) -> tuple[np.ndarray, np.ndarray]:
    """Each number's best angle, if the risk is separable, and its curvature there.

    Its own gradient gives its profile.
    """
    grid = [point for point in grid if np.isfinite(point.value)]
    angles, gradients = (
        np.array([getattr(p, name) for p in grid]) for name in ("angles", "gradient")
    )
    rises = np.diff(angles, axis=0) * (gradients[1:] + gradients[:-1])
    best = np.cumsum(np.vstack([0 * angles[0], rises]), axis=0).argmin(axis=0)
    numbers = np.arange(len(best))
    sides = [np.clip(best + side, 0, len(grid) - 1) for side in (-1, 1)]
    rise, run = (own[sides[1], numbers] - own[sides[0], numbers] for own in (gradients, angles))
    return angles[best, numbers], np.abs(rise) / np.where(run > 0, run, np.inf)
