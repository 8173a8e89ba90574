"""What went wrong in a run, as warnings and as notes under a table."""

from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from bvjax._base.arrays import is_traced
from bvjax._base.status import CAUSES, CLASSES_OUT_OF_RANGE, OUT_OF_RANGE
from bvjax._families.family import Family
from bvjax._families.scales import LogProbabilities, Votes
from bvjax._host.messages import warn

if TYPE_CHECKING:
    from bvjax._results.decomposition import Result

_OVERSTATED = (
    "Resamples overstate the variance of a fit with so many parameters for its rows, so `variance` "
    "and `bias2_plus_noise` are NaN; `total` stands. Simulate from a fitted model: "
    "Simulation.from_model, or the command's --truth."
)
_HEAVY_TAILS = "a few replicates carry the variance, so neither it nor its error can be trusted."


def warn_of_failures(result: Result) -> None:
    """One warning for a whole run, addressed to the caller of the verb."""
    if is_traced(result.failed):
        return
    if np.any(np.asarray(result._is_overstated)):
        warn(_OVERSTATED)
    if np.any(failed := np.asarray(result.failed)):
        where = result._name_settings(failed > 0)
        message = (
            f"{failed.sum():,} of {np.sum(result.replicates):,} replicates failed{where}, so the "
            f"terms are NaN. {_causes(result)} drop_failed() gives the figures over the others."
        )
        warn(message)


def warn_of_void_risk(status_counts: ArrayLike, loss: Family) -> None:
    if not is_traced(status_counts) and (failed := np.asarray(status_counts)[1:].sum()):
        reasons = causes(status_counts, loss)
        warn(f"{failed:,} of the replicates failed, so the risk is NaN. {reasons}")


def _failure_note(result: Result) -> str:
    if np.all(result.failed == result.replicates):
        return f"Every replicate failed. {_causes(result)}"
    return (
        f"{np.sum(result.failed):,} of {np.sum(result.replicates):,} replicates failed. The "
        f"figures are conditional on success, which flatters a learner. {_causes(result)}"
    )


def _causes(result: Result) -> str:
    return causes(result._statistics.estimates.status_counts, result._statistics.scoring.loss)


def causes(status_counts: ArrayLike, loss: Family) -> str:
    counts, known = np.atleast_2d(status_counts).sum(axis=0), CAUSES
    if isinstance(loss, LogProbabilities | Votes):
        known = CAUSES | {OUT_OF_RANGE: (CAUSES[OUT_OF_RANGE][0], CLASSES_OUT_OF_RANGE)}
    found = [(counts[code], *known[code]) for code in known if counts[code]]
    return " ".join(f"In {count:,}, {cause}. {remedy}" for count, cause, remedy in found)


def notes(result: Result) -> list[str]:
    found = [_failure_note(result)] if np.any(result.failed) else []
    found += [f"Heavy tails: {_HEAVY_TAILS}"] if np.any(result.heavy_tailed) else []
    return found + ([_OVERSTATED] if np.any(result._is_overstated) else [])
