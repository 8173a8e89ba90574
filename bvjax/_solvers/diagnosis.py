"""What a Newton step shows of a fit: that it is over, or which columns are at fault."""

import jax.numpy as jnp
from jax import Array

from bvjax._kernels.sums import dot, in_any_row
from bvjax._solvers import trust
from bvjax._solvers.objective import Objective
from bvjax._solvers.scaling import Scaling
from bvjax._solvers.step import Step


def is_last(objective: Objective, step: Step, eta: Array) -> Array:
    """Whether η moves so little that the error after it, about its square, is rounding."""
    if objective.method.is_rough:
        move, weight = step.move / objective.unit(eta), jnp.abs(step.hessian.weight)
        return (dot(weight, move**2) <= 1e-4 * weight.sum()) & (jnp.abs(move).max() <= 0.3)
    eps = jnp.finfo(eta.dtype).eps
    noise = jnp.minimum(eps * jnp.sqrt(step.inverse.cancellation().max()), trust.MOST_ROUNDING)
    tolerance = (jnp.sqrt(eps) + noise) * objective.unit(eta) + 16 * eps * jnp.abs(eta)
    return ~in_any_row(~(jnp.abs(step.move) <= tolerance)) & ~step.is_partial


def lost_in_rounding(whitening: Array, weight: Array, scaling: Scaling) -> Array:
    """The columns whose own part is hardly more than the rounding of their stored values."""
    whitening = whitening[1 : 1 + len(scaling.rounding)]
    return trust.is_lost_in_rounding(dot(scaling.rounding**2, whitening**2), weight.sum())


def cancelling(objective: Objective, step: Step, coef: Array, eta: Array) -> Array:
    """The columns whose terms cancel so far in η that its rounding would show."""
    terms = (coef**2 * (step.inverse.diagonal - step.hessian.l2))[: len(step.dependent)]
    variation = jnp.abs(jnp.sum(step.hessian.weight * objective.unit(eta) ** 2))
    return trust.is_cancelling(terms.at[0].set(0), variation)


def resistance(objective: Objective, step: Step) -> Array:
    """How far a step is from a separating direction. At 0 the objective falls along it without end.

    A tiny rate is never mistaken for this, because a row with any claim resists.
    """
    if not objective.likelihood.is_unitless:
        return jnp.array(jnp.inf)
    side, move, size = objective.likelihood.boundary(objective.y), step.move, jnp.abs(step.change)
    gain = jnp.minimum(jnp.max(side * move), 1)
    from_rows = jnp.max(jnp.where(side == 0, jnp.abs(move), -side * move)) / gain
    is_penalized = (objective.penalty.l2 > 0) | (objective.penalty.l1 > 0)
    from_penalty = jnp.where(is_penalized, size, 0).max() / jnp.minimum(gain, size.max())
    is_long = (gain > 0.01) & jnp.isfinite(size).all()
    return jnp.where(is_long, jnp.maximum(from_rows, from_penalty), jnp.inf)


def running_away(step: Step, scaling: Scaling) -> Array:
    """The columns that carry a separating step, with the intercept as the user knows it."""
    change = step.change[: len(step.dependent)]
    reach = jnp.abs(change) * jnp.sqrt(step.inverse.diagonal[: len(change)])
    shifts = change[1:] * scaling.centre / scaling.spread
    level = jnp.abs(change[0] - shifts.sum()) > 0.01 * jnp.maximum(jnp.abs(shifts).sum(), 1)
    return jnp.append(level, reach[1:] > 0.01 * reach.max())
