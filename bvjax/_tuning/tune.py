"""`tune`: the settings of least risk."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bvjax._core.arrays import as_count, as_floats, as_key
from bvjax._core.compiling import is_transformed
from bvjax._core.data import Data
from bvjax._core.design import Design
from bvjax._core.entry import entry_point
from bvjax._core.family import Family
from bvjax._core.pytree import evolve
from bvjax._core.status import FitError
from bvjax._host.labels import nests
from bvjax._learners.learner import Dial, Learner
from bvjax._results import describe
from bvjax._results.tuning import Tuning
from bvjax._sources.source import Source
from bvjax._tuning.landscape import Landscape, Point
from bvjax._tuning.survey import least, survey
from bvjax._verbs.plan import Request, reference_schedule, warm_up
from bvjax._verbs.risk import Risk, risk


@entry_point
def tune(
    learner: Learner,
    source: Source,
    over: str | Sequence[str] = "penalty",
    optimizer: Any = None,
    steps: int = 200,
    *,
    key: Array,
    replicates: int = 1000,
    loss: Family | None = None,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Tuning:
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
    job, steps = Risk.of(learner, source, key, loss), as_count(steps, "steps", least=0)
    job, dials = _dialled(job, [over] if isinstance(over, str) else list(over))
    request = Request(replicates, chunk, devices)
    landscape, constant = _landscape(job, dials, request)

    points, unit = survey(landscape)
    _require_a_slope(points, dials)
    path, converged = descent.descend(landscape, least(points), unit, optimizer, steps)
    end = path[-1] if converged else least(path)
    tuned = jax.tree.map(jnp.asarray, landscape.learner(end.angles))
    value: Any = end.value + constant
    if job.study.knows_truth:
        # The search has fitted its own replicates, so its least value flatters.
        fresh = Risk.of(tuned, source, jax.random.fold_in(as_key(key), 4), loss)
        again, constant_again = _landscape(fresh, dials, request)
        again.scale = landscape.scale  # the survey may have moved it
        end_again = again.visit(end.angles)
        describe.warn_of_void_risk(end_again.outcomes)
        value = np.nan_to_num(end_again.value, posinf=np.nan) + constant_again
    elif job.study.has_reference:
        value = risk(tuned, source, key=key, loss=loss, **vars(request))
    history = [point.value + constant for point in path]
    converged &= bool(np.isfinite(value))
    return Tuning(
        tuned, as_floats(value, "risk"), converged, as_floats(history, "history"), tuple(dials)
    )


def _dialled(job: Risk, names: list[str]) -> tuple[Risk, dict[str, Dial]]:
    """The job with a value for every tuned setting, and how each may be turned."""
    if not names:
        raise ValueError('`over` must name a setting, such as "penalty".')
    study, learner = job.study, job.learner
    data = job.streams.draw(study, jnp.int32(0))[0] if study.knows_truth else study.pooled
    assert data is not None
    dials = {name: learner.dial(name, data) for name in names}
    if study.partitions is not None and any(name.rpartition(".")[2] == "k" for name in names):
        _refuse_unseen_factors(data)
    for name, dial in dials.items():
        learner = learner.with_setting(
            name, jax.tree.map(functools.partial(as_floats, name=name), dial.value)
        )
    return evolve(job, learner=learner), dials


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


def _landscape(job: Risk, dials: dict[str, Dial], request: Request) -> tuple[Landscape, float]:
    """What is minimized, and the rest of the risk, which no setting changes."""
    constant = float(job.noise() or 0)
    if job.learner.merges_ties and not job.study.has_reference:
        study, within = job.study.merged(job.loss)
        job, constant = evolve(job, study=study), constant + within
    schedule = request.schedule(job.learner, job.study, job.streams, job.loss)
    if job.study.has_reference:
        job, schedule = job.reference(), reference_schedule(job.learner, schedule)
    job = evolve(job, head_start=warm_up(job.learner, job.study))
    return Landscape(job, dials, schedule), constant


def _require_a_slope(points: list[Point], dials: dict[str, Dial]) -> None:
    if least(points).value == np.inf:
        causes = describe.causes(points[-1].outcomes) or "The gradient is not finite."
        raise FitError(f"Replicates fail at every value that was tried. {causes}")
    if not any(point.gradient.any() for point in points):
        raise ValueError(
            f"The risk has no gradient in {', '.join(dials)}. Check that the model uses it, or try "
            "values with bv.sweep."
        )
