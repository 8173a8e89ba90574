"""Finding the scale of each setting, from which a gradient can take over."""

import numpy as np

from bvjax._tuning.landscape import Landscape, Point

_POWERS = (-3, 1)  # of ten, around a scale
_FARTHEST = 11


def _find_unknown_scales(landscape: Landscape) -> None:
    """Where the learner knows no scale, take the best of a wide grid around the start."""
    angles = landscape.middle()
    for group, _ in landscape.groups:
        if not landscape.is_hinted[group].any():
            powers = sorted(range(1 - _FARTHEST, _FARTHEST), key=abs)  # a tie keeps the start
            best = least([_visit(landscape, angles, group, power) for power in powers])
            landscape.scale[group] = landscape.values(best.angles)[group]


def survey(landscape: Landscape) -> tuple[list[Point], float]:
    """The points of a grid, and a size of gradient that is typical a step away from the best."""
    _find_unknown_scales(landscape)
    angles, points, slopes = landscape.middle(), [], []
    for group, breadth in landscape.groups:
        grid = _scan(landscape, angles, group, breadth)
        place = grid.index(best := least(grid))
        beside = grid[max(place - 1, 0) : place] + grid[place + 1 : place + 2]
        sizes = [np.abs(point.gradient[group]).max() for point in beside]
        slopes.append(min(filter(None, sizes), default=0.0))
        points += grid
        if group.sum() > 1 and np.isfinite(best.value):
            points.append(landscape.visit(np.where(group, _best_of_each(grid), best.angles)))
        angles = least(points).angles
    # A start on a bound has no gradient in its angle, and so is no place to descend from.
    own = landscape.angles(landscape.start)
    if (np.abs(np.sin(2 * own)) > 0.02)[~landscape.is_free].all():
        points.append(landscape.visit(own))
    slopes.append(np.abs(least(points).gradient[landscape.is_free]).max(initial=0))
    return points, max(slopes)


def least(points: list[Point]) -> Point:
    return min(points, key=lambda point: point.value)


def _visit(landscape: Landscape, angles: np.ndarray, group: np.ndarray, power: float) -> Point:
    return landscape.visit(np.where(group, np.arctan(10 ** (power / 2)), angles))


def _scan(landscape: Landscape, angles: np.ndarray, group: np.ndarray, breadth: int) -> list[Point]:
    """Move a group together, over more powers of ten for as long as an end is clearly the best."""
    low, high = _POWERS[0] - breadth, _POWERS[1] + breadth
    stride = 0.5 if len(angles) == 1 else 1
    powers = np.arange(high, low - stride / 2, -stride)
    grid = [_visit(landscape, angles, group, power) for power in powers][::-1]

    def leads_on(end: Point, before: Point) -> bool:
        return end is least(grid) and before.value - end.value > 1e-6 * abs(end.value)

    while low > -_FARTHEST and leads_on(grid[0], grid[1]):
        grid.insert(0, _visit(landscape, angles, group, low := low - 1))
    while high < _FARTHEST and (leads_on(grid[-1], grid[-2]) or least(grid).value == np.inf):
        grid.append(_visit(landscape, angles, group, high := high + 1))
    return grid


def _best_of_each(grid: list[Point]) -> np.ndarray:
    """Each number's best angle, were their effects to add: its own gradient gives its profile."""
    grid = [point for point in grid if np.isfinite(point.value)]
    angles, gradients = (
        np.array([getattr(p, name) for p in grid]) for name in ("angles", "gradient")
    )
    rises = np.diff(angles, axis=0) * (gradients[1:] + gradients[:-1])
    best = np.cumsum(np.vstack([0 * angles[0], rises]), axis=0).argmin(axis=0)
    return angles[best, np.arange(len(best))]
