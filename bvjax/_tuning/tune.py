"""`tune`: the settings of least risk."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._base.arrays import as_count, as_floats, as_key
from bvjax._base.pytree import evolve
from bvjax._base.status import FitError
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._families.family import Family
from bvjax._host.labels import nests
from bvjax._kernels.compiling import is_transformed
from bvjax._kernels.entry import entry_point
from bvjax._learners.learner import Learner, SearchSpace
from bvjax._results import describe
from bvjax._results.tuning import Tuning
from bvjax._sources.source import Source
from bvjax._tuning.grid_search import grid_search, least
from bvjax._tuning.objective import Objective, Point
from bvjax._verbs.plan import RunOptions, blank_start, reference_plan
from bvjax._verbs.risk import Risk, risk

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
            entry by entry, and a GLM's `k=None` becomes one value for each `cred` term. The
            values that the learner holds need not be near the best.
        optimizer: an optax optimizer of a plain array, which `lookahead` is not. It moves angles of
            size about 1, so 0.02 is a usual rate. By default L-BFGS, which needs none.
        steps: the most steps that it may take.
    """
    from bvjax._tuning import descent  # optax takes a while to import

    if is_transformed((learner, source, key)):
        raise ValueError("`tune` cannot run under jit, vmap or grad. Call it bare, or use `risk`.")
    if optimizer is not None:
        descent.require_usable(optimizer)
    reducer, steps = Risk.of(learner, source, key, loss), as_count(steps, "steps", least=0)
    reducer, spaces = _with_spaces(reducer, [over] if isinstance(over, str) else list(over))
    options = RunOptions(replicates, chunk, devices)
    objective, constant = _objective(reducer, spaces, options)
    objective.compile()

    points, unit = grid_search(objective)
    _require_a_slope(points, spaces)
    path, converged = descent.descend(objective, least(points), unit, optimizer, steps)
    end = path[-1] if converged else least(path)
    tuned = jax.tree.map(jnp.asarray, objective.learner(end.angles))
    value: Any = end.value + constant
    if reducer.sampler.knows_truth:
        # The search has fitted its own replicates, so its least value flatters.
        fresh = Risk.of(tuned, source, jax.random.fold_in(as_key(key), 4), loss)
        again, constant_again = _objective(fresh, spaces, options)
        again.scale = objective.scale  # the grid search may have moved it
        end_again = again.evaluate(end.angles)
        describe.warn_of_void_risk(end_again.outcomes)
        value = np.nan_to_num(end_again.value, posinf=np.nan) + constant_again
    elif reducer.sampler.has_reference:
        value = risk(tuned, source, key=key, loss=loss, **vars(options))
    history = [point.value + constant for point in path]
    converged &= bool(np.isfinite(value))
    return Tuning(
        tuned, as_floats(value, "risk"), converged, as_floats(history, "history"), tuple(spaces)
    )


def _with_spaces(reducer: Risk, names: list[str]) -> tuple[Risk, dict[str, SearchSpace]]:
    """The reducer with a value for every tuned setting, and where each may be sought."""
    if not names:
        raise ValueError('`over` must name a setting, such as "penalty".')
    sampler, learner = reducer.sampler, reducer.learner
    if sampler.knows_truth or (data := sampler.pooled) is None:
        data = reducer.streams.draw(sampler, jnp.int32(0))[0]
    spaces = {name: learner.search_space(name, data) for name in names}
    if sampler.partitions is not None and any(name.rpartition(".")[2] == "k" for name in names):
        _refuse_unseen_factors(data)
    for name, search_space in spaces.items():
        learner = learner.with_setting(
            name, jax.tree.map(functools.partial(as_floats, name=name), search_space.value)
        )
    return evolve(reducer, learner=learner), spaces


def _refuse_unseen_factors(data: Data) -> None:
    """Folds say nothing of a factor each of whose levels lies in one group, and so in one fold."""
    if isinstance(data.x, Design) and data.groups is not None:
        live = np.asarray(data.weight) > 0
        for factor in data.x.schema.factors:
            if nests(np.asarray(data.groups)[live], np.asarray(data.x.codes_of(factor))[live]):
                raise ValueError(
                    f"With these groups, no held-out level of {factor.term} is seen in training, "
                    "so its k cannot be tuned. Drop the groups, or that term."
                )


def _objective(
    reducer: Risk, spaces: dict[str, SearchSpace], options: RunOptions
) -> tuple[Objective, float]:
    """What is minimized, and the rest of the risk, which no setting changes."""
    constant = float(reducer.noise() or 0)
    if reducer.learner.merges_ties and not reducer.sampler.has_reference:
        sampler, within = reducer.sampler.merged(reducer.loss)
        reducer, constant = evolve(reducer, sampler=sampler), constant + within
    plan = options.plan(reducer.learner, reducer.sampler, reducer.streams, reducer.loss)
    if reducer.sampler.has_reference:
        reducer, plan = reducer.reference(), reference_plan(reducer.learner, plan)
    reducer = evolve(reducer, warm_start=blank_start(reducer.learner, reducer.sampler))
    return Objective(reducer, spaces, plan), constant


def _require_a_slope(points: list[Point], spaces: dict[str, SearchSpace]) -> None:
    if least(points).value == np.inf:
        causes = describe.causes(points[-1].outcomes) or "The gradient is not finite."
        raise FitError(f"Replicates fail at every value that was tried. {causes}")
    if not any(point.gradient.any() for point in points):
        raise ValueError(
            f"The risk has no gradient in {', '.join(spaces)}. Check that the model uses it, or "
            "try values with bv.sweep."
        )
