"""`tune`: the settings of least risk."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import as_count, as_floats, as_key, to_device
from bvjax._base.deferred import Deferred
from bvjax._base.pytree import evolve
from bvjax._base.status import FitError
from bvjax._core.functions import current
from bvjax._families.family import Family
from bvjax._kernels.compiling import is_transformed
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, SearchSpace
from bvjax._results import failures
from bvjax._results.decomposition import pick, summarize
from bvjax._results.terms import Repeats
from bvjax._results.tuning import Tuning
from bvjax._sources.source import Source
from bvjax._tuning.criteria import criterion_of
from bvjax._tuning.descent import Method, descend, quasi_newton
from bvjax._tuning.grid_search import grid_search, least
from bvjax._tuning.lbfgs import Point
from bvjax._tuning.objective import Objective, as_names, with_settings
from bvjax._verbs.plan import RunOptions
from bvjax._verbs.risk import Risk, risk
from bvjax._verbs.run import Run

if TYPE_CHECKING:
    import optax


@entry_point
def tune[L: Learner](
    learner: L,
    source: Source,
    over: str | Sequence[str] = "penalty",
    optimizer: "optax.GradientTransformation | None" = None,
    steps: int = 200,
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Tuning[L]:
    """Minimize `risk` over continuous settings, by its gradient.

    Args:
        over: a setting's name, or several. A scalar stays one scalar, a dict or an array is tuned
            entry by entry, and a GLM's `k=None` becomes one value for each term that has a `k`. The
            values that the learner holds need not be near the best.
        optimizer: an optax optimizer of a plain array, which `lookahead` is not. It moves angles of
            size about 1, so 0.02 is a usual rate. By default L-BFGS, which needs none.
        steps: the most steps that it may take.
    """
    if is_transformed((learner, source, key)):
        raise ValueError("`tune` cannot run under jit, vmap or grad. Call it bare, or use `risk`.")
    method = _method(optimizer)
    reducer, steps = Risk.of(learner, source, key, loss), as_count(steps, "steps", least=0)
    source.check_tunable(names := as_names(over))
    spaces = _spaces(reducer, names)
    starts = jax.tree.map(
        functools.partial(as_floats, name="over"), [own.value for own in spaces.values()]
    )
    started = with_settings(reducer.learner, spaces, starts)
    options = RunOptions(replicates, chunk, devices)
    objective = Objective(criterion_of(evolve(reducer, learner=started), options), started, spaces)
    objective.compile()

    grid = grid_search(objective)
    _require_a_slope(grid.points, spaces, reducer.loss)
    path, converged = descend(objective, grid, method, steps)
    end, constant = path[-1] if converged else least(path), objective.criterion.constant
    found = objective.learner(end.angles)
    tuned = with_settings(current(learner), spaces, map(found.setting, spaces))
    tuned = jax.tree.map(jnp.asarray, tuned)
    if is_simulated := reducer.sampler.knows_truth or reducer.sampler.pooled is None:
        # The search has fitted its own replicates, so its least value flatters.
        key = jax.random.fold_in(as_key(key), 4)
        fresh = evolve(Risk.of(tuned, source, key, loss), learner=found)
        objective.criterion = criterion_of(fresh, options)
        end = objective.evaluate(end.angles)
        failures.warn_of_void_risk(end.status_counts, reducer.loss)
    elif objective.criterion.is_rough:
        end = objective.evaluate(end.angles)
    value = np.nan_to_num(end.value, posinf=np.nan) + objective.criterion.constant
    if reducer.sampler.has_reference:  # its replicates, which the search skipped, may fail
        run: dict[str, Any] = {"replicates": replicates, "chunk": chunk, "devices": devices}
        value = float(risk(tuned, source, key=key, loss=loss, **run))
    is_error = objective.criterion.is_error
    error = functools.partial(_error, tuned, source, key, options, loss) if is_error else None
    return Tuning(
        tuned,
        as_floats(value, "risk"),
        converged and bool(np.isfinite(value)),
        as_floats([point.value + constant for point in path], "history"),
        tuple(spaces),
        Deferred(error),
        _flatters=is_error and not is_simulated,
    )


def _method(optimizer: "optax.GradientTransformation | None") -> Method:
    if optimizer is None:
        return quasi_newton
    from bvjax._tuning import optimizers  # optax takes a while to import

    optimizers.require_usable(optimizer)
    return functools.partial(optimizers.moves, optimizer)


def _spaces(reducer: Risk, names: tuple[str, ...]) -> dict[str, SearchSpace]:
    """Where each setting may be sought."""
    sampler = reducer.sampler
    if sampler.knows_truth or (data := sampler.pooled) is None:
        data = reducer.streams.draw(sampler, jnp.int32(0))[0]
    return {name: reducer.learner.search_space(name, data) for name in names}


@entry_point
def _error(
    learner: Learner, source: Source, key: Array, options: RunOptions, loss: Family | None
) -> Array | None:
    """The standard error of `risk`, from a decomposition on the same training sets."""
    if options.count(source.sampler(as_key(key))) < 2:
        return as_floats(np.nan, "se")
    errors = summarize(Run([(learner, source)], key, options, loss, Repeats()).statistics()).se
    return to_device(pick(errors.explainable if errors.total is None else errors.total, 0))


def _require_a_slope(points: list[Point], spaces: dict[str, SearchSpace], loss: Family) -> None:
    if least(points).value == np.inf:
        causes = failures.causes(points[-1].status_counts, loss) or "The gradient is not finite."
        raise FitError(f"Replicates fail at every value that was tried. {causes}")
    if not any(point.gradient.any() for point in points):
        raise ValueError(
            f"The risk has no gradient in {', '.join(spaces)}. Check that the model uses it, or "
            "try values with bv.sweep."
        )
