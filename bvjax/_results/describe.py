"""Results in words and tables."""

from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from bvjax._base.arrays import is_traced
from bvjax._base.status import CAUSES, CLASSES_OUT_OF_RANGE, OUT_OF_RANGE
from bvjax._families.classes import ZeroOne
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._families.scales import LogProbabilities, Votes
from bvjax._host.messages import warn
from bvjax._host.tables import Table, plus_minus, with_error
from bvjax._results.terms import Validation

if TYPE_CHECKING:
    from bvjax._results.decomposition import Result
    from bvjax._results.sweep import Sweep

# Each term's field and label, in the order of a table.
TERMS = {
    "noise": "noise",
    "bias2": "bias²",
    "bias2_plus_noise": "bias² + noise",
    "variance": "variance",
    "variance_data": "variance from data",
    "variance_seed": "variance from seed",
    "variance_design": "variance from design",
    "variance_outcome": "variance from outcomes",
    "disagreement": "disagreement",
    "explainable": "bias² + variance",
    "total": "total",
    "train_error": "training error",
}
_OVERSTATED = (
    "Resamples overstate the variance of a fit with so many parameters for its rows, so `variance` "
    "and `bias2_plus_noise` are NaN; `total` stands. Simulate from a fitted model: "
    "Simulation.from_model, or the command's --truth."
)
_HEAVY_TAILS = "a few replicates carry the variance, so neither it nor its error can be trusted."


def known_terms(result: Result) -> list[str]:
    return [name for name in TERMS if getattr(result, name) is not None]


def main_terms(result: Result) -> list[str]:
    """Those that are known, without the sums that `total` makes needless."""
    return [name for name in _shown_terms(result) if name != "explainable" or result.total is None]


def loss_name(loss: Family) -> str:
    if isinstance(loss, ZeroOne):
        return "0-1 loss"
    return "Squared error" if loss == Gaussian() else f"{loss} deviance".replace("()", "")


def decomposition(result: Result) -> Table:
    rows = [
        [TERMS[name], *with_error(float(getattr(result, name)), float(getattr(result.se, name)))]
        for name in _shown_terms(result)
    ]
    notes = [_failure_note(result)] if result.failed else []
    notes += [f"Heavy tails: {_HEAVY_TAILS}"] if result.heavy_tailed else []
    notes += [_OVERSTATED] if result._is_overstated else []
    return Table(_title(result), ["", "value", "std error"], rows, notes)


def sweep(result: Sweep, shown: Result) -> Table:
    """`shown` is the `result` without any replicates that failed."""
    terms, best = main_terms(shown), np.asarray(result.best_within)
    pairs = [np.array([getattr(shown, name), getattr(shown.se, name)]).T for name in terms]
    excess = np.array([result.vs_best, result.se_vs_best]).T
    failed, heavy = np.asarray(shown.failed), np.asarray(shown.heavy_tailed)
    has_rival = np.bincount(result._grid.sources)[result._grid.sources] >= min(len(result), 2)

    def versus(i: int) -> str:
        if not has_rival[i]:
            return "–"
        return "best" if best[i] == i else plus_minus(*excess[i].tolist())

    def remarks(i: int) -> str:
        flags = {f"{failed[i]:,} failed": failed[i], "heavy tails": heavy[i]}
        return ", ".join(flag for flag, applies in flags.items() if applies)

    rows = [
        [
            label,
            *(plus_minus(*pair[i].tolist()) for pair in pairs),
            versus(i),
            remarks(i),
        ]
        for i, label in enumerate(result.labels())
    ]
    notes = [_failure_note(shown)] if failed.any() else []
    notes += [f"Heavy tails: {_HEAVY_TAILS}"] if heavy.any() else []
    notes += [_OVERSTATED] if np.asarray(shown._is_overstated).any() else []
    header = [", ".join(result.settings[0]), *(TERMS[name] for name in terms), "vs best", ""]
    return Table(_title(shown), header, rows, notes)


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


def _shown_terms(result: Result) -> list[str]:
    known = known_terms(result)
    return [name for name in known if name != "bias2_plus_noise" or "noise" not in known]


def _title(result: Result) -> str:
    scoring, replicates = result.scoring, int(np.asarray(result.replicates).max())
    points = int(np.count_nonzero(np.atleast_2d(scoring.weight), axis=1).max())
    noun = "folds" if isinstance(result._statistics, Validation) else "replicates"
    method = f"{replicates:,} {noun}" if replicates else "exact"
    return f"{loss_name(scoring.loss)} at {points:,} point{'s' * (points != 1)}, {method}"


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
