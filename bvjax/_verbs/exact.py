"""`exact`: the decomposition of a linear learner, without sampling."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import as_key, finite_or_zero, is_traced
from bvjax._base.pytree import evolve
from bvjax._core.data import Data
from bvjax._core.estimates import Estimates
from bvjax._core.functions import current
from bvjax._core.model import Model
from bvjax._families.families import Gaussian
from bvjax._kernels.entry import entry_point
from bvjax._kernels.sums import dot
from bvjax._kernels.tangents import with_absent_rows
from bvjax._learners.learner import Learner, as_learner
from bvjax._results.decomposition import Decomposition, summarize
from bvjax._results.terms import Statistics
from bvjax._sources.source import Sampler, Source, as_source
from bvjax._verbs.deviance import scoring_of

_MOST_FLOATS = 200_000_000


@entry_point
def exact(learner: Learner, source: Source) -> Decomposition:
    """Split the squared error of a learner that is linear in `y`, on a fixed design."""
    if not (is_traced(is_linear := as_learner(learner, "learner").is_linear) or is_linear):
        raise ValueError(
            f"`exact` needs a learner that is linear in y and can show how, unlike {learner}. "
            "Use decompose."
        )
    key = as_key(jax.random.key(0))  # only a redrawn design uses it
    sampler = as_source(source, "source").sampler(key)
    knows_noise = jax.eval_shape(type(sampler).outcome_variance, sampler) is not None
    if sampler.pooled is None or not sampler.knows_truth or not knows_noise:
        raise ValueError("`exact` needs a Simulation on a fixed design. Use decompose.")
    if sampler.test.y.ndim > 1:
        raise ValueError("`exact` takes one outcome for each row. Use decompose.")
    size = learner.fit(sampler.pooled).parameters.size  # raises if the design defeats the learner
    if size * (rows := max(size, len(sampler.pooled), len(sampler.test))) > _MOST_FLOATS:
        raise ValueError(
            f"`exact` takes at most {_MOST_FLOATS:,} coefficients × rows, not {size:,} × {rows:,}. "
            "Use decompose."
        )
    return summarize(_statistics(current(learner).specialized(), sampler))


def _response(learner: Learner, design: Data, weight: Array) -> Array:
    """The derivative of the model's parameters in the outcomes."""

    def parameters(y: Array) -> Array:
        return learner.solve(evolve(design, y=y, prior_weight=weight, count=None), None).parameters

    is_wide = jax.eval_shape(parameters, design.y).size > len(design)
    return (jax.jacfwd if is_wide else jax.jacrev)(parameters)(design.y)


def _changes(model: Model, rows: Data, directions: Array) -> Array:
    """How each row's mean moves along each column of `directions` of the parameters."""

    def mean(amounts: Array) -> Array:
        moved = model.with_parameters(model.parameters + dot(directions, amounts))
        return moved.mean(rows.x, rows.offset)

    return jax.jacfwd(mean)(jnp.zeros(directions.shape[1]))


def _variance_from_absent(known: tuple[Learner, Data, Array, Data], weight: Array) -> Array:
    """A light row's response grows as its weight w, and its variance as 1 / w."""
    learner, design, unit_variance, rows = known
    is_absent = (design.weight == 0).astype(weight.dtype)
    response = functools.partial(_response, learner, design)
    per_weight = jax.jvp(response, (design.weight,), (is_absent,))[1]
    return _moments(learner.solve(design, None), per_weight, weight * unit_variance, rows)[0]


def _moments(
    model: Model, response: Array, variance: Array, rows: Data
) -> tuple[Array, Array | None]:
    """The variance of the means at `rows`; and their leverage, if they are the design's.

    The smoother may be too large to hold. It is then a product of two thin matrices: from outcomes
    to the model's parameters, and from those to predictions.
    """
    size, count = response.shape
    is_square = len(rows) == count
    if size > count:
        smoother = _changes(model, rows, response)
        return dot(smoother**2, variance), jnp.diagonal(smoother) if is_square else None
    columns = _changes(model, rows, jnp.eye(size))
    covariance = dot(response * variance[None], response.T)
    leverage = jnp.sum(columns * response.T, axis=1) if is_square else None
    return jnp.sum(dot(columns, covariance) * columns, axis=1), leverage


@jax.jit
def _statistics(learner: Learner, sampler: Sampler) -> Statistics:
    design, outcome_variance = sampler.pooled, sampler.outcome_variance()
    assert design is not None and outcome_variance is not None
    live = design.weight > 0
    outcome_variance = finite_or_zero(outcome_variance) * jnp.where(learner.is_linear, 1, jnp.nan)

    model, response = learner.solve(design, None), _response(learner, design, design.weight)

    def moments(rows: Data) -> tuple[Array, Array, Array | None]:
        variance, leverage = _moments(model, response, jnp.where(live, outcome_variance, 0), rows)
        known = learner, design, outcome_variance, rows
        variance = with_absent_rows(_variance_from_absent, variance, known, design.weight)
        mean = model.mean(rows.x, rows.offset)
        return model.unless_failed(mean), model.unless_failed(variance), leverage

    fitted, variance, leverage = moments(jax.tree.map(finite_or_zero, design))
    assert leverage is not None
    residual = jnp.where(live, fitted - design.y, 0)
    squares = residual**2 + finite_or_zero(variance) + (1 - 2 * leverage) * outcome_variance
    train_error = jnp.sum(design.weight * squares) / design.weight.sum()

    centroid, variance, _ = moments(sampler.test)
    estimates = Estimates.certain(centroid, variance, train_error)
    return Statistics(evolve(scoring_of(sampler, Gaussian()), ddof=0), estimates)
