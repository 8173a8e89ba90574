"""L-BFGS that asks for one evaluation at a time, so that any loop can drive it.

`tune` does so on the host, where an evaluation is a whole run of the engine. `Tuned` does so in a
traced loop, where a line search of its own would compile the fit a second time.
"""

import numpy as np

from bvjax._base.arrays import Numbers, float_type
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve, select

ENOUGH = 2e-3  # a gradient that passes for 0, as a share of one a grid step from the optimum
_MEMORY = 20
_LONGEST_STEP = 0.6  # radians


class Point(Pytree):
    """One evaluation. Where a fit failed, its `value` is infinite and its `gradient` is 0."""

    angles: Numbers
    value: Numbers
    gradient: Numbers
    status_counts: Numbers = None


class Descent(Pytree):
    """A search whose next point to evaluate is `trial`.

    Attributes:
        curvature: a guess at the Hessian's diagonal, up to a factor.
        steps, changes: the latest steps and the gradient's change over each, or rows of zeros.
        has_moved: whether the last point became the `best`.
    """

    best: Point
    step: Numbers
    curvature: Numbers
    steps: Numbers
    changes: Numbers
    has_moved: Numbers

    @classmethod
    def at(cls, start: Point, curvature: Numbers) -> Descent:
        blank = xp.tile(0 * curvature, (min(2 * len(curvature) - 1, _MEMORY), 1))
        length = 0.1 * xp.max(abs(xp.sin(2 * start.angles)), initial=0.1)
        step = _resized(-start.gradient / curvature, length)
        return cls(start, step, curvature, blank, blank, np.True_)

    @property
    def trial(self) -> Numbers:
        return self.best.angles + self.step

    def after(self, point: Point) -> Descent:
        """Given the evaluation of `trial`. Even one that is higher tells of the curvature."""
        change = point.gradient - self.best.gradient
        is_convex = xp.isfinite(point.value) & ((self.step * change).sum() > 0)
        longer = xp.vstack([self.steps[1:], self.step]), xp.vstack([self.changes[1:], change])
        steps, changes = select(is_convex, longer, (self.steps, self.changes))
        has_moved = _is_better(point, self.best)
        best = select(has_moved, point, self.best)

        step = -_solve(best.gradient, steps, changes, self.curvature)
        last = size(self.step)
        onward = xp.minimum(xp.where(is_convex, size(step), 3 * last), _LONGEST_STEP)
        back = xp.clip(xp.where(is_convex, size(step), last), last / 10, last / 2)
        step = _resized(step, xp.where(has_moved, onward, back))
        return evolve(self, best=best, step=step, steps=steps, changes=changes, has_moved=has_moved)


def size(vector: Numbers) -> Numbers:
    return abs(vector).max()


def _resized(vector: Numbers, length: Numbers) -> Numbers:
    return _ratio(vector, size(vector)) * length


def _is_better(point: Point, other: Point) -> Numbers:
    """Near the optimum values differ by rounding alone, and only slopes can tell."""
    rounding = 8 * float(np.finfo(float_type()).eps) ** 0.85 * abs(other.value)
    is_flatter = size(point.gradient) < size(other.gradient)
    return point.value < other.value + xp.where(is_flatter, rounding, 0)


def _solve(gradient: Numbers, steps: Numbers, changes: Numbers, curvature: Numbers) -> Numbers:
    """The inverse Hessian times `gradient`, by the two-loop recursion."""
    # In units of the latest change, squares neither overflow nor vanish.
    unit = xp.where(changes[-1].any(), size(changes[-1]), 1)
    vector, changes = gradient / unit, changes / unit
    products, weights = (steps * changes).sum(axis=1), {}
    for i in reversed(range(len(steps))):
        weights[i] = _ratio((steps[i] * vector).sum(), products[i])
        vector = vector - weights[i] * changes[i]
    scale = _ratio(products[-1], (changes[-1] ** 2 / curvature).sum())
    vector = xp.where(scale > 0, scale, 1) * vector / curvature
    for i in range(len(steps)):
        vector = vector + (weights[i] - _ratio((changes[i] * vector).sum(), products[i])) * steps[i]
    return vector


def _ratio(above: Numbers, below: Numbers) -> Numbers:
    """0 where `below` is."""
    return above / xp.where(below > 0, below, np.inf)
